"""What only torch 2.9 and 2.10 take. ``nox -s oldest`` runs these."""

import inspect
from pathlib import Path

import pytest
import torch
from onnxscript import opset20 as op

import opcheck
from tests.support import Function, aten, check, randn

pytestmark = pytest.mark.skipif(
    "fallback" not in inspect.signature(torch.onnx.export).parameters, reason="a later torch"
)


def test_a_list_of_translations_is_used_in_the_exporters_order():
    def wrong(self):
        return op.Neg(self)

    def right(self):
        return op.Abs(self)

    report = check(
        torch.abs, randn(8), table={aten.abs.default: [wrong, right]}, reproductions=True
    )
    report.save("log.sarif")

    assert [result.verdict for result in report.results] == ["fail", "fail"]
    assert "[wrong, right]" in next(Path().rglob("repro.py")).read_text()


def branches(x):
    return x.sin() if x.sum() > -1e9 else x


def has_no_translation(x):
    return torch.nn.functional.adaptive_max_pool2d(x, 2)


@pytest.mark.parametrize("function", [branches, has_no_translation])
def test_after_a_fallback_the_torchscript_file_is_what_is_checked(function):
    model, args = Function(function).eval(), (randn(1, 1, 4, 4),)

    program = opcheck.export(model, args, "model.onnx", fallback=True, op_level_debug=True)

    assert program.exported_program is None
    assert program.diagnostics.status == 0
    assert "fell back to TorchScript" in str(program.diagnostics)
