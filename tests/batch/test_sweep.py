import pytest

import opcheck
from tests.support import command


@pytest.mark.slow
def test_a_sweep_gives_a_log_a_table_by_dtype_and_its_coverage():
    operators = ["--op", "gelu", "--op", "aten.neg", "--op", "lstm", "--op", "searchsorted"]
    finished = command("sweep", *operators, "--dtype=float32", "--samples=3", "-o", "log.sarif")

    (run,) = opcheck.Report.load("log.sarif").runs
    verdicts = {(result.op, result.verdict) for result in run.results}
    assert verdicts >= {
        ("aten.gelu.default", "pass"),
        ("aten.neg.default", "pass"),
        ("aten.lstm.input", "pass"),
        ("aten.searchsorted.Tensor", "fail"),
    }
    assert {result.sample for result in run.results if "gelu" in result.op} >= {
        "nn.functional.gelu[0]",
        "nn.functional.gelu[7]",
    }
    assert finished.returncode == 1
    lines = [line.split() for line in finished.stdout.splitlines()]
    assert lines[0] == ["op", "float32"]
    assert ["aten.lstm.input", "pass", "1"] in lines
    assert f"of the {len(run.sweep.translated)} aten overloads" in finished.stdout


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--op gelu_x", "No operator sample of PyTorch's matches 'gelu_x'"),
        ("--dtype flaot32", "Did you mean 'float32'"),
        ("--opset 99", "--opset must be from"),
        ("--op gelu --dtype bool", "no bool samples"),
        ("--samples 0", "1 or more"),
    ],
)
def test_bad_input(flags, cause):
    finished = command("sweep", *flags.split())

    assert (finished.returncode, cause in finished.stderr) == (2, True)
