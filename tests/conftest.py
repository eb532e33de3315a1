import functools
import os

# Before either runtime is first imported. Workers and other children inherit these.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest

pytest_plugins = ["pytester"]

# Each entry is a part of a test's id.
NOT_FOR_TORCH_2_9 = {
    "a plain export raises, when it inlines a function of another opset": (
        "innocent_node_is_blamed[optimizer_opset17_split]",
        "innocent_node_is_blamed[value_as_strided_transposed]",
        "raise_no_alarm[nan_to_num]",
        "test_a_wrong_model_fails[one row]",
        "OPC2010-has opset 18",
    ),
    "a plain export raises, on a guard of forward(*args)": (
        "test_old_code_may_export_a_function_and_save_to_a_stream",
        "test_related_and_derived_dimensions_stay_related",
        "test_a_mask_stays_as_long_as_the_past",
        "test_a_bound_too_large_to_try_is_named",
        "test_a_branch_on_a_size_is_named_with_its_pattern",
    ),
    "a plain export raises, on an assigned attribute": ("OPC2004-changes last",),
    "the optimizer keeps the node": ("test_a_node_that_the_optimizer_folds_away",),
    "eager mode refuses to pad an empty tensor": ("6-scattering-index_put-17",),
    "the draft names every blocker, but gives no graph": ("test_each_kind_of_blocker_in_one",),
}


def pytest_collection_modifyitems(items):
    import torch

    for reason, parts in NOT_FOR_TORCH_2_9.items() if torch.__version__ < "2.10" else ():
        for item in items:
            if any(part in item.name for part in parts):
                item.add_marker(pytest.mark.skip(reason=f"torch 2.9: {reason}"))


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True, scope="session")
def reuse_the_stock_tables():
    """torch lists its translations and composite ops for every export: most of a small one."""
    import torch
    from torch._export import utils
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    build = functools.cache(ONNXRegistry.from_torchlib)

    def copy_of_built(cls, opset_version=18):
        registry = cls()
        built = build(opset_version)
        registry._opset_version = built.opset_version
        registry.functions = {op: list(found) for op, found in built.functions.items()}
        return registry

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ONNXRegistry, "from_torchlib", classmethod(copy_of_built))
        listed_once = functools.cache(utils._materialize_cpp_cia_ops)
        patch.setattr(utils, "_materialize_cpp_cia_ops", listed_once)
        # Checks export in a child, which would otherwise warm torch's caches up for each test.
        torch.onnx.export(torch.nn.Linear(2, 2).eval(), (torch.ones(2, 2),), verbose=False)
        yield
