"""Each excuse, on a difference that needs it and on a real fault that looks much the same."""

import itertools
import math
from collections import Counter

import pytest
import torch
from onnxscript import opset20 as op

import opcheck
from opcheck.fx.call import Call, Slot
from opcheck.judge.excuses import Excuse, counted_in
from opcheck.judge.model import OutputJudge
from opcheck.judge.node import NodeCase, judge_node
from opcheck.judge.outcome import Differs
from tests import files
from tests.locate import test_own_rounding as own_rounding
from tests.support import aten, check, randn

ROWS = {}


def row(excuse, *marks):
    """The function takes ``fault``, and gives an outcome or a report."""

    def register(function):
        ROWS[excuse] = pytest.param(excuse, function, marks=marks, id=excuse.key)
        return function

    return register


def node(target, values, actual, *more, **fields):
    output = target(*values, *more)
    used = tuple(range(len(output))) if isinstance(output, tuple) else None
    call = Call(target, (*map(Slot, range(len(values))), *more), {}, tuple(values), output, used)
    return judge_node(NodeCase(call, values, output, **fields), actual)


def model(actual, expected, *rounded_otherwise):
    return OutputJudge([expected], lambda: [[run] for run in rounded_otherwise]).compare([actual])


@row(Excuse.AS_EXACT_AS_PYTORCH)
def nearer_to_float64_than_pytorch(fault):
    x = randn(4, 64) + 3000
    exact = torch.nn.functional.layer_norm(x.double(), [64]).float()
    return node(aten.layer_norm.default, [x], [exact * (1 + 0.02 * fault)], [64])


@row(Excuse.CANCELLING_SUM)
def another_order_of_terms(fault):
    x = torch.tensor([1e4, -1e4, 1e-1, 2e-1])
    return node(aten.sum.default, [x], [x[2] + x[0] + x[3] * (not fault) + x[1]])


@row(Excuse.TIE)
def another_of_the_largest(fault):
    x = torch.tensor([2.0, 1.0, 2.0, 1.999])
    index = 3 if fault else 2 - x.topk(1).indices.item()
    return node(aten.topk.default, [x], [x[:1], torch.tensor([index])], 1)


@row(Excuse.OVERFLOWING_EDGE)
def saturates(fault):
    x = torch.tensor([1.0, 100.0])
    return node(aten.exp.default, [x], [x.exp().nan_to_num() - 1.0 * fault], may_overflow=True)


@row(Excuse.USER_TOLERANCE)
def within_rtol(fault):
    x = randn(8)
    return node(aten.neg.default, [x], [-x * (1.02 if fault else 1.005)], tolerance=(0.01, 0))


@row(Excuse.ROUNDING)
def scattered_like_rounding(fault):
    expected, runs = randn(40, 50) + 10, 0.1 * randn(9, 40, 50)
    error = 0.3 if fault else 0.1 * randn(1, 40, 50)[0]
    return model(expected + error, expected, *(expected + runs))


@row(Excuse.PLATEAU)
def leaves_zero(fault):
    expected = (torch.arange(200) >= 100).half()
    other, actual = expected.clone(), expected.clone()
    other[:4], actual[50:53] = 0.01, 0.1 if fault else 0.015
    return model(actual, expected, other)


@row(Excuse.OVERFLOW_IN_PYTORCH)
def stays_finite(fault):
    expected, wide = torch.tensor([1, math.inf]).half(), torch.tensor([1, 300]).half()
    return model(torch.tensor([1, 200 if fault else 300]).half(), expected, wide)


@row(Excuse.FLIPPED_INTEGER)
def another_label(fault):
    labels = torch.tensor([[1, 2, 3], [1, 2, 4], [1, 2, 5]])
    return model(labels[1 + fault], labels[0], labels[1])


@row(Excuse.UNSTABLE_SIZE)
def one_more_detection(fault):
    return model(torch.ones(9 if fault else 4), torch.ones(3), torch.ones(4))


def plus(value, amount):
    return op.Add(value, op.CastLike(amount, value))


@row(Excuse.UNDEFINED_INPUT, pytest.mark.slow)
def the_first_write_wins(fault):
    def scatter(self, dim: int, index, src):
        last_first = [-1], [-9], [0], [-1]
        index = index if fault else op.Slice(index, *last_first)
        return op.ScatterElements(self, index, op.Slice(src, *last_first))

    index, table = torch.tensor([0, 1 if fault else 0]), {aten.scatter.src: scatter}
    inputs = randn(3), index, randn(2)
    return check(lambda x, i, y: (x.scatter(0, i, y)[2],), *inputs, table=table, probes=["example"])


