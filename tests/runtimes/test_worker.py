"""Crashes, hangs and a hostile machine."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nbclient
import nbformat
import psutil
import pytest
import torch
from onnxruntime.datasets import get_example
from onnxscript import opset20 as op

import opcheck
from opcheck.runtimes.protocol import RuntimeFailure
from opcheck.runtimes.worker.client import Worker
from tests.support import PROJECT, WRONG_GELU, Mlp, aten, check, command, fails, randn


def takes_many_minutes(x):
    square = op.Expand(op.ReduceSum(op.Mul(x, 0.0)), [6000, 6000])
    for _ in range(100):
        square = op.MatMul(square, square)
    return op.Add(x, op.ReduceSum(square, keepdims=0))


def workers(parent=None):
    children = (parent or psutil.Process()).children(recursive=True)
    commands = {child: child.as_dict(["cmdline"], ad_value=[])["cmdline"] for child in children}
    return [child for child in children if "opcheck.runtimes.worker" in commands[child]]


@pytest.fixture
def temporary_folder(tmp_path, monkeypatch):
    folder = tmp_path / "temporary"
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.mark.slow
def test_a_hang_is_that_nodes_fail_and_the_run_goes_on(temporary_folder):
    table = {aten.sin.default: takes_many_minutes, aten.cos.default: lambda x: op.Sin(x)}
    report = check(lambda x: x.sin().exp().cos(), randn(3), table=table, timeout=1)

    assert [(r.node, r.rule_id) for r in report.runs[0].nodes] == [
        ("sin", "OPC1008"),
        ("exp", "OPC0001"),
        ("cos", "OPC1001"),
    ]
    assert not workers()
    assert not list(temporary_folder.glob("opcheck-*"))


def test_a_crash_is_that_nodes_fail_and_the_run_goes_on():
    def divides_the_smallest_integer(x):
        zeros = op.Mul(x, 0)
        return op.Div(op.Add(zeros, op.Constant(value_int=-(2**63))), op.Sub(zeros, 1))

    table = {aten.abs.default: divides_the_smallest_integer}
    report = check(lambda x: -x.abs(), torch.tensor([1, 2]), table=table, probes=["example"])

    if report.results[0].rule_id == "OPC1001":
        pytest.skip("this division does not trap here")
    assert [result.rule_id for result in report.runs[0].nodes] == ["OPC1007", "OPC0001"]


@pytest.mark.slow
def test_a_worker_killed_in_the_middle_of_a_node_blames_nobody():
    def slow_sin(x):
        square = op.Expand(op.ReduceSum(op.Mul(x, 0.0)), [2500, 2500])
        return op.Add(op.Sin(x), op.ReduceSum(op.MatMul(square, square), keepdims=0))

    killed, done = [], threading.Event()

    def kill_a_busy_worker():
        while not killed and not done.wait(0.005):
            for worker in workers():
                if worker.memory_info().rss > 95e6:
                    worker.kill()
                    killed.append(worker)

    killer = threading.Thread(target=kill_a_busy_worker)
    killer.start()
    try:
        report = check(torch.sin, randn(3), table={aten.sin.default: slow_sin})
    finally:
        done.set()
        killer.join()

    assert killed
    assert {result.verdict for result in report.results} == {"pass"}


UNGUARDED_SCRIPT = """
import sys, torch, opcheck
sys.path.insert(0, {project!r})
from tests.runtimes.test_worker import takes_many_minutes
print("started", flush=True)
table = {{torch.ops.aten.tanh.default: takes_many_minutes}}
model = torch.nn.Tanh().eval()
opcheck.export(model, (torch.ones(2),), custom_translation_table=table, op_level_debug=True)
"""


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_unguarded_script_leaves_nothing_behind(ending, temporary_folder):
    Path("script.py").write_text(UNGUARDED_SCRIPT.format(project=str(PROJECT)))
    script = subprocess.Popen(
        [sys.executable, "script.py"],
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    spinning = []
    while not spinning and script.poll() is None:
        time.sleep(0.2)
        spinning = [w for w in workers(psutil.Process(script.pid)) if w.cpu_times().user > 2]
    os.killpg(script.pid, ending)
    output, _ = script.communicate(timeout=60)
    _, alive = psutil.wait_procs(spinning, timeout=5)

    assert output.count(b"started") == 1
    assert spinning
    assert not [worker for worker in alive if worker.status() != psutil.STATUS_ZOMBIE]
    assert not list(temporary_folder.glob("opcheck-*"))


@pytest.mark.slow
def test_in_a_notebook():
    cell = "import torch, opcheck\nprint(opcheck.check(torch.nn.Tanh().eval(), (torch.ones(2),)))"
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell)])

    nbclient.execute(notebook, timeout=300)

    assert "1 pass, 0 bypass, 0 fail" in str(notebook.cells[0].outputs)


def test_a_full_disk_is_opchecks_own_error_and_the_export_survives():
    resource = pytest.importorskip("resource")
    Path("reports").mkdir()
    Path("reports/Tanh.sarif").write_text("the earlier log")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1500, limits[1]))
    try:
        with pytest.warns(UserWarning, match="cannot write"):
            program = opcheck.export(
                torch.nn.Tanh().eval(), (randn(100, 100),), verbose=False, op_level_debug=True
            )
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    assert program.diagnostics.status == 3
    assert program.diagnostics.results[0].reason == "internal-error"
    assert [path.read_text() for path in Path("reports").iterdir()] == ["the earlier log"]


@pytest.mark.slow
def test_two_runs_writing_to_one_folder_never_leave_a_broken_log():
    reports = [check(Mlp(layers), randn(2, 8), table=WRONG_GELU) for layers in (1, 9)]

    def write_and_read(report):
        for _ in range(30):
            report.save("shared/log.sarif")
            assert opcheck.Report.load("shared/log.sarif") in reports

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(write_and_read, reports))
    assert os.listdir("shared") == ["log.sarif"]


def test_a_tensor_over_the_memory_limit_is_a_quick_bypass_that_names_the_limit():
    with torch.device("meta"):
        report = check(lambda x: (x.exp(), x[:2, :2].clone()), torch.empty(10**6, 10**6))

    assert (report.results[0].reason, report.runs[0].nodes[-1].verdict) == ("too-large", "pass")
    assert "memory_limit_gb is 4" in report.results[0].message


@pytest.mark.slow
def test_paths_with_spaces_and_other_scripts(temporary_folder, monkeypatch):
    folder = Path("mein Modell 模型 #1")
    (folder / "tmp ü").mkdir(parents=True)
    monkeypatch.setattr(tempfile, "tempdir", str((folder / "tmp ü").absolute()))
    source = folder / "größe.py"
    source.write_bytes((PROJECT / "examples" / "pooling.py").read_bytes())

    finished = command("check", f"{source}:build", "-o", folder / "ergebnis é.sarif")

    assert finished.returncode == 1
    result = fails(opcheck.Report.load(folder / "ergebnis é.sarif"))[0]
    assert result.location.path == str(source.absolute())
    assert (folder / result.findings[0].reproduction / "repro.py").exists()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_model_on_a_gpu():
    report = check(Mlp().cuda(), randn(2, 8).cuda(), table=WRONG_GELU)

    assert [result.node for result in fails(report)] == ["gelu", "gelu_1"]


def test_an_error_of_loading_ahead_goes_to_the_run_of_that_file_alone(tmp_path):
    (bad := tmp_path / "bad.onnx").write_text("no model")
    with Worker("onnxruntime", {}) as worker:
        worker.load_ahead(str(bad), 60, "none")

        assert worker.run(get_example("mul_1.onnx"), None, timeout=60) == []
        with pytest.raises(RuntimeFailure, match="Protobuf"):
            worker.run(str(bad), None, timeout=60)
