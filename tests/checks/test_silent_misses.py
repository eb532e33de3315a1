"""Ways in which a wrong model could be called right, or a finding be lost."""

import pytest
import torch
from onnxscript import opset20 as op

import opcheck
from opcheck.judge.model import OutputJudge
from opcheck.judge.outcome import Differs
from opcheck.locate.fx.first_wrong_stage import StageSearch
from opcheck.models.candidates import Host
from tests.support import Function, aten, check, fails, randn

WRONG_SIN = {aten.sin.default: lambda self: op.Cos(self)}
DYNAMIC = {"dynamic_shapes": (({0: torch.export.Dim.DYNAMIC},),)}


def off_in_export(x, share):
    """A fault that only the whole model shows."""
    return x * (1 + share) if torch.onnx.is_in_onnx_export() else x * 1


def test_one_tensor_passed_twice_makes_the_model_ignore_an_input():
    x = randn(4)

    (result,) = fails(check(lambda a, b: a.sin() + b, x, x), "model")

    assert result.stage == "capture"
    assert "one tensor twice" in result.message
    assert check(lambda a, b: a.sin() + b, x, x.clone()).ok


@pytest.mark.parametrize(
    ("dtype", "mask", "share"),
    [(torch.float32, -1e9, 0.01), (torch.float32, -1e4, 0.01), (torch.float16, -1e4, 0.1)],
)
@pytest.mark.slow
def test_a_mask_in_the_output_does_not_excuse_the_rest(dtype, mask, share):
    def masked(share):
        return lambda x, hidden: off_in_export(x.sin(), share) + hidden * mask

    args = randn(64, dtype=dtype), (torch.arange(64) % 2).to(dtype)

    assert fails(check(masked(share), *args), "model")
    assert check(masked(0), *args).runs[0].whole_model.verdict == "pass"


def test_a_mask_that_follows_the_dtype_is_not_taken_for_instability():
    def masked(x):
        return off_in_export(x, 0.1).masked_fill(x < 0.5, torch.finfo(x.dtype).min)

    assert fails(check(masked, randn(64).half()), "model")


def test_a_wrong_mask_value_is_a_difference():
    judge = OutputJudge([torch.tensor([0.5, -1e9])])

    assert isinstance(judge.compare([torch.tensor([0.5, -1e4])]), Differs)


def test_a_narrow_float_loosens_only_the_outputs_that_are_computed_in_it():
    def two(x, stored):
        return x.half().sin(), off_in_export(x + stored.float(), 0.004)

    report = check(two, randn(64), randn(64, dtype=torch.bfloat16))

    assert fails(report, "model")[0].mismatch.output == 1


@pytest.mark.slow
def test_a_branch_far_above_the_example_size_is_found():
    report = check(lambda x: x.sin() if len(x) <= 5000 else x.cos(), randn(4), export=DYNAMIC)

    (result,) = fails(report, "model")
    assert (result.stage, result.probe) == ("capture", "shapes")


def test_a_bound_too_large_to_try_is_named():
    report = check(lambda x: x.sin() if len(x) <= 10**9 else x.cos(), randn(4), export=DYNAMIC)

    assert "<=1000000000" in report.runs[0].whole_model.message


def unguarded(model, *args, **settings):
    options = opcheck.Options(reproductions=False)
    return opcheck.check(Function(model).eval(), args, options=options, **settings)


def test_a_mismatch_outlives_an_error_in_the_search_for_its_stage(monkeypatch):
    monkeypatch.delattr(StageSearch, "_in_pytorch")

    report = unguarded(lambda x: off_in_export(x, 0.1), randn(4))

    assert report.status == 1
    assert "guess" in fails(report, "model")[0].message
    assert report.runs[0].errors


@pytest.mark.slow
def test_nodes_are_checked_even_if_the_model_cannot_be_read(monkeypatch):
    monkeypatch.delattr(Host, "load")

    report = unguarded(torch.sin, randn(4), custom_translation_table=WRONG_SIN)

    assert [result.op for result in fails(report)] == ["aten.sin.default"]
    assert report.runs[0].whole_model.verdict == "bypass"


def test_a_module_that_runs_only_in_export_is_checked_against_its_program():
    def export_only(x):
        assert torch.onnx.is_in_onnx_export(), "only for export"
        return x.sin()

    report = check(export_only, randn(4))

    assert report.ok
    assert "the module raises AssertionError" in report.runs[0].whole_model.message
    assert "Capture was not checked" in str(report)


def test_a_blob_that_cannot_be_compared_is_refused():
    program = torch.export.export(Function(lambda x: x + torch.rand(4)), (randn(4),))

    with pytest.raises(opcheck.InputError, match="cannot be verified"):
        opcheck.compile_openvino(program)


def test_far_sizes_take_sides_of_a_relu_that_no_row_of_the_example_takes():
    def share(x):
        centred = (x - x.mean() + shift).relu()
        return centred / centred.sum(1, keepdim=True).clamp(min=1e-15)

    shift = torch.tensor([0.0, 0.5])
    x = torch.tensor([[3.1, -2.2], [-2.7, 2.4], [2.9, -3.3], [-2.1, 1.9]])
    table = {aten.clamp.default: lambda self, min=None, max=None: op.Identity(self)}
    dynamic = {"dynamic_shapes": (({0: "rows"},),)}

    whole = check(share, x, table=table, export=dynamic, probes=["example", "shapes"]).runs[0]

    assert whole.whole_model.verdict == "fail" and whole.whole_model.probe == "shapes"
