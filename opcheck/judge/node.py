"""Judging one node. limits.py gives the rules."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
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
from opcheck.judge.movement import Movement
from opcheck.judge.outcome import MATCH, Differs, Inconclusive, Match, Outcome
from opcheck.judge.rounding import Disturbance, other_roundings
from opcheck.judge.scale import quantile, without_outliers
from opcheck.judge.shortcuts import within_share_of_rms
from opcheck.judge.ties import settle_ties
from opcheck.results import rules


@dataclass(frozen=True)
class NodeCase:
    """A call with its inputs and eager PyTorch's output."""

    call: Call
    values: Sequence[Any]
    output: Any
    tolerance: Tolerance | None = None
    may_overflow: bool = False
    may_be_ill_conditioned: bool = False
    """Whether any op, and not only a sum, may be off as far as its inputs' last digits move it."""


def judge_node(case: NodeCase, actual: Sequence[Tensor]) -> Outcome:
    """A random node had the shared noise, which a right one may use in its own way."""
    outcome = _judge_node(case, actual)
    if isinstance(outcome, Differs) and op_traits.is_random(case.call):
        is_by_noise = outcome.rule is rules.WRONG_VALUES or case.call.is_control_flow
        return Inconclusive(rules.RANDOM) if is_by_noise else outcome
    return outcome


def _judge_node(case: NodeCase, actual: Sequence[Tensor]) -> Outcome:
    call, is_opaque = case.call, op_traits.is_opaque(case.call)
    if call.is_control_flow and not is_opaque:
        return _judge_like_a_model(case, actual)
    expected = align(call.select(case.output), actual)
    if isinstance(expected, Differs):
        return expected
    if is_opaque:
        return Inconclusive(rules.NO_PYTORCH_MEANING)
    if op_traits.is_uninitialised(call):
        return Inconclusive(rules.UNINITIALISED)

    actual = settle_ties(call, case.values, actual, case.output)
    if case.may_overflow and not all(want.isfinite().all() for want in expected):
        if any(distance(a, e)[~e.isfinite()].any() for a, e in zip(actual, expected, strict=True)):
            Excuse.OVERFLOWING_EDGE.use()
        if op_traits.accumulates(call.family):
            return Inconclusive(rules.NO_VALID_INPUTS, "the inputs tried overflow in PyTorch")
        actual = [a.where(e.isfinite(), e) for a, e in zip(actual, expected, strict=True)]
    return _judge_values(case, actual, expected)


def _judge_like_a_model(case: NodeCase, actual: Sequence[Tensor]) -> Outcome:
    call = case.call
    noise = functools.partial(other_roundings, lambda: call.select(run_call(call, case.values)))
    return OutputJudge(call.select(case.output), noise, tolerance=case.tolerance).compare(actual)


def _judge_values(
    case: NodeCase, actual: Sequence[Tensor], expected: Sequence[Tensor]
) -> Match | Differs:
    """The first wrong output. Shapes and dtypes match already."""
    doubles = functools.cache(lambda: float64.in_double(case.call, case.values))
    for index, (got, want) in enumerate(zip(actual, expected, strict=True)):
        if torch.equal(got, want):
            continue
        if not want.is_floating_point():
            difference = wrong_values(index, got, want, distance(got, want), 0.0, "exact match")
        elif case.tolerance is not None:
            difference = outside_tolerance(index, got, want, case.tolerance)
            if difference == MATCH:
                Excuse.USER_TOLERANCE.use()
        else:
            difference = _judge_floats(case, index, got, want, doubles)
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
    case: NodeCase,
    index: int,
    actual: Tensor,
    eager: Tensor,
    doubles: Callable[[], list[Any] | None],
) -> Match | Differs:
    most = without_outliers(eager) if op_traits.is_elementwise(case.call) else math.inf
    near = _near(eager.dtype)
    if within_share_of_rms(actual, eager, near, most):
        return MATCH
    gap = distance(actual, eager)
    sizes, rms = magnitudes(eager, eager.dtype)
    rms = min(rms, most)
    if largest(gap) <= near * rms or not (gap > near * (sizes + rms)).any():
        return MATCH
    rtol, atol = limits.NODE_CLOSE.get(tensors.dtype_name(eager.dtype), (0.0, 0.0))
    if not (gap > atol * min(1.0, rms) + rtol * sizes).any():
        return MATCH

    exact, truth = eager.double(), "eager PyTorch"
    if (outputs := doubles()) and (
        double := comparable(outputs[index], exact)
    ).shape == exact.shape:
        exact, truth = double.double(), "the float64 referee"
    sizes, rms = magnitudes(exact, eager.dtype)
    info, floor = torch.finfo(eager.dtype), limits.NODE_FLOOR[eager.element_size()]
    # Below the smallest normal number, floats have no relative precision to ask for.
    smallest = info.tiny * (info.eps if eager.dtype == torch.float16 else 1)
    unit = (info.eps * (sizes + min(rms, most))).clamp_(min=smallest)
    error = torch.minimum(distance(actual.double(), exact), gap.double())

    own = (distance(eager.double(), exact) / unit).nan_to_num_(nan=0, posinf=0)
    bulk = limits.TIMES_BULK_ERROR * float(quantile(own, 1 - limits.JUMPING_SHARE))
    units = (limits.NODE_TIMES_EAGER * own.clamp(min=min(largest(own), bulk))).clamp_(min=floor)
    if not (error > units * unit).any():
        Excuse.AS_EXACT_AS_PYTORCH.use()
        return MATCH
    movement = Movement(unit)
    for other in _rounded_otherwise(case, index, eager):
        movement.observe(distance(other, eager))
        units = units.maximum(movement.allowed())
        if (excess := largest(error / (units * unit))) <= 1:
            if not case.may_be_ill_conditioned:
                Excuse.CANCELLING_SUM.use()
            return MATCH
        if movement.is_hopeless(excess):
            break
    imprecise = limits.SLIGHT_TIMES_FLOOR * floor * unit
    slight = not (error > imprecise.clamp_(min=atol * limits.SLIGHT_SHARE_OF_ATOL)).any()
    criterion = f"{units.median():.0f} units of eps * (|expected| + rms), against {truth}"
    return wrong_values(index, actual, eager, error, units * unit, criterion, slight=slight)


def _rounded_otherwise(case: NodeCase, index: int, eager: Tensor) -> Iterator[Tensor]:
    """A sum that cancels may be wrong by as much as rounding its terms would move it."""
    call, epsilons = case.call, limits.NODE_NUDGE[eager.element_size()]
    may_move = case.may_be_ill_conditioned or op_traits.accumulates(call.family)
    for number in range(1, limits.DISTURBED_RUNS) if may_move else ():
        disturbance = Disturbance(number)
        values = [disturbance.nudged(value, epsilons) for value in case.values]
        try:
            with disturbance.eagerly():
                output = call.select(run_call(call, values))[index]
        except Exception:  # A nudge left the op's domain.
            continue
        if (other := comparable(output, eager)).shape == eager.shape:
            yield other
