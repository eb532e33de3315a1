import pytest
import torch
from onnxscript import opset20 as op
from torch.nn import functional

import opcheck
from opcheck.results import rules
from tests.support import WRONG_GELU, Function, Mlp, aten, check, fails, randn


def scaled_sin(factor):
    return {aten.sin.default: lambda x: op.Mul(op.Sin(x), op.CastLike(factor, x))}


def test_a_mismatch_keeps_its_numbers():
    x = torch.tensor([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]])
    clipped = {aten.neg.default: lambda x: op.Max(op.Neg(x), op.CastLike(-4.5, x))}

    mismatch = fails(check(torch.neg, x, table=clipped))[0].mismatch

    assert (mismatch.count, mismatch.total, mismatch.max_error) == (2, 6, 1.5)
    worst = mismatch.worst
    assert (worst.index, worst.actual, worst.expected) == ((1, 2), -4.5, -6.0)
    assert 0 < worst.allowed < 1e-3
    assert sum(mismatch.histogram) == 6


def test_tiny_values_do_not_pass_on_the_absolute_tolerance():
    zeros = {aten.sin.default: lambda x: op.Sub(x, x)}
    report = check(torch.sin, torch.full((4,), 5e-6), table=zeros, probes=["example"])

    assert fails(report)[0].level == "error"


def test_float64_is_held_to_float64():
    through_float32 = {aten.neg.default: lambda x: op.CastLike(op.Neg(op.Cast(x, to=1)), x)}
    x = torch.tensor([0.1, 0.2], dtype=torch.float64)

    assert fails(check(torch.neg, x, table=through_float32))


@pytest.mark.slow
def test_float32_precision_in_a_float64_node_counts_only_if_it_reaches_an_output():
    through_float32 = {aten.neg.default: lambda x: op.CastLike(op.Neg(op.Cast(x, to=1)), x)}
    x = torch.tensor([1_700_000_001.0, 0.1], dtype=torch.float64)

    harmless = check(lambda x: (-x).float(), x, table=through_float32)
    magnified = check(lambda x: (-x + x).float(), x, table=through_float32)

    assert {result.verdict for result in harmless.results} == {"pass"}
    assert [(result.node, result.level) for result in fails(magnified)] == [("neg", "error")]


@pytest.mark.slow
def test_a_small_fault_in_half_precision_is_found_in_float32():
    (result,) = fails(check(torch.sin, randn(64).half(), table=scaled_sin(1.001)))

    assert result.findings[0].trigger == "in float32"


def test_a_mask_value_does_not_excuse_errors_beside_it():
    x = torch.tensor([1.0, 2.0, torch.finfo(torch.float32).min])
    off = {aten.neg.default: lambda x: op.Add(op.Neg(x), op.CastLike(0.01, x))}

    assert fails(check(torch.neg, x, table=off, probes=["example"]))


def centred(count):
    x = randn(count)
    return x - x.mean()


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (torch.sum, (centred(200_000),)),
        (torch.matmul, (randn(2, 30_000), randn(30_000, 3))),
        (lambda x: x.topk(5)[1], (torch.ones(64),)),
        (lambda x: x.topk(5, sorted=False), (randn(64),)),
        (lambda x: functional.max_pool2d(x, 2, return_indices=True), (torch.ones(1, 1, 4, 4),)),
        (lambda x: torch.nan_to_num(x.log()), (torch.tensor([0.0, -1.0, 2.0]),)),
        (lambda x: torch.empty_like(x).copy_(x), (randn(3),)),
    ],
    ids=["cancelling sum", "long sum", "ties", "unsorted", "pool ties", "nan_to_num", "empty"],
)
def test_right_answers_that_differ_raise_no_alarm(function, args):
    report = check(function, *args)

    assert report.ok
    assert not fails(report)


def test_a_long_sum_that_cancels_never_fails():
    program = torch.onnx.export(Function(torch.sum).eval(), (centred(200_000),))
    options = opcheck.Options(probes=(), inputs=[(centred(200_000).roll(n),) for n in range(20)])

    node, model = opcheck.check(program, options=options).results

    assert node.verdict == "pass"
    assert model.rule_id == rules.ILL_CONDITIONED.id


def test_wrong_indices_among_ties_are_still_found():
    def first_indices(x, k):
        return op.TopK(x, [k])[0], op.Range(0, k, 1)

    report = check(lambda x: x.topk(3), randn(9).round(), table={aten.topk.default: first_indices})

    assert fails(report)[0].mismatch.output == 1


def test_random_ops_are_checked_for_shape_then_bypassed():
    wrong_shape = {
        aten.rand_like.default: lambda self, pin_memory=False: op.RandomUniform(shape=[2])
    }

    assert fails(check(torch.rand_like, randn(3), table=wrong_shape))[0].rule_id == "OPC1002"


@pytest.mark.slow
def test_attention_without_dropout_is_not_taken_for_random():
    x = randn(1, 2, 3, 4)
    report = check(functional.scaled_dot_product_attention, x, x + 1, x - 1)

    assert [result.verdict for result in report.results] == ["pass", "pass"]


@pytest.mark.parametrize(
    ("options", "failing"),
    [
        ({"rtol": 1e-2, "atol": 1e-3}, 0),
        ({"op_tolerances": {"aten.gelu": (1e-2, 1e-3)}}, 0),
        ({"op_tolerances": {"aten.linear": (1e-2, 1e-3)}}, 2),
        ({"rtol": 1, "atol": 1, "op_tolerances": {"aten.gelu.default": (0, 1e-6)}}, 2),
    ],
)
@pytest.mark.slow
def test_the_users_tolerances_replace_the_judge(options, failing):
    assert len(fails(check(Mlp(), randn(2, 8), table=WRONG_GELU, **options))) == failing


def test_the_referee_works_in_slices_on_large_weights(monkeypatch):
    from opcheck.fx.call import Call, Slot
    from opcheck.judge import float64

    values = [randn(3, 8), randn(10, 8), randn(10)]
    call = Call(aten.linear.default, tuple(map(Slot, range(3))), {}, tuple(values), None, None)
    monkeypatch.setattr(float64, "_SLICE_BYTES", 200)

    (sliced,) = float64.in_double(call, values)

    assert len(list(float64._slices(call, values))) == 4
    torch.testing.assert_close(sliced, functional.linear(*(value.double() for value in values)))
