"""Judging the values of one node. docs/verdicts.md gives the method."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opcheck.config.options import Tolerance
from opcheck.fx.call import Call
from opcheck.judge import float64, op_traits
from opcheck.judge.compare import (
    Difference,
    comparable,
    distance,
    largest,
    magnitudes,
    outside_tolerance,
    wrong_values,
)

# torch.testing.assert_close's (rtol, atol), but for float64, where its 1e-7 would pass float32.
_CLOSE = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-6, 1e-5),
    torch.float64: (1e-14, 1e-14),
}
_TIMES_EAGER = 4
# Errors are counted in units of eps * (|reference| + rms(reference)).
_FLOOR_UNITS = {8: 100, 4: 100, 2: 4, 1: 1}
_NUDGE_ULPS = {8: 16, 4: 16, 2: 1, 1: 0}
_SLIGHT_TIMES_FLOOR = 20

Doubles = Callable[[float], list[Any] | None]


def judge_values(
    call: Call,
    values: Sequence[Any],
    actual: Sequence[Tensor],
    expected: Sequence[Tensor],
    tolerance: Tolerance | None,
) -> Difference | None:
    """The first wrong output. Shapes and dtypes match already."""

    @functools.cache
    def doubles(nudge: float) -> list[Any] | None:
        if nudge and not op_traits.accumulates(call):
            return None
        return float64.in_double(call, values, nudge)

    for index, (got, want) in enumerate(zip(actual, expected, strict=True)):
        if torch.equal(got, want):
            continue
        if not want.is_floating_point():
            difference = wrong_values(index, got, want, distance(got, want), 0.0, "exact match")
        elif tolerance is not None:
            difference = outside_tolerance(index, got, want, tolerance)
        else:
            summation = functools.partial(op_traits.summation_errors, call, values)
            difference = _judge_floats(index, got, want, doubles, summation)
        if difference:
            return difference
    return None


def _judge_floats(
    index: int,
    actual: Tensor,
    eager: Tensor,
    doubles: Doubles,
    summation: Callable[[], Tensor | None],
) -> Difference | None:
    limits, width = torch.finfo(eager.dtype), eager.element_size()
    floor = _FLOOR_UNITS[width]
    gap = distance(actual, eager)
    sizes, rms = magnitudes(eager, eager.dtype)

    # To fail, the runtime's error must pass both the floor and four times eager's, so it must be
    # more than three quarters of the floor away from eager. Nearer than that needs no referee.
    near = limits.eps * floor * (1 - 1 / _TIMES_EAGER)
    if largest(gap) <= near * rms or not (gap > near * (sizes + rms)).any():
        return None
    rtol, atol = _CLOSE.get(eager.dtype, (0.0, 0.0))
    if not (gap > atol * min(1.0, rms) + rtol * sizes).any():
        return None

    def in_double(nudge: float) -> Tensor | None:
        outputs = doubles(nudge)
        double = None if outputs is None else comparable(outputs[index], eager.double())
        return double if double is not None and double.shape == eager.shape else None

    exact = in_double(0.0)
    truth = "eager PyTorch" if exact is None else "the float64 referee"
    exact = eager.double() if exact is None else exact.double()
    sizes, rms = magnitudes(exact, eager.dtype)
    # Below the smallest normal number, floats have no relative precision to ask for.
    smallest = limits.tiny * (limits.eps if eager.dtype == torch.float16 else 1)
    unit = (limits.eps * (sizes + rms)).clamp_(min=smallest)
    error = torch.minimum(distance(actual.double(), exact), gap.double())

    def worst_units(other: Tensor) -> float:
        return largest((distance(other.double(), exact) / unit).nan_to_num_(nan=0, posinf=0))

    units = max(floor, _TIMES_EAGER * worst_units(eager))
    if (error > units * unit).any():
        # A sum that cancels may be wrong by as much as rounding its terms would move it.
        nudged = in_double(_NUDGE_ULPS[width] * limits.eps)
        units = max(units, 0 if nudged is None else worst_units(nudged))
        if (bound := summation()) is not None:
            units = max(units, largest(bound / unit))
    slight = not (error > (_SLIGHT_TIMES_FLOOR * floor * unit).clamp_(min=atol / 10)).any()
    criterion = f"{units:.0f} units of eps * (|expected| + rms), against {truth}"
    return wrong_values(index, actual, eager, error, units * unit, criterion, slight=slight)
