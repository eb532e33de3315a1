"""Judging one node. docs/verdicts.md gives the method."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opcheck.config.options import Tolerance
from opcheck.fx import tensors
from opcheck.fx.call import Call
from opcheck.fx.graph import run_call
from opcheck.judge import float64, limits, op_traits
from opcheck.judge.compare import (
    align,
    comparable,
    distance,
    largest,
    magnitudes,
    outside_tolerance,
    wrong_values,
)
from opcheck.judge.excuses import Excuse
from opcheck.judge.model import OutputJudge
from opcheck.judge.outcome import MATCH, Differs, Inconclusive, Match, Outcome
from opcheck.judge.rounding import graph_noise
from opcheck.judge.shortcuts import within_share_of_rms
from opcheck.judge.ties import settle_ties
from opcheck.results import rules

Doubles = Callable[[float], list[Any] | None]


@dataclass(frozen=True)
class NodeCase:
    """A call with its inputs and eager PyTorch's output."""

    call: Call
    values: Sequence[Any]
    output: Any
    tolerance: Tolerance | None = None
    may_overflow: bool = False


def judge_node(case: NodeCase, actual: Sequence[Tensor]) -> Outcome:
    call = case.call
    is_opaque, is_random = op_traits.is_opaque(call), op_traits.is_random(call)
    if call.is_control_flow and not is_random and not is_opaque:
        return _judge_like_a_model(case, actual)
    expected = align(call.select(case.output), actual)
    if isinstance(expected, Differs):
        return expected
    if is_opaque or is_random:
        return Inconclusive(rules.NO_PYTORCH_MEANING if is_opaque else rules.RANDOM)
    if op_traits.is_uninitialised(call):
        return Inconclusive(rules.UNINITIALISED)

    actual = settle_ties(call, case.values, actual, case.output)
    if case.may_overflow and not all(want.isfinite().all() for want in expected):
        if any(distance(a, e)[~e.isfinite()].any() for a, e in zip(actual, expected, strict=True)):
            Excuse.OVERFLOWING_EDGE.use()
        if op_traits.accumulates(call.family):
            return Inconclusive(rules.NO_VALID_INPUTS, "the inputs tried overflow in PyTorch")
        actual = [a.where(e.isfinite(), e) for a, e in zip(actual, expected, strict=True)]
    return _judge_values(call, case.values, actual, expected, case.tolerance)


def _judge_like_a_model(case: NodeCase, actual: Sequence[Tensor]) -> Outcome:
    call, expected = case.call, case.call.select(case.output)
    noise = functools.partial(
        graph_noise, lambda evaluate: call.select(run_call(call, case.values, evaluate)), expected
    )
    return OutputJudge(expected, noise, tolerance=case.tolerance).compare(actual)


def _judge_values(
    call: Call,
    values: Sequence[Any],
    actual: Sequence[Tensor],
    expected: Sequence[Tensor],
    tolerance: Tolerance | None,
) -> Match | Differs:
    """The first wrong output. Shapes and dtypes match already."""

    @functools.cache
    def doubles(nudge: float) -> list[Any] | None:
        if nudge and not op_traits.accumulates(call.family):
            return None
        return float64.in_double(call, values, nudge)

    for index, (got, want) in enumerate(zip(actual, expected, strict=True)):
        is_near = tolerance is None and within_share_of_rms(got, want, _near(torch.float32))
        if is_near or torch.equal(got, want):
            continue
        if not want.is_floating_point():
            difference = wrong_values(index, got, want, distance(got, want), 0.0, "exact match")
        elif tolerance is not None:
            difference = outside_tolerance(index, got, want, tolerance)
            if difference == MATCH:
                Excuse.USER_TOLERANCE.use()
        else:
            summation = functools.partial(op_traits.summation_errors, call, values)
            difference = _judge_floats(index, got, want, doubles, summation)
        if isinstance(difference, Differs):
            return difference
    return MATCH


def _near(dtype: torch.dtype) -> float:
    """Nearer to eager than this share of the scale, an output needs no referee.

    To fail, the runtime's error must pass both the floor and four times eager's, so it must be
    more than three quarters of the floor away from eager.
    """
    return (
        torch.finfo(dtype).eps
        * limits.NODE_FLOOR[dtype.itemsize]
        * (1 - 1 / limits.NODE_TIMES_EAGER)
    )


def _judge_floats(
    index: int,
    actual: Tensor,
    eager: Tensor,
    doubles: Doubles,
    summation: Callable[[], Tensor | None],
) -> Match | Differs:
    info, width = torch.finfo(eager.dtype), eager.element_size()
    floor = limits.NODE_FLOOR[width]
    gap = distance(actual, eager)
    sizes, rms = magnitudes(eager, eager.dtype)

    near = _near(eager.dtype)
    if largest(gap) <= near * rms or not (gap > near * (sizes + rms)).any():
        return MATCH
    rtol, atol = limits.NODE_CLOSE.get(tensors.dtype_name(eager.dtype), (0.0, 0.0))
    if not (gap > atol * min(1.0, rms) + rtol * sizes).any():
        return MATCH

    def in_double(nudge: float) -> Tensor | None:
        outputs = doubles(nudge)
        double = None if outputs is None else comparable(outputs[index], eager.double())
        return double if double is not None and double.shape == eager.shape else None

    exact = in_double(0.0)
    truth = "eager PyTorch" if exact is None else "the float64 referee"
    exact = eager.double() if exact is None else exact.double()
    sizes, rms = magnitudes(exact, eager.dtype)
    # Below the smallest normal number, floats have no relative precision to ask for.
    smallest = info.tiny * (info.eps if eager.dtype == torch.float16 else 1)
    unit = (info.eps * (sizes + rms)).clamp_(min=smallest)
    error = torch.minimum(distance(actual.double(), exact), gap.double())

    def worst_units(other: Tensor) -> float:
        return largest((distance(other.double(), exact) / unit).nan_to_num_(nan=0, posinf=0))

    units = max(floor, limits.NODE_TIMES_EAGER * worst_units(eager))
    excuse = Excuse.AS_EXACT_AS_PYTORCH
    if (error > units * unit).any():
        excuse = Excuse.CANCELLING_SUM
        # A sum that cancels may be wrong by as much as rounding its terms would move it.
        nudged = in_double(limits.NODE_NUDGE[width] * info.eps)
        units = max(units, 0 if nudged is None else worst_units(nudged))
        if (bound := summation()) is not None:
            units = max(units, largest(bound / unit))
    if not (error > units * unit).any():
        excuse.use()
        return MATCH
    imprecise = limits.SLIGHT_TIMES_FLOOR * floor * unit
    slight = not (error > imprecise.clamp_(min=atol * limits.SLIGHT_SHARE_OF_ATOL)).any()
    criterion = f"{units:.0f} units of eps * (|expected| + rms), against {truth}"
    return wrong_values(index, actual, eager, error, units * unit, criterion, slight=slight)
