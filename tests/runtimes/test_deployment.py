"""The browser, WebGPU, OpenCV, and a runtime in another environment."""

import sysconfig
import time
import venv
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnx.parser
import psutil
import pytest
import torch

import opcheck
from opcheck.runtimes.protocol import RuntimeFailure
from opcheck.runtimes.worker.client import Worker
from tests.runtimes.support import on
from tests.support import WRONG_GELU, Function, Mlp, check, fails, python, randn

ONES = {"x": np.ones(2, np.float32)}


def model(signature, body):
    text = f'<ir_version: 8, opset_import: ["": 18]> g {signature} {{ {body} }}'
    return onnx.parser.parse_model(text).SerializeToString()


NEG = model("(float[2] x) => (float[2] y)", "y = Neg(x)")
ENDLESS = model(
    "(float[2] x) => (float[2] y)",
    """go = Constant<value = bool {1}>()
    y = Loop("", go, x) <body = b (int64 i, bool c, float[2] v) => (bool d, float[2] w) {
        d = Identity(c)  w = Neg(v) }>""",
)


def environment(*packages):
    """Has only these of this one's packages: neither torch, nor onnx, nor opcheck."""
    venv.create("other", symlinks=True)
    (site,) = Path("other").glob("lib/*/site-packages")
    for package in packages:
        for found in Path(sysconfig.get_path("platlib")).glob(f"{package}*"):
            (site / found.name).symlink_to(found)
    return {"python": "other/bin/python"}


def small_network():
    torch.manual_seed(0)
    nn = torch.nn
    layers = nn.Conv2d(3, 8, 3), nn.GELU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 4)
    return nn.Sequential(*layers).eval()


@pytest.mark.parametrize("name", ["web", "opencv", pytest.param("webgpu", marks=pytest.mark.slow)])
def test_a_planted_fault_in_a_real_model_is_the_only_one_named(name):
    report = check(small_network(), randn(1, 3, 8, 8), table=WRONG_GELU, **on(name))

    assert [(r.node, r.stage) for r in fails(report)] == [("gelu", "translation")]
    assert {r.verdict for r in report.runs[0].nodes if r.node != "gelu"} == {"pass"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["web", "opencv", "webgpu", "other"])
def test_a_right_file_with_external_data_passes_and_a_fault_is_reproduced(name):
    other = {"runtime_options": environment("numpy", "onnxruntime")}
    where = other if name == "other" else on(name)
    net, args = small_network(), (randn(1, 3, 8, 8),)
    torch.onnx.export(net, args, "net.onnx", external_data=True, verbose=False)
    assert Path("net.onnx.data").stat().st_size

    assert opcheck.compare(net, args, "net.onnx", options=opcheck.Options(**where)).status == 0

    report = check(Mlp(1), randn(2, 8), table=WRONG_GELU, **where, reproductions=True)
    report.save("log.sarif")
    reproduction = python(Path(fails(report)[0].findings[0].reproduction, "repro.py"))
    assert "Tensor-likes are not close" in reproduction.stderr


@pytest.mark.slow
def test_webgpu_meets_the_overflow_that_the_cpu_hides_and_says_what_it_left_to_the_cpu():
    def overflowing(x, counts):
        return (x * x) / 1000, counts.cumsum(0)

    args = torch.full((4,), 300.0).half(), torch.arange(4)
    torch.onnx.export(Function(overflowing).eval(), args, "half.onnx", verbose=False)
    feeds = dict(zip(("args_0", "args_1"), (x.numpy() for x in args), strict=True))
    with Worker(*on("webgpu").values()) as worker:
        assert np.isinf(worker.run("half.onnx", feeds, timeout=60)[0]).all()

    report = check(overflowing, *args, probes=["example"], **on("webgpu"))

    places = {r.node: r.ran_on for r in report.runs[0].nodes}
    assert (places["mul"], places["cumsum"]) == ("", "CPU")


def test_a_hang_in_node_costs_one_result_and_leaves_no_process():
    with Worker(*on("web").values()) as worker:
        worker.run(NEG, ONES, timeout=60)
        (node,) = [
            p for p in psutil.Process().children(recursive=True) if "web.mjs" in str(p.cmdline())
        ]
        with pytest.raises(RuntimeFailure, match="timeout"):
            worker.run(ENDLESS, ONES, timeout=0.3)
        assert worker.run(NEG, ONES, timeout=60)[0].tolist() == [-1, -1]
    time.sleep(0.05)
    assert not node.is_running() or node.status() == psutil.STATUS_ZOMBIE


@pytest.mark.slow
def test_a_trap_in_webassembly_is_a_crash_and_the_next_model_runs():
    divides = model("(int64[1] x, int64[1] y) => (int64[1] z)", "z = Div(x, y)")
    with Worker(*on("web").values()) as worker:
        with pytest.raises(RuntimeFailure, match="crash"):
            worker.run(divides, {"x": np.array([-(2**63)]), "y": np.array([-1])}, timeout=60)
        assert worker.run(NEG, ONES, timeout=60)[0].tolist() == [-1, -1]


def test_another_environment_needs_only_its_runtime():
    halves = model("(bfloat16[2] x) => (bfloat16[2] y)", "y = Identity(x)")
    with Worker("onnxruntime", environment("numpy", "onnxruntime")) as worker:
        assert worker.run(NEG, ONES, timeout=60)[0].tolist() == [-1, -1]
        assert worker.run(NEG, ONES, timeout=60, runtime="reference")[0].tolist() == [-1, -1]
        with pytest.raises(opcheck.InputError, match="other/bin/python -m pip install ml_dtypes"):
            worker.run(halves, {"x": np.ones(2, ml_dtypes.bfloat16)}, timeout=60)


@pytest.mark.parametrize(
    ("runtime", "packages", "command"),
    [
        ("onnxruntime", [], "other/bin/python -m pip install onnxruntime"),
        ("openvino", ["numpy"], "other/bin/python -m pip install openvino"),
        ("opencv", ["numpy"], "pip install opencv-python-headless"),
        ("webgpu", ["numpy"], "pip install onnxruntime onnxruntime-ep-webgpu"),
        ("web", ["numpy"], "npm install onnxruntime-web"),
    ],
)
def test_a_missing_runtime_is_bad_input_with_the_command_that_installs_it(
    runtime, packages, command, monkeypatch
):
    monkeypatch.delenv("NODE_PATH", raising=False)
    options = opcheck.Options(runtime=runtime, runtime_options=environment(*packages))

    with pytest.raises(opcheck.InputError, match=command):
        opcheck.check(Mlp().eval(), (randn(2, 8),), options=options)


def test_a_python_that_is_not_there_is_bad_input():
    with pytest.raises(opcheck.InputError, match="python=nowhere/python names no Python"):
        Worker("onnxruntime", {"python": "nowhere/python"})
