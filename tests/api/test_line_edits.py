"""A checked cure of one line is a quick fix, and applying it mends the export."""

import runpy
from pathlib import Path

import pytest

from opcheck.api.line_edits import edited
from tests import logs

SCRIPT = """
import opcheck
from tests.corpus.optimizer_epsilon_dropped import build

model, args, *_ = build()
options = opcheck.Options(probes=("example",), reproductions=False, log="log.sarif")
if model:
    program = opcheck.export(model, args, op_level_debug=options)  # for the app
"""


def test_the_quick_fix_in_a_log_makes_the_export_right():
    script = Path("script.py").absolute()
    script.write_text(SCRIPT)
    assert runpy.run_path(str(script))["program"].diagnostics.status == 1
    [fix] = logs.sarif("log.sarif")["runs"][0]["results"][-1]["fixes"]
    [edit] = fix["artifactChanges"][0]["replacements"]
    region, lines = edit["deletedRegion"], SCRIPT.splitlines()
    old = lines[region["startLine"] - 1][region["startColumn"] - 1 : region["endColumn"] - 1]
    script.write_text(SCRIPT.replace(old, edit["insertedContent"]["text"]))
    assert runpy.run_path(str(script))["program"].diagnostics.ok


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ('torch.onnx.export(m, (x), "é",)', 'torch.onnx.export(m, (x), "é", optimize=False)'),
        ("opcheck.export(m, optimize=True, f=f)", "opcheck.export(m, optimize=False, f=f)"),
        ("opcheck.export(m, **settings)", ""),
        ("opcheck.export(", ""),
        ('yolo.export(format="onnx")', ""),
    ],
)
def test_only_a_plain_call_is_edited(code, expected):
    assert edited(code, "optimize=False") == expected


def test_torchscript_is_offered_only_where_a_file_is_all_that_is_wanted():
    assert "dynamo=False" in edited('torch.onnx.export(m, x, "m.onnx")', "dynamo=False")
    assert not edited('program = torch.onnx.export(m, x, "m.onnx")', "dynamo=False")
    assert not edited("torch.onnx.export(m, x).save(path)", "dynamo=False")
