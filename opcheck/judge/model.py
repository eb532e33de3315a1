"""Judging the outputs of many ops, where rounding adds up. limits.py gives the rules."""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from opcheck.config.options import Tolerance
from opcheck.fx import tensors
from opcheck.judge import limits
from opcheck.judge.compare import (
    align,
    comparable,
    distance,
    largest,
    magnitudes,
    outside_tolerance,
    widen,
    wrong_values,
)
from opcheck.judge.excuses import Excuse
from opcheck.judge.movement import Movement
from opcheck.judge.outcome import MATCH, Differs, Inconclusive, Match, Outcome
from opcheck.judge.plateaus import Plateaus
from opcheck.judge.scale import local_scale, noticeable_scale
from opcheck.judge.shortcuts import within_share_of_each
from opcheck.results import rules

Noise = Callable[[], Iterable[Sequence[Any]]]
"""Lazily gives the reference's outputs from runs that round in other ways."""

_MOVED = Match("Some elements differ, but no more than rounding moves PyTorch's own.")


def relative_allowance(dtype: torch.dtype) -> float:
    return (
        limits.OUTPUT_SHARE.get(dtype.itemsize) or limits.NARROW_OUTPUT_EPS * torch.finfo(dtype).eps
    )


def gravest(outcomes: Iterable[Outcome]) -> Outcome:
    """The first difference, else the first doubt, else the match that has most to say."""
    worst: Outcome = MATCH
    for outcome in outcomes:
        if isinstance(outcome, Differs):
            return outcome
        if isinstance(worst, Match) and outcome != MATCH:
            worst = outcome
    return worst


