import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import opcheck
from opcheck import CompileError, compile_openvino
from tests.support import PROJECT, WRONG_GELU, Function, Mlp, check, command, fails, python, randn

RUNTIMES = ("onnxruntime", "reference", "openvino", "openvino-fx")
MODELS = """
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(2, 4, 3)

    def forward(self, x):
        left, right = self.conv(x).split(2, 1)
        return left.relu() + right

def build():
    return Net().eval(), (torch.ones(1, 2, 5, 5),)
"""


def every_runtime(*names):
    return [word for name in names for word in ("--runtime", name)]


def test_a_planted_fault_is_found_on_openvino_in_float32():
    report = check(Mlp(), randn(2, 8), table=WRONG_GELU, runtime="openvino")

    assert [(r.node, r.stage) for r in fails(report)] == [
        ("gelu", "translation"),
        ("gelu_1", "translation"),
    ]
    assert report.runs[0].runtime_settings == {"device": "CPU", "INFERENCE_PRECISION_HINT": "f32"}


@pytest.mark.slow
def test_a_real_difference_is_attributed_to_the_runtime_that_has_it():
    """OpenVINO's CPU plugin computes int64 in 32 bits."""
    Path("wide.py").write_text(
        "import torch\nfrom tests.support import Function\n"
        "def build():\n    return Function(torch.neg).eval(), (torch.tensor([2**40, 3]),)\n"
    )

    finished = command("check", "wide.py:build", "-o", "log.sarif", *every_runtime(*RUNTIMES[:3]))

    by_runtime = {run.runtime: run for run in opcheck.Report.load("log.sarif").runs}
    assert {name: run.status for name, run in by_runtime.items()} == {
        "onnxruntime": 0,
        "reference": 0,
        "openvino": 1,
    }
    (result,) = by_runtime["openvino"].nodes
    assert result.stage == "runtime"
    row = next(line for line in finished.stdout.splitlines() if line.startswith("aten.neg"))
    assert row.split()[1:] == ["1", "pass", "1", "pass", "1", "fail"]
    reproduction = python(Path(result.findings[0].reproduction, "repro.py"))
    assert "Tensor-likes are not equal" in reproduction.stderr


@pytest.mark.slow
@pytest.mark.parametrize("fill", [lambda x: x.new_ones(()), lambda x: x.new_full((), 2.0)])
@pytest.mark.parametrize(("optimize", "verdict"), [(True, "bypass"), (False, "fail")])
def test_a_runtime_fault_counts_unless_the_node_was_folded_away(fill, optimize, verdict):
    """OpenVINO expands a scalar to the empty shape as shape [1]."""
    report = check(
        lambda x: x + fill(x), randn(3), runtime="openvino", export={"optimize": optimize}
    )

    (result,) = (r for r in report.runs[0].nodes if r.verdict != "pass")
    assert result.verdict == verdict
    assert "float32[1] instead of float32[]" in result.message


@pytest.mark.slow
def test_a_fault_on_negative_indices_counts_only_where_the_model_can_make_them():
    """OpenVINO's PyTorch front end misreads a negative index beside another index."""

    def pick(x, free):
        rows, columns = torch.arange(4)[:, None], torch.arange(5)
        return x[rows, columns], x[rows, free], x[rows, columns - 5]

    report = check(pick, randn(4, 5), torch.arange(5), runtime="openvino-fx")

    assert [(r.node, r.probe) for r in fails(report)] == [
        ("index_1", "materialized"),
        ("index_2", "example"),
    ]


@pytest.mark.slow
def test_the_fx_route_takes_memory_formats_layouts_dtypes_and_devices():
    def rearrange(x):
        ones = torch.ones(2, dtype=torch.float16, layout=torch.strided, device="cpu")
        return x.mT.contiguous() + ones, x.clone(memory_format=torch.channels_last)

    report = check(rearrange, randn(1, 3, 2, 4), runtime="openvino-fx")

    assert {result.verdict for result in report.results} == {"pass"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.cat([torch.tensor([]), x]),
        lambda x: torch.fft.fftn(x).real,
        lambda x: torch.where(torch.arange(4) > 0, torch.arange(4).log().long() + 8, 0) * x,
    ],
    ids=["an empty cache", "complex values", "a constant past 32 bits"],
)
def test_a_node_that_fails_only_when_cut_out_of_its_graph_is_no_finding(function):
    report = check(function, randn(2, 4), runtime="openvino-fx")

    assert report.ok
    assert {result.reason for result in report.results if result.reason} == {"needs-its-graph"}


