"""Judging a random output by many draws from each side."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opcheck.judge import limits
from opcheck.judge.compare import align, comparable, distance, magnitudes, widen, wrong_values
from opcheck.judge.model import relative_allowance
from opcheck.judge.outcome import Differs, Inconclusive, Match, Outcome
from opcheck.judge.scale import local_scale
from opcheck.results import rules

DRAWS = limits.DRAWS
_CRITERION = f"the spread of {DRAWS} draws from each side"


def compare_runs(
    index: int, actual: Sequence[Sequence[Tensor]], expected: Sequence[Sequence[Any]]
) -> Outcome:
    """One output, over several runs of each side."""
    got = [outputs[index] for outputs in actual]
    want = [comparable(outputs[index], got[0]) for outputs in expected]
    if len({tensor.shape for tensor in want}) > 1:
        return Inconclusive(rules.RANDOM, "their sizes vary")
    for each in got:
        # At its own place, so that a difference names the right output.
        if isinstance(wrong := align(want[:1] * (index + 1), want[:1] * index + [each]), Differs):
            return wrong
    return compare_draws(index, got, want)


def compare_draws(index: int, actual: Sequence[Tensor], expected: Sequence[Tensor]) -> Outcome:
    """All tensors have one shape. A pass needs the noise to be small beside the values."""
    got, want = (torch.stack(list(map(widen, draws))) for draws in (actual, expected))
    (got_low, got_high), (low, high) = got.aminmax(dim=0), want.aminmax(dim=0)
    means = got.mean(0), want.mean(0)
    sizes, scale = local_scale(means[1])
    dtype = expected[0].dtype
    # The draws stand in for a measurement of rounding, so narrow floats get some steps.
    steps = limits.NARROW_DRAW_STEPS if dtype.itemsize < 4 else 1
    rounding = steps * relative_allowance(dtype) * (sizes + scale) if dtype.is_floating_point else 0
    error = distance(*means).masked_fill_(~(got.isfinite().any(0) | want.isfinite().any(0)), 0)

    widths = (got_high - got_low + high - low).nan_to_num_(nan=0)
    apart = wrong_values(index, *means, error, limits.TIMES_RANGES * widths + rounding, _CRITERION)
    if isinstance(apart, Differs):
        return apart
    if bool((high > low).any()) and not bool((got_high > got_low).any()):
        return Differs(rules.RANDOMNESS_LOST, "gives the same output on every run", output=index)

    # Each element counts alike, and a shift within rounding does not count.
    pooled = torch.cat([got, want]).nan_to_num_(nan=0, posinf=0, neginf=0)
    pooled = (pooled - pooled.mean(0)) / (pooled.std(0) + 1e-30) * (error > rounding)
    spreads = [each.nan_to_num(0, 0, 0).std(0) for each in (got, want)]
    if _sides_differ(pooled):
        return wrong_values(index, *means, error, rounding + spreads[1] / DRAWS, _CRITERION)
    deviations = torch.cat([(each - each.mean(0)).abs() for each in (got, want)]).nan_to_num_(0, 0)
    relative = (deviations / (deviations.mean(0) + 1e-30)) * (
        widths > limits.AUDIBLE_RANGE * rounding
    )
    total = relative.reshape(len(relative), -1).mean(1, keepdim=True)
    ratio = float(spreads[0].norm() / (spreads[1].norm() + 1e-30))
    if not 1 / limits.SPREAD_RATIO < ratio < limits.SPREAD_RATIO and _are_separate(total.flatten()):
        detail = f"output {index} varies {ratio:.2g} times as much as PyTorch's"
        return Differs(rules.WRONG_VALUES, "has another distribution", detail, output=index)
    if (
        magnitudes(spreads[1], dtype)[1]
        <= limits.MOST_NOISE_FOR_A_PASS * magnitudes(means[1], dtype)[1]
    ):
        return Match(f"Output {index} is random, and was compared by {DRAWS} draws.")
    return Inconclusive(rules.RANDOM, f"{DRAWS} draws from each side look alike")


def _sides_differ(pooled: Tensor) -> bool:
    """Whether the two halves' means are much further apart than those of any shuffle."""
    rows = pooled.reshape(len(pooled), -1)
    products = (rows @ rows.T).double()
    sides = torch.ones(len(rows), dtype=torch.float64)
    sides[len(rows) // 2 :] = -1
    orders = torch.rand(limits.SHUFFLES, len(rows), generator=torch.Generator().manual_seed(0))
    shuffled = sides[orders.argsort(1)]
    chance = ((shuffled @ products) * shuffled).sum(1).max()
    return bool(sides @ products @ sides > limits.TIMES_SHUFFLED * chance)


def _are_separate(values: Tensor) -> bool:
    first, second = values.chunk(2)
    return bool(first.min() > second.max() or first.max() < second.min())