class OutputJudge:
    """Holds the reference's outputs for one set of inputs, and judges candidates' against them."""

    def __init__(
        self,
        expected: Sequence[Any],
        noise: Noise = tuple,
        cheap_noise: Noise | None = None,
        *,
        tolerance: Tolerance | None = None,
        skipped: Collection[int] = (),
    ) -> None:
        """Of the ``skipped`` outputs, only shape and dtype are compared.

        ``cheap_noise`` is tried first on errors that are faint beside their whole output.
        """
        self._cheaply = cheap_noise and OutputJudge(expected, cheap_noise)
        self.expected = expected
        self._tolerance = tolerance
        self._skipped = skipped
        self._noise = noise
        self._unread: Iterator[Sequence[Any]] | None = None
        self._runs: list[Sequence[Any]] = []

    def compare(self, actual: Sequence[Tensor]) -> Outcome:
        expected = align(self.expected, actual)
        if isinstance(expected, Differs):
            return self._other_shape(expected, actual)
        return gravest(
            self._compare(index, got, want)
            for index, (got, want) in enumerate(zip(actual, expected, strict=True))
            if index not in self._skipped
        )

    def compare_eager(self, outputs: Sequence[Any]) -> Outcome:
        """Judge outputs that PyTorch computed."""
        return self.compare([tensors.as_real(torch.as_tensor(output)) for output in outputs])

    def _compare(self, index: int, actual: Tensor, expected: Tensor) -> Outcome:
        if torch.equal(actual, expected):
            return MATCH
        if not expected.is_floating_point():
            return self._compare_whole_numbers(index, actual, expected)
        relative = relative_allowance(expected.dtype)
        if within_share_of_each(actual, expected, relative):
            return MATCH
        error = distance(actual, expected)
        sizes, scale = local_scale(expected)
        # Below the smallest normal number, floats have no relative precision to ask for.
        unit = (sizes + scale).clamp_(min=torch.finfo(expected.dtype).tiny / relative)
        if not (error > relative * unit).any():
            return MATCH
        if self._is_tolerated(index, actual, expected):
            return MATCH
        sides = index, actual, expected, error / unit, unit
        cheaply = self._cheaply
        if cheaply and _is_faint(error, expected) and cheaply._against_noise(*sides) == MATCH:
            return MATCH
        return self._against_noise(*sides)

    def _is_tolerated(self, index: int, actual: Tensor, expected: Tensor) -> bool:
        if self._tolerance and outside_tolerance(index, actual, expected, self._tolerance) == MATCH:
            Excuse.USER_TOLERANCE.use()
            return True
        return False

    def _against_noise(
        self, index: int, actual: Tensor, expected: Tensor, error: Tensor, unit: Tensor
    ) -> Outcome:
        """Errors and movements are in units of each element's own scale."""
        relative = relative_allowance(expected.dtype)
        allowed: Tensor = torch.tensor(relative)
        movement, plateaus = Movement(unit), Plateaus(expected)
        overflowed = torch.zeros_like(error, dtype=torch.bool)
        nearest = torch.full_like(error, math.inf)
        doubt = None
        for other in self._same_shaped(index, expected):
            nearest = nearest.minimum(gap := distance(actual, other))
            if not expected.isfinite().all():
                # PyTorch overflows where a runtime that computes in a wider type does not.
                near = gap <= limits.OVERFLOW_TIMES_SHARE * relative * widen(other).abs()
                overflowed |= near & ~expected.isfinite() & other.isfinite()
                error = error.masked_fill(overflowed, 0)
            moved = distance(other, expected).nan_to_num_(posinf=0)
            movement.observe(moved)
            plateaus.observe(moved)
            allowed = relative + movement.allowed()
            held = plateaus.excused(error * unit, limits.TIMES_LARGEST_MOVEMENT)
            # Rounding errors scatter. If all are near their limit, they are something else.
            beyond = (error - relative).clamp_(min=0).masked_fill_(held, 0)
            if float(beyond.norm()) > limits.TIMES_LARGEST_MOVEMENT * movement.longest:
                allowed = allowed.minimum(
                    relative + _scaled_to(movement.typical(), movement.longest)
                )
            needs_plateau = bool((held & (error > allowed)).any())
            allowed = torch.where(held, allowed.maximum(error), allowed)
            excess = largest(error / allowed)
            if excess <= 1:
                excuse = Excuse.PLATEAU if needs_plateau else Excuse.ROUNDING
                if overflowed.any():
                    Excuse.OVERFLOW_IN_PYTORCH.use()
                    detail = f"output {index} overflows in PyTorch alone"
                    return Inconclusive(rules.ILL_CONDITIONED, detail)
                if isinstance(outcome := _excused(index, error * unit, nearest, expected), Match):
                    excuse.use()
                    return outcome
                doubt = outcome  # A further run may give the very values.
            elif movement.is_hopeless(excess):
                break
        if doubt:
            Excuse.ROUNDING.use()
            return doubt
        criterion = f"{relative:.2g} of its own scale, and what rounding moves PyTorch's output"
        return wrong_values(index, actual, expected, error * unit, allowed * unit, criterion)

    def _compare_whole_numbers(self, index: int, actual: Tensor, expected: Tensor) -> Outcome:
        """A value is excused if PyTorch gives that very one when it rounds in another way."""
        if self._is_tolerated(index, actual, expected):
            return MATCH
        differing = unseen = actual != expected
        lowest = highest = expected.double()
        for other in self._same_shaped(index, expected):
            unseen = unseen & (actual != other)
            lowest, highest = lowest.minimum(other.double()), highest.maximum(other.double())
            if not unseen.any():
                Excuse.FLIPPED_INTEGER.use()
                is_rare = differing.float().mean() <= limits.MOST_UNSTABLE_SHARE
                return _MOVED if is_rare else _unstable(index)
        outside = unseen & ~((lowest < actual.double()) & (actual.double() < highest))
        if not outside.any():
            Excuse.FLIPPED_INTEGER.use()
            return _unstable(index)
        error = distance(actual, expected) * outside
        return wrong_values(index, actual, expected, error, 0.0, "exact match")

    def _other_shape(self, difference: Differs, actual: Sequence[Tensor]) -> Outcome:
        """A size that depends on the data may be as unstable as the data, but no more."""
        index = difference.output or 0
        if difference.rule is not rules.WRONG_SHAPE or len(actual) != len(self.expected):
            return difference
        shape = actual[index].shape
        seen = [comparable(self.expected[index], actual[index]).shape]
        for outputs in self._disturbed() if len(shape) == len(seen[0]) else ():
            seen.append(comparable(outputs[index], actual[index]).shape)
            if all(min(sizes) <= size <= max(sizes) for size, *sizes in zip(shape, *seen)):  # noqa: B905
                Excuse.UNSTABLE_SIZE.use()
                return _unstable(index)
        return difference

    def _same_shaped(self, index: int, expected: Tensor) -> Iterator[Tensor]:
        others = (comparable(outputs[index], expected) for outputs in self._disturbed())
        return (other for other in others if other.shape == expected.shape)

    def _disturbed(self) -> Iterator[Sequence[Any]]:
        """Each run is made when it is first needed, and kept for the next candidate."""
        self._unread = self._unread or iter(self._noise())
        for position in itertools.count():
            if position == len(self._runs):
                if (outputs := next(self._unread, None)) is None:
                    return
                self._runs.append(outputs)
            if len(self._runs[position]) == len(self.expected):
                yield self._runs[position]


def _is_faint(error: Tensor, expected: Tensor) -> bool:
    rms = magnitudes(expected, expected.dtype)[1]
    return largest(error) < relative_allowance(expected.dtype) * rms


def _scaled_to(typical: Tensor, norm: float) -> Tensor:
    return typical * (limits.TIMES_LARGEST_MOVEMENT * norm / max(float(typical.norm()), 1e-30))


def _excused(index: int, error: Tensor, nearest: Tensor, expected: Tensor) -> Match | Inconclusive:
    """That rounding could cause a large error is no proof that it did, unless a run gave it too."""
    scale = noticeable_scale(expected)
    large = error > limits.LARGE_ERROR * scale
    unproven = large & (nearest > limits.SAME_AS_A_RUN * scale)
    if large.float().mean() > limits.MOST_UNSTABLE_SHARE:
        return _unstable(index)
    if unproven.float().mean() > limits.MOST_UNPROVEN_SHARE:
        return _unstable(index)
    return _MOVED if large.any() else MATCH


def _unstable(index: int) -> Inconclusive:
    return Inconclusive(rules.ILL_CONDITIONED, f"output {index} differs, within what it moves")
