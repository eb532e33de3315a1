import runpy
from pathlib import Path

import onnx
import pytest
import torch
from onnxscript import opset20 as op

from tests import files
from tests.checks.test_corpus import CASES, checked, fault_is_still_there, load
from tests.support import WRONG_GELU, Mlp, aten, check, fails, python, randn

WITHOUT_OPCHECK = (
    "import runpy, sys; sys.modules['opcheck'] = None;"
    " runpy.run_path(sys.argv[1], run_name='__main__')"
)


def folder_of(report, result):
    report.save("out/log.sarif")
    name = result.findings[0].reproduction
    assert name in result.message
    return Path("out", name)


@pytest.mark.slow
def test_a_reproduction_fails_until_the_translation_is_mended():
    report = check(Mlp(), randn(50, 8), table=WRONG_GELU, reproductions=True)
    first, second = fails(report)
    folder = folder_of(report, first)
    script = (folder / "repro.py").read_text()

    assert second.findings[0].reproduction == first.findings[0].reproduction
    assert {path.name for path in folder.iterdir()} == {"repro.py", "model.onnx", "issue.md"}
    assert f"torch {torch.__version__}" in (folder / "issue.md").read_text()
    assert len(script.splitlines()) < 70
    assert not first.findings[0].reproduction_note

    failing = python("-c", WITHOUT_OPCHECK, folder / "repro.py")
    assert "Tensor-likes are not close" in failing.stderr

    Path("mended.py").write_text(script.replace('approximate="tanh"', "approximate=approximate"))
    assert runpy.run_path("mended.py")["actual"][0].numel() == 1


def capped_abs(x):
    return op.Min(op.Abs(x), 1000.0)


@pytest.mark.slow
def test_it_says_so_when_only_real_values_show_the_fault():
    x = torch.cat([randn(500), torch.tensor([4321.125]), randn(11)])
    report = check(torch.abs, x, table={aten.abs.default: capped_abs}, reproductions=True)
    (result,) = fails(report)

    assert "Only values from your model show it" in result.message
    assert "torch.tensor([4321.0])" in (folder_of(report, result) / "repro.py").read_text()


@pytest.mark.slow
def test_a_translation_that_cannot_be_copied_gives_the_saved_onnx():
    table = {aten.sin.default: lambda x: op.Cos(x)}
    report = check(torch.sin, randn(4), table=table, reproductions=True)
    (result,) = fails(report)

    assert "runs the saved ONNX" in result.message
    with pytest.raises(AssertionError, match="not close"):
        runpy.run_path(str(folder_of(report, result) / "repro.py"))


QUICK = ("optimizer_epsilon_dropped",)


@pytest.mark.parametrize(
    "path",
    [
        pytest.param(path, id=path.stem, marks=[] if path.stem in QUICK else pytest.mark.slow)
        for path in CASES
        if not path.stem.startswith("clean")
    ],
)
def test_reproductions_of_real_faults_fail_without_opcheck(path):
    case = load(path)
    if not fault_is_still_there(case):
        pytest.skip("mended upstream")
    checked(case).save("log.sarif")
    scripts = list(Path("repros").glob("*/repro.py"))

    assert scripts
    for script in scripts:
        finished = python("-c", WITHOUT_OPCHECK, script)
        causes = ("AssertionError", "ONNXRuntimeError", "torch.onnx._internal.exporter._errors")
        assert finished.returncode < 0 or any(cause in finished.stderr for cause in causes)


def test_a_compared_files_wrong_node_gets_a_script_that_shows_it():
    path = files.edited(files.traced(files.Net(), files.IMAGE), files.lose_a_slope)
    report = files.compare(files.Net(), files.IMAGE, path, reproductions=True)
    report.save("log.sarif")

    [finding] = fails(report)[0].findings
    piece = onnx.load(Path(finding.reproduction, "model.onnx"))
    assert [node.op_type for node in piece.graph.node] == ["LeakyRelu"]
    finished = python(str(Path(finding.reproduction, "repro.py")))
    assert finished.returncode == 1 and "Tensor-likes are not close" in finished.stderr