@row(Excuse.UNREPEATED, pytest.mark.slow)
def wrong_on_the_first_draw(fault):
    def sin(x):
        if fault:
            return op.Sin(op.Min(x, op.CastLike(100.0, x)))
        return op.Sin(op.Mul(x, op.CastLike(1 + 2**-23, x)))

    sizes = itertools.chain([1e5], itertools.repeat(1))
    domains = {"aten.sin": {"self": lambda values, _: values * next(sizes)}}
    table = {aten.sin.default: sin}
    return check(
        torch.sin, randn(8), table=table, probes=["example", "materialized"], domains=domains
    )


@row(Excuse.NEVER_NEGATIVE, pytest.mark.slow)
def rounds_towards_zero(fault):
    table = {aten.floor_divide.default: lambda a, b: op.Div(a, op.CastLike(b, a))}

    def halved(x):
        return x * (torch.arange(64) - 9 * fault).floor_divide(torch.full((64,), 2))

    return check(halved, randn(64), table=table)


@torch.library.custom_op("excuses::root", mutates_args=())
def root(x: torch.Tensor) -> torch.Tensor:
    return x.abs().sqrt()


root.register_fake(torch.empty_like)


@row(Excuse.UNKNOWN_DOMAIN, pytest.mark.slow)
def meant_for_positive_values(fault):
    table = {torch.ops.excuses.root.default: lambda x: plus(op.Sqrt(x), float(fault))}
    return check(root, randn(8).abs().to("cpu" if fault else "meta"), table=table)


@row(Excuse.IMPRECISE_KERNEL, pytest.mark.slow)
def tail_of_a_kernel(fault):
    table = {aten.sigmoid.default: lambda x: plus(op.Sigmoid(x), 5e-7)} if fault else None
    return check(torch.sigmoid, randn(64) - 12, table=table, probes=["example"])


@row(Excuse.UNUSED_FLOAT64, pytest.mark.slow)
def through_float32(fault):
    table = {aten.neg.default: lambda x: op.CastLike(op.Neg(op.Cast(x, to=1)), x)}
    x = torch.tensor([1_700_000_001.0, 0.1], dtype=torch.float64)
    return check(lambda x: (-x + x if fault else -x).float(), x, table=table)


@row(Excuse.NOT_IN_MODEL, pytest.mark.slow)
def no_kernel_for_a_constant(fault):
    def scaled(x):
        return x * (x if fault else torch.arange(4)).double().tan().float()

    return check(scaled, randn(4))


@row(Excuse.FLIPPED_CHOICE, pytest.mark.slow)
def argmax_of_near_ties(fault):
    def last_digits(x):
        return op.Mul(op.Exp(x), [1.0] * 7 + [1.1 if fault else 1 + 2**-22])

    table = {aten.exp.default: last_digits}
    return check(lambda x: x.exp().argmax(1), torch.full((4, 8), 0.3), table=table)


def narrow(form, change):
    return files.compare(own_rounding.mlp(), own_rounding.X, own_rounding.shipped(form, change))


@row(Excuse.NARROW_ROUNDING, pytest.mark.slow)
def an_int8_layer(fault):
    return narrow("dynamic", lambda model: model[2].weight.mul_(1 + 0.09 * fault))


@row(Excuse.MOVED_SCALE, pytest.mark.slow)
def smoothed_activations(fault):
    def smooth(model):
        model[5].weight.div_(scales := torch.empty(64).uniform_(0.9, 1.1))
        model[6].weight.mul_(1 if fault else scales)

    return narrow("qdq", smooth)


@row(Excuse.HARMLESS_STRETCH, pytest.mark.slow)
def a_shift_before_a_norm(fault):
    return narrow("half", lambda model: model[4].bias.add_(0.002 * (randn(64) if fault else 1)))


def tried(function, fault):
    with counted_in(Counter()) as counts:
        result = function(fault)
    if isinstance(result, opcheck.Report):
        return any(each.level == "error" for each in result.results), result.runs[0].excuses
    return isinstance(result, Differs), counts


@pytest.mark.parametrize(("excuse", "function"), ROWS.values())
def test_an_excuse_is_counted_and_does_not_cover_a_fault(excuse, function):
    is_wrong, counts = tried(function, False)

    assert not is_wrong
    assert counts.get(excuse.key)
    assert tried(function, True)[0]


def test_every_excuse_has_a_row():
    assert set(ROWS) == set(Excuse)


def test_the_counts_are_read_back_from_the_log():
    report = check(lambda x: x.topk(5)[1], torch.ones(64), probes=["example"])
    report.save("log.sarif")

    assert opcheck.Report.load("log.sarif").runs[0].excuses == report.runs[0].excuses
    assert report.runs[0].excuses["tie"] > 0