@pytest.mark.slow
def test_the_fx_route_needs_no_onnx_translation_and_names_what_openvino_lacks():
    report = check(lambda x: (x.cumsum(0), x.digamma()), randn(3).abs(), runtime="openvino-fx")

    assert [(r.op, r.rule_id) for r in report.runs[0].nodes] == [
        ("aten.cumsum.default", "OPC0001"),
        ("aten.digamma.default", "OPC1004"),
    ]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_no_runtime_opens_a_connection_or_writes_in_the_home_folder():
    Path("models.py").write_text(MODELS)
    home = Path("home").absolute()
    home.mkdir()
    hidden = ("CI", "ORT_DISABLE_TELEMETRY", "XDG_")
    environment = {key: value for key, value in os.environ.items() if not key.startswith(hidden)}
    trace = ["strace", "-f", "--seccomp-bpf", "-o", "calls", "-e", "trace=connect,sendto,execve"]
    checks = [
        sys.executable,
        "-m",
        "opcheck",
        "check",
        "models.py:build",
        *every_runtime(*RUNTIMES),
    ]

    finished = subprocess.run(
        [*trace, *checks], env={**environment, "HOME": str(home)}, capture_output=True, text=True
    )

    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert finished.stdout.count("0 bypass, 0 fail") == len(RUNTIMES)
    calls = Path("calls").read_text()
    assert calls.count("opcheck.runtimes.worker") == len(RUNTIMES)
    assert "AF_INET" not in calls
    assert list(home.iterdir()) == []


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("device=TPU", "Available: CPU"),
        ("INFERENCE_PRECISON_HINT=f32", "Did you mean 'INFERENCE_PRECISION_HINT'"),
        ("PERFORMANCE_HINT=quick", "CPU refuses PERFORMANCE_HINT=quick"),
        ("device", "KEY=VALUE"),
    ],
)
@pytest.mark.slow
def test_an_unknown_device_or_property_is_bad_input(option, cause):
    Path("models.py").write_text(MODELS)

    finished = command("check", "models.py:build", "--runtime=openvino", "--runtime-option", option)

    assert finished.returncode == 2
    assert cause in finished.stderr


RUN_BLOB = """
import sys; sys.modules["openvino_telemetry"] = None
import numpy, openvino
compiled = openvino.Core().import_model(open(sys.argv[1], "rb").read(), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
numpy.save("actual.npy", compiled(list(numpy.load("inputs.npz").values()))[0])
"""  # noqa: E501


def run_blob_in_a_fresh_process(path, *inputs):
    np.savez("inputs.npz", *(tensor.numpy() for tensor in inputs))
    finished = python("-c", RUN_BLOB, path)
    assert finished.returncode == 0, finished.stderr
    return torch.from_numpy(np.load("actual.npy"))


@pytest.mark.slow
def test_a_blob_loaded_in_a_fresh_process_matches_eager():
    model = Mlp().eval()
    program = torch.export.export(
        model, (randn(2, 8),), dynamic_shapes=({0: torch.export.Dim("n")},)
    )

    blob = compile_openvino(program, [("device", b"CPU"), ("PERFORMANCE_HINT", "LATENCY")])

    Path("mlp.blob").write_bytes(blob)
    other = randn(8, 2).t().contiguous()
    torch.testing.assert_close(run_blob_in_a_fresh_process("mlp.blob", other), model(other))


@pytest.mark.slow
def test_a_wrong_blob_is_withheld_and_the_node_checks_say_where():
    program = torch.export.export(Function(lambda x: x.abs() % 1000), (torch.tensor([2**40 + 7]),))

    with pytest.raises(CompileError, match=r"gives wrong values.*aten\.abs") as raised:
        compile_openvino(program)

    assert raised.value.diagnostics.status == 1


@pytest.mark.slow
def test_the_compile_command():
    Path("models.py").write_text(MODELS)

    finished = command("compile", "models.py:build", "-o", "net.blob")

    assert (finished.returncode, "static" in finished.stdout) == (0, True)
    assert run_blob_in_a_fresh_process("net.blob", randn(1, 2, 5, 5)).shape == (1, 2, 3, 3)


@pytest.mark.slow
def test_the_example_runtime_can_be_installed_and_used(monkeypatch):
    shutil.copytree(PROJECT / "examples" / "half_runtime", "package")
    installed = python("-m", "pip", "install", "--no-build-isolation", "--target=site", "./package")
    assert installed.returncode == 0, installed.stderr
    monkeypatch.syspath_prepend(Path("site").absolute())

    report = check(torch.exp, randn(8), runtime="half")

    assert report.runs[0].versions["half-runtime"] == "1.0"
    assert [(result.op, result.stage) for result in fails(report)] == [
        ("aten.exp.default", "runtime")
    ]
