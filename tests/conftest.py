import functools
import os

# Before either runtime is first imported. Workers and other children inherit these.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest

pytest_plugins = ["pytester"]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True, scope="session")
def reuse_the_stock_translations():
    """torch rebuilds its table of translations for every export, which is most of a small one."""
    import torch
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
        # Checks export in a child, which would otherwise warm torch's caches up for each test.
        torch.onnx.export(torch.nn.Linear(2, 2).eval(), (torch.ones(2, 2),), verbose=False)
        yield
