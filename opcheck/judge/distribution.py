"""Judging random values by many draws from each side."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opcheck.judge import limits
from opcheck.judge.compare import align, comparable, distance, magnitudes, widen, wrong_values
from opcheck.judge.model import relative_allowance
from opcheck.judge.outcome import MATCH, Differs, Inconclusive, Match, Outcome
from opcheck.judge.scale import local_scale
from opcheck.results import rules

_CRITERION = f"the spread of {limits.DRAWS} draws from each side"
_TINY = 1e-30


def stacked(
    index: int, actual: Sequence[Sequence[Tensor]], expected: Sequence[Sequence[Any]]
) -> tuple[Tensor, Tensor] | Differs | Inconclusive:
    """One output of several runs of each side, with the runs along a new first axis."""
    got = [outputs[index] for outputs in actual]
    want = [comparable(outputs[index], got[0]) for outputs in expected]
    if len({tensor.shape for tensor in want}) > 1:
        return Inconclusive(rules.RANDOM, "their sizes vary")
    for each in got:
        # At its own place, so that a difference names the right output.
        if isinstance(wrong := align(want[:1] * (index + 1), want[:1] * index + [each]), Differs):
            return wrong
    return torch.stack(got), torch.stack(want)


def compare_draws(index: int, actual: Tensor, expected: Tensor) -> Outcome:
    """Where the sides have no noise in common. A pass needs the noise to be small."""
    got, want = widen(actual), widen(expected)
    means, rounding = (got.mean(0), want.mean(0)), _rounding(expected)
    error = distance(*means).masked_fill_(~(got.isfinite().any(0) | want.isfinite().any(0)), 0)
    allowed = limits.TIMES_RANGES * (_range(got) + _range(want)) + rounding
    if isinstance(apart := wrong_values(index, *means, error, allowed, _CRITERION), Differs):
        return apart
    if isinstance(spreads := compare_spreads(index, actual, expected), Differs):
        return spreads
    # A shift within rounding does not count.
    if _sides_differ(_standardized(got, want) * (error > rounding)):
        allowed = rounding + _finite(want).std(0) / limits.DRAWS
        return wrong_values(index, *means, error, allowed, _CRITERION)
    if noise_share(expected) <= limits.MOST_NOISE_FOR_A_PASS:
        return Match(f"Output {index} is random, and was compared by {limits.DRAWS} draws.")
    return Inconclusive(rules.RANDOM, f"{limits.DRAWS} draws from each side look alike")


def compare_spreads(index: int, actual: Tensor, expected: Tensor) -> Match | Differs:
    """Whether one side varies less: each of its draws is nearer its middle than any other is."""
    got, want = _finite(actual), _finite(expected)
    varies = _range(got) + _range(want) > limits.VARYING_RANGE * _rounding(expected)
    deviations = torch.cat([(each - each.median(0).values).abs() for each in (got, want)]) * varies
    ours, theirs = _rows(deviations / (deviations.mean(0) + _TINY)).sum(1).chunk(2)
    if not ours.any() and (theirs > 0).float().mean() >= limits.LEAST_VARYING_SHARE:
        return Differs(rules.RANDOMNESS_LOST, "gives the same output on every run", output=index)
    ratio = float(ours.mean() / (theirs.mean() + _TINY))
    is_separate = ours.min() > theirs.max() or ours.max() < theirs.min()
    if is_separate and not 1 / limits.SPREAD_RATIO < ratio < limits.SPREAD_RATIO:
        detail = f"output {index} varies {ratio:.2g} times as much as the reference's"
        return Differs(rules.WRONG_VALUES, "has another distribution", detail, output=index)
    return MATCH


def compare_laws(index: int, actual: Tensor, expected: Tensor) -> Match | Differs:
    """Draws of one op, on equal inputs: each element's mean and spread, and those of all."""
    got, want = _rows(_finite(actual)), _rows(_finite(expected))
    varies = _range(torch.cat([got, want])) > _rounding(_rows(expected))
    if not varies.any():
        return MATCH
    scores = _standardized(got, want)[:, varies]
    # The spread of a coin says nothing that its mean does not.
    from_the_ends = (scores - scores.amin(0)).minimum(scores.amax(0) - scores)
    sizes = scores.abs() * (from_the_ends.amax(0) > limits.COIN_SLACK)
    for what, values in (("mean", _tempered(scores)), ("spread", _tempered(sizes))):
        if _sides_differ(values) or _sides_differ(values.mean(1)):
            detail = f"in {len(got)} draws from each side, output {index} has another {what}"
            return Differs(rules.WRONG_VALUES, "has another distribution", detail, output=index)
    if _sides_differ(_tempered(scores).mean(1).abs()):
        detail = f"the elements of output {index} are not drawn apart from each other"
        return Differs(rules.WRONG_VALUES, "has another distribution", detail, output=index)
    return MATCH


def noise_share(draws: Tensor) -> float:
    """The rms of the deviations over that of the means."""
    values = _finite(draws)
    spread, mean = (magnitudes(each, draws.dtype)[1] for each in (values.std(0), values.mean(0)))
    return spread / (mean + _TINY)


def _sides_differ(values: Tensor) -> bool:
    """Whether the two halves' means are much further apart than those of any shuffle."""
    rows = _rows(values - values.mean(0))
    products = (rows @ rows.T).double()
    sides = torch.ones(len(rows), dtype=torch.float64)
    sides[len(rows) // 2 :] = -1
    orders = torch.rand(limits.SHUFFLES, len(rows), generator=torch.Generator().manual_seed(0))
    shuffled = sides[orders.argsort(1)]
    chance = ((shuffled @ products) * shuffled).sum(1)
    beyond = sides @ products @ sides - chance.mean()
    # Where a single draw stands out, every split is as far apart as any other, but for rounding.
    reach = (chance.max() - chance.mean()).clamp(min=1e-3 * float(chance.mean()))
    return bool(beyond > limits.TIMES_SHUFFLED * reach)


def _tempered(values: Tensor) -> Tensor:
    """With less weight on each element that is far apart, so that no single one decides.

    A generator that is seeded with a counter starts each run with nearly the same number.
    """
    ours, theirs = values.chunk(2)
    chance = values.std(0) * (2 / len(ours)) ** 0.5
    gaps = (ours.mean(0) - theirs.mean(0)).abs() / (chance + _TINY)
    return values.div((gaps / limits.MOST_DEVIATIONS_OF_ONE).clamp_(min=1))


def _standardized(got: Tensor, want: Tensor) -> Tensor:
    """Both sides' draws, in which each element counts alike."""
    pooled = _finite(torch.cat([got, want]))
    return (pooled - pooled.mean(0)) / (pooled.std(0) + _TINY)


def _rounding(draws: Tensor) -> Any:
    if not draws.is_floating_point():
        return 0
    sizes, scale = local_scale(widen(draws).mean(0))
    # The draws stand in for a measurement of rounding, so narrow floats get some steps.
    steps = limits.NARROW_DRAW_STEPS if draws.element_size() < 4 else 1
    return steps * relative_allowance(draws.dtype) * (sizes + scale)


def _range(draws: Tensor) -> Tensor:
    return (draws.amax(0) - draws.amin(0)).nan_to_num_(nan=0)


def _finite(draws: Tensor) -> Tensor:
    return widen(draws).nan_to_num(nan=0, posinf=0, neginf=0)


def _rows(draws: Tensor) -> Tensor:
    return draws.reshape(len(draws), draws[0].numel())
