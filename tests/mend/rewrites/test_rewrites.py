"""Rewritten models, judged by ONNX Runtime against the unchanged model."""

import importlib.util
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import onnxruntime
import pytest
import torch
from torch.utils._pytree import tree_leaves

import opcheck
from opcheck.exporter.steps import Exporter, without_strict_capture
from opcheck.isolation.forking import isolated
from opcheck.locate import blockers
from opcheck.mend.rewrites import search, sources
from tests.logs import sarif
from tests.mend.rewrites.cases import CASES
from tests.support import Function

QUICK = "only_raises_or_warns", "writes_in_place"
SCRIPT = '''"""A model."""

import torch


class Model(torch.nn.Module):
    def forward(self, x):
        """Halves."""
        steps = []
        while x.abs().max() > 1:  # Seldom more than twice.
            x = x / 2
            steps.append(x)
            if len(steps) == 3:
                break
        return x if x.sum() > 0 else -x
'''


def assert_right(model, inputs, file="fixed.onnx"):
    session = onnxruntime.InferenceSession(file)
    for each in inputs:
        pairs = zip(session.get_inputs(), tree_leaves(each), strict=True)
        actual = session.run(None, {declared.name: x.numpy() for declared, x in pairs})
        expected = [torch.as_tensor(output) for output in tree_leaves(model(*each))]
        torch.testing.assert_close(
            [torch.as_tensor(output) for output in actual], expected, atol=1e-4, rtol=1e-4
        )


def fix(model, example, **settings):
    options = opcheck.Options(reproductions=False)
    return opcheck.fix(model, example, "fixed.onnx", options=options, **settings)


def load(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.Model().eval()


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n in QUICK else [pytest.mark.slow]) for n in CASES]
)
def test_the_file_is_right_on_inputs_that_take_each_way(name):
    case = CASES[name]()
    code = case.model.forward.__code__

    report = fix(case.model, case.inputs[0], **case.settings)

    assert report.ok, str(report)
    assert case.model.forward.__code__ is code
    assert_right(case.model, case.inputs)
    if name == "only_raises_or_warns":
        [change] = report.runs[0].mending.changes
        assert "never raises ValueError" in change.done and "isnan" in change.location.code


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_outside_an_export_the_rewritten_code_does_what_it_did(name):
    case = CASES[name]()
    expected = [case.model(*each) for each in case.inputs]
    case = CASES[name]()
    example, exporter = case.inputs[0], Exporter(case.settings)

    def capture():
        with without_strict_capture():
            exporter.capture(case.model, example)

    found = isolated(
        lambda: [
            (each.key, each.text)
            for each in search.rewritten(capture, example, {}, lambda stop: True).sources.values()
        ]
    )
    assert found
    swaps = [
        replace(sources.source_of(function.__code__, sources.functions_in(path)), text=text)
        for (path, qualified), text in found
        for function in sources.functions_in(path)
        if function.__code__.co_qualname == qualified
    ]
    with sources.swapped_in(swaps):
        torch.testing.assert_close([case.model(*each) for each in case.inputs], expected)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("patch"), reason="needs patch")
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_the_patch_and_the_quick_fix_give_the_same_cure(ending):
    (path := Path("my model.py").absolute()).write_bytes(SCRIPT.replace("\n", ending).encode())
    model, before = load(path), path.read_bytes()
    inputs = [(torch.tensor([scale, 0.1]),) for scale in (3.0, 0.5, -0.7, -100.0)]

    report = fix(model, inputs[0])

    assert report.ok and path.read_bytes() == before and "fixed.onnx.patch" in str(report)
    report.save("log.sarif")
    results = sarif("log.sarif")["runs"][0]["results"]
    [[quick_fix]] = [result["fixes"] for result in results if "fixes" in result]
    lines = SCRIPT.splitlines(keepends=True)
    for edit in reversed(quick_fix["artifactChanges"][0]["replacements"]):
        region = edit["deletedRegion"]
        lines[region["startLine"] - 1 : region["endLine"] - 1] = [edit["insertedContent"]["text"]]
    Path("quick.py").write_text("".join(lines))

    subprocess.run(["patch", "-p1", "--binary", "-i", "fixed.onnx.patch"], check=True)
    assert b"# Seldom more than twice." in path.read_bytes()
    export = (
        "import runpy, sys, torch\n"
        "for name in 'my model', 'quick':\n"
        "    assert 'opcheck' not in sys.modules\n"
        "    model = runpy.run_path(name + '.py')['Model']().eval()\n"
        "    torch.onnx.export(model, (torch.tensor([3.0, 0.1]),), name + '.onnx')\n"
    )
    subprocess.run([sys.executable, "-c", export], check=True)
    assert_right(model, inputs, "my model.onnx")
    assert_right(model, inputs, "quick.onnx")


@pytest.mark.slow
def test_what_no_rewrite_helps_is_left_with_the_reason():
    def ranks(x):
        return x[0] if x.sum() > 0 else x

    report = fix(Function(ranks).eval(), (torch.randn(2, 3),))

    assert report.status == 1 and not list(Path().glob("fixed.onnx*"))
    [attempt] = report.runs[0].mending.unmended
    assert any("different ranks" in why for why in attempt.refused.values())


@pytest.mark.parametrize(
    ("name", "is_loop"),
    [("halves_until_small", True), ("early_exit", True), ("if_elif_else", False)],
)
def test_the_advice_fits_a_loop_as_well_as_a_branch(name, is_loop):
    case = CASES[name]()
    with pytest.raises(Exception, match="data-dependent") as raised:
        torch.export.export(case.model, case.inputs[0])

    advice = blockers.from_error(raised.value).advice

    assert ("torch.while_loop" in advice, "torch.cond" in advice) == (is_loop, not is_loop)
