"""Real export faults, and right exports that look wrong. Their labels are model-labelled."""

import importlib.util
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import opcheck
from opcheck.config.options import DEFAULT_PROBES, THOROUGH_PROBES
from opcheck.exporter.kernel_cache import forget_recurrent_kernels
from tests.support import PROJECT, python

CASES = sorted((PROJECT / "tests" / "corpus").glob("*.py"))
# One of each kind that the test of stages leaves out. The others run in `nox -s slow`.
QUICK = {
    "capture_export_only_branch",
    "clean_data_dependent_shape",
    "dtype_einsum_int32",
    "runtime_error_bfloat16_matmul",
    "shape_argmax_keepdim",
    "untranslatable_repeat_interleave_output_size",
    "value_as_strided_transposed",
}
STAGES = ("capture", "decomposition", "optimizer", "runtime-optimizer")
RUN_IN_ONNX_RUNTIME = """
import pickle, onnxruntime
session = onnxruntime.InferenceSession("plain.onnx")
feeds = zip((i.name for i in session.get_inputs()), pickle.load(open("inputs", "rb")))
pickle.dump(session.run(None, dict(feeds)), open("outputs", "wb"))
"""


def load(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    case = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(case)
    return case


def fault_is_still_there(case):
    """Without opcheck, and with ONNX Runtime in a process that may die."""
    model, args, settings = case.build()
    forget_recurrent_kernels()
    try:
        torch.onnx.export(model, args, "plain.onnx", **settings)
    except torch.onnx.errors.OnnxExporterError:
        return True
    inputs = case.witness() if hasattr(case, "witness") else args
    Path("inputs").write_bytes(pickle.dumps([tensor.numpy() for tensor in inputs]))
    finished = python("-c", RUN_IN_ONNX_RUNTIME)
    if finished.returncode < 0 or "[ONNXRuntimeError]" in finished.stderr:
        return True
    assert finished.returncode == 0, finished.stderr
    with torch.no_grad():
        expected = model(*inputs).numpy()
    (actual,) = pickle.loads(Path("outputs").read_bytes())
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return True
    tolerance = {"float16": 1e-2, "float32": 1e-3}.get(expected.dtype.name, 0)
    return not np.allclose(actual, expected, tolerance, tolerance, equal_nan=True)


def checked(case, **options):
    model, args, settings = case.build()
    probes = THOROUGH_PROBES if case.EXPECT["needs"] == "edge" else DEFAULT_PROBES
    return opcheck.check(model, args, options=opcheck.Options(probes=probes, **options), **settings)


@pytest.mark.parametrize(
    "path",
    [pytest.param(p, id=p.stem, marks=[] if p.stem in QUICK else pytest.mark.slow) for p in CASES],
)
def test_the_fault_is_named_and_no_innocent_node_is_blamed(path):
    case = load(path)
    expect = case.EXPECT
    is_faulty = expect["verdict"] == "fail" and fault_is_still_there(case)

    (run,) = checked(case, reproductions=False).runs

    assert not run.errors
    failures = [result for result in run.results if result.verdict == "fail"]
    if not is_faulty:
        assert run.status == 0
        assert not [result for result in failures if result.probe != "edge"]
        assert run.coverage >= 0.7
        return
    blamed = {r.op for r in failures if r.op and r.probe in ("example", "materialized")}
    if expect["op"]:
        assert any(expect["op"] in result.op for result in failures if result.op)
        assert all(expect["op"] in op for op in blamed)
    else:
        findings = run.whole_model.findings
        key, wanted = ("stage", "kind") if expect["kind"] in STAGES else ("probe", "needs")
        assert expect[wanted] in [getattr(finding, key) for finding in findings]
        assert not blamed


@pytest.mark.parametrize(
    ("name", "suspect", "workaround"),
    [
        ("optimizer_epsilon_dropped", "add", "optimize=False"),
        ("runtime_optimizer_transpose_matvec", "matmul", "graph_optimization_level=ORT_"),
        ("decomposition_half_scalar_overflow", "div", ""),
    ],
)
def test_a_stage_fault_is_narrowed_to_its_line(name, suspect, workaround):
    case = load(PROJECT / "tests" / "corpus" / f"{name}.py")
    if not fault_is_still_there(case):
        pytest.skip("mended upstream")

    result = checked(case, reproductions=False).runs[0].whole_model

    assert suspect in result.findings[0].suspects
    assert result.location.code.startswith("y = ")
    assert result.findings[0].workaround.startswith(workaround)
