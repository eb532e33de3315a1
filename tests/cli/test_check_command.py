import os
import pty
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import opcheck
from tests import files
from tests.support import PROJECT, Mlp, command, randn

EXAMPLE = f"{PROJECT / 'examples' / 'pooling.py'}:build"
BUILDERS = """
import torch
from tests.support import WRONG_GELU, Mlp

def planted():
    return Mlp(12).eval(), (torch.ones(2, 8),), {"custom_translation_table": WRONG_GELU}

def right():
    return Mlp().eval(), (torch.ones(2, 8),)

def more_inputs():
    return [(torch.zeros(2, 8),)]

def raises():
    raise KeyError("no such checkpoint")

def only_a_model():
    return Mlp()

def not_a_model():
    return "resnet", ()

def misfit():
    return Mlp().eval(), (torch.ones(2, 3),)

def too_many():
    return Mlp().eval(), (torch.ones(2, 8), 1)

def unknown_setting():
    return *right(), {"opset": 18}
"""


@pytest.fixture(autouse=True)
def builders(in_empty_folder):
    Path("builders.py").write_text(BUILDERS)


@pytest.mark.slow
def test_identical_findings_are_one_entry_with_their_line():
    finished = command("check", "builders.py:planted", "--no-reproductions")

    assert finished.returncode == 1
    assert finished.stdout.count("FAIL aten.gelu.default (12 nodes") == 1
    assert "x = torch.nn.functional.gelu(layer(x))" in finished.stdout
    assert "coverage 100%. The whole model was compared" in finished.stdout
    assert finished.stdout.endswith(f"Log: {Path('reports/Mlp.sarif')}\n")
    assert finished.stderr == ""


def test_flags_reach_the_log():
    finished = command(
        *("check", "builders:right", "-o", "log.sarif", "--probes", "example", "--seed", "7"),
        *("--tolerance", "aten.gelu=0.5,0.25", "--provider", "CPUExecutionProvider"),
        *("--inputs", "builders.py:more_inputs"),
    )

    assert finished.returncode == 0
    (run,) = opcheck.Report.load("log.sarif").runs
    assert (run.seed, run.options["op_tolerances"]) == (7, {"aten.gelu": [0.5, 0.25]})
    assert run.whole_model.compared_on == ("example", "user")


def test_a_saved_program():
    dynamic = ({0: torch.export.Dim("rows", max=9)},)
    program = torch.export.export(Mlp().eval(), (randn(2, 8),), dynamic_shapes=dynamic)
    torch.export.save(program, "saved.pt2")

    assert command("check", "saved.pt2").returncode == 0
    (run,) = opcheck.Report.load("reports/saved.sarif").runs
    assert run.whole_model.compared_on == ("example", "shapes")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("missing.py:build", "no file missing.py"),
        ("builders.py", "names no function"),
        ("builders.py:rihgt", "Did you mean 'right'"),
        ("no.such.package:build", "No module named 'no'"),
        ("builders.py:raises", r"KeyError: 'no such checkpoint' \(at .*builders.py:15\)"),
        ("builders.py:only_a_model", r"must return \(model, args\)"),
        ("builders.py:not_a_model", "must be a torch.nn.Module"),
        ("builders.py:misfit", "do not fit the model"),
        ("builders.py:too_many", "too many positional arguments"),
        ("builders.py:unknown_setting", "Unknown export argument 'opset'"),
        ("corrupt.pt2", "corrupt.pt2 is corrupt"),
        ("builders.py:raises -o builders.py/log.sarif", "Cannot write"),
        ("builders.py:raises -o .", "it is a folder"),
        ("builders.py:raises --runtime onnxrutime", "Did you mean 'onnxruntime'"),
        ("builders.py:raises --probes edgy", "Did you mean 'edge'"),
        ("builders.py:raises --tolerance aten.gelu=1", "OP=RTOL,ATOL"),
        ("builders.py:raises --thourough", "No such option"),
        ("builders.py:right --provider TpuProvider", "Available: .*CPUExecutionProvider"),
    ],
)
def test_bad_input_gets_one_message_and_status_2(arguments, cause):
    Path("corrupt.pt2").write_bytes(b"PK half a file")

    finished = command("check", *arguments.split())

    assert finished.returncode == 2
    assert re.search(cause, finished.stderr)
    assert "Traceback" not in finished.stderr
    assert not Path("reports").exists()


@pytest.mark.slow
def test_the_readmes_example_on_a_terminal_shows_a_bar_and_its_finding_and_no_chatter():
    readme = (PROJECT / "README.md").read_text(encoding="utf-8")
    arguments = re.search(r"opcheck (check examples/\S+)", readme)[1].split()
    shutil.copytree(PROJECT / "examples", "examples")
    ours, theirs = pty.openpty()
    child = subprocess.Popen(
        [sys.executable, "-m", "opcheck", *arguments],
        stdout=theirs,
        stderr=theirs,
        env={**os.environ, "TERM": "xterm", "COLUMNS": "100"},
    )
    os.close(theirs)
    shown = b""
    with os.fdopen(ours, "rb", buffering=0) as terminal, pytest.raises(OSError):
        while chunk := terminal.read(4096):
            shown += chunk

    assert child.wait() == 1
    text = re.sub(r"\x1b\[[0-9;?]*\w", "", shown.decode())
    assert "Exporting" in text
    assert "torch.onnx" not in text
    assert "torchvision" not in text
    for line in re.search(r"```text\n(.*?)```", readme, re.DOTALL)[1].splitlines():
        assert line in text or line.strip() == "..."


def test_a_file_as_the_reference_points_at_no_line_of_the_command():
    right = files.traced(files.Net(), files.IMAGE)
    wrong = files.edited(right, files.lose_a_slope)

    assert command("compare", right, wrong, "-o", "log.sarif").returncode == 1
    assert {result.location for result in opcheck.Report.load("log.sarif").results} == {None}
    assert opcheck.compare(right, (), wrong).runs[0].whole_model.location.path == __file__


def test_comparing_a_mended_file_keeps_the_log_of_its_fix():
    right = files.traced(files.Net(), files.IMAGE)
    wrong = files.edited(right, files.lose_a_slope)
    assert command("fix", right, "--from", wrong, "-o", "fixed.onnx").returncode == 0

    assert "reports/fixed.fix.sarif" in command("compare", right, "fixed.onnx").stdout
    [mended] = opcheck.Report.load("reports/fixed.fix.sarif").runs
    assert mended.mending.changes and mended.made_from == "model.onnx (shipped.onnx)"
    assert opcheck.Report.load("reports/fixed.sarif").runs[0].mending is None
