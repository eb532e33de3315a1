"""The task's own measures: how far one input's answer is still the reference's, from 0 to 1."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from opcheck.judge import limits
from opcheck.judge.tally import Score
from opcheck.support.errors import InputError, root_cause

_SHOWN = 4


def token_scores(actual: Tensor, expected: Tensor) -> tuple[Tensor, Tensor]:
    """For each position of these logits: whether the top token is the same, and the KL in nats."""
    ours, theirs = (each.float().log_softmax(-1) for each in (actual, expected))
    terms = (theirs.exp() * (theirs - ours)).where(theirs > -math.inf, 0)
    kl = terms.sum(-1).nan_to_num(limits.LARGEST_KL).clamp(0, limits.LARGEST_KL)
    return actual.argmax(-1) == expected.argmax(-1), kl


@dataclass
class Measure(ABC):
    """Of some outputs. It gets them for one input, with no batch axis and no padding."""

    name: str
    outputs: Sequence[int]
    is_decision = True
    """Whether it counts answers that change, and so sees all that matters of its outputs."""

    @abstractmethod
    def score(self, actual: Sequence[Tensor], expected: Sequence[Tensor]) -> Score: ...


@dataclass
class Label(Measure):
    axis: int | None = -1
    """That of the classes. None where the output is a label already, or has a threshold."""
    threshold: float | None = None
    is_ranked: bool = False
    """Whether the labels are a top few, whose order rounding shuffles."""
    names: Mapping[int, str] = field(default_factory=dict)

    def score(self, actual: Sequence[Tensor], expected: Sequence[Tensor]) -> Score:
        got, want = self._labels(actual[0]), self._labels(expected[0])
        if got.shape != want.shape:
            return Score(0, 1, 0, f"{len(want)} labels", f"{len(got)} labels")
        same = torch.isin(got, want) if self.is_ranked else got == want
        return _counted(same, got, want, self.names)

    def _labels(self, output: Tensor) -> Tensor:
        if self.threshold is not None:
            output = output > self.threshold
        return (output if self.axis is None else output.argmax(self.axis)).flatten().long()


class TopToken(Measure):
    def score(self, actual: Sequence[Tensor], expected: Sequence[Tensor]) -> Score:
        same, kl = token_scores(actual[0], expected[0])
        got, want = (each[0].argmax(-1).flatten() for each in (actual, expected))
        return replace(_counted(same.flatten(), got, want, {}), kl=float(kl.nanmean().nan_to_num()))


@dataclass
class Cosine(Measure):
    axis: int = -1
    is_decision = False

    def score(self, actual: Sequence[Tensor], expected: Sequence[Tensor]) -> Score:
        got, want = _finite(actual[0], expected[0])
        each = torch.cosine_similarity(got, want, self.axis, 1e-30)
        each = each.where((got != want).any(self.axis), 1).clamp(0, 1)
        return Score(float(each.mean().nan_to_num()), each.numel(), 0, _values(want), _values(got))


@dataclass
class Explained(Measure):
    """One minus the squared error over the variance, as in R²."""

    variance: Tensor | None = None
    """Of each column, between inputs. Without it, that within the one output counts."""
    is_decision = False

    def score(self, actual: Sequence[Tensor], expected: Sequence[Tensor]) -> Score:
        got, want = _finite(actual[0], expected[0])
        variance = self.variance
        if variance is None or variance.shape != want.shape:
            variance = want.var(correction=0)
        variance = variance.where(variance > 0, want.square().mean())
        lost = ((got - want).square() / variance).nan_to_num(0, 1).mean().nan_to_num()
        return Score(max(0.0, 1 - float(lost)), 1, 0, _values(want), _values(got))


Detections = tuple[Tensor, Tensor, Tensor]
"""Boxes, scores and classes."""


@dataclass
class Boxes(Measure):
    """The share of both sides' confident boxes that the other side has too."""

    read: Callable[[Sequence[Tensor]], Detections]
    are_corners: bool
    """Else a centre and a size."""

    def score(self, actual: Sequence[Tensor], expected: Sequence[Tensor]) -> Score:
        got, want = self.read(actual), self.read(expected)
        ours, theirs = self._found(got, want), self._found(want, got)
        both = torch.cat([ours, theirs])
        words = (
            f"{len(found)} boxes" + (f", {lone} unmatched" if (lone := int((~found).sum())) else "")
            for found in (theirs, ours)
        )
        return Score(int(both.sum()) / max(1, len(both)), len(both), 0, *words)

    def _found(self, own: Detections, other: Detections) -> Tensor:
        """A score that is just over the threshold on one side may be just under it on the other."""
        sure, fair = _best(own[1], limits.BOX_SCORE), _best(other[1], limits.BOX_SCORE / 2, 4)
        a, b = self._corners(own[0][sure])[:, None], self._corners(other[0][fair])[None]
        sides = torch.minimum(a[..., 2:], b[..., 2:]) - torch.maximum(a[..., :2], b[..., :2])
        shared = sides.clamp(min=0).prod(-1)
        areas = sum((each[..., 2:] - each[..., :2]).prod(-1) for each in (a, b))
        overlaps = shared >= limits.BOX_OVERLAP * (areas - shared)
        return (overlaps & (own[2][sure][:, None] == other[2][fair])).any(1)

    def _corners(self, boxes: Tensor) -> Tensor:
        centres, halves = boxes[:, :2].float(), boxes[:, 2:].float() / 2
        return (
            boxes.float()
            if self.are_corners
            else torch.cat([centres - halves, centres + halves], 1)
        )


@dataclass
class Own(Measure):
    """``Options.metric``."""

    function: Callable[[Any, Any], Any]

    def score(self, actual: Sequence[Tensor], expected: Sequence[Tensor]) -> Score:
        sides = ([each.clone() for each in side] for side in (actual, expected))
        try:
            value = float(self.function(*(tuple(s) if s[1:] else s[0] for s in sides)))
        except Exception as error:
            raise InputError(f"the metric raises {root_cause(error)}") from error
        if not -limits.METRIC_SLACK <= value <= 1 + limits.METRIC_SLACK:
            raise InputError(f"the metric gives {value}, and must give a number from 0 to 1")
        return Score(min(1.0, max(0.0, value)), 1, 0, _values(expected[0]), _values(actual[0]))


def _counted(same: Tensor, got: Tensor, want: Tensor, names: Mapping[int, str]) -> Score:
    hits, total = int(same.sum()), len(same)
    if hits == total:
        return Score(1, total)
    at = int((~same).nonzero()[0])
    expected, actual = (names.get(int(each[at]), str(int(each[at]))) for each in (want, got))
    more = f", and {total - hits - 1:,} more of {total:,} differ" if total - hits > 1 else ""
    place = f" at {at}" if total > 1 else ""
    return Score(hits / total, total, 0, f"{expected}{place}", f"{actual}{more}")


def _finite(actual: Tensor, expected: Tensor) -> tuple[Tensor, Tensor]:
    """A mask in the reference is no part of the answer."""
    usable = expected.double().abs() < 1e30
    return actual.double().where(usable, 0).nan_to_num(0, 0, 0), expected.double().where(usable, 0)


def _values(output: Tensor) -> str:
    first = ", ".join(f"{each:.4g}" for each in output.flatten()[:_SHOWN].tolist())
    return first + ", ..." * (output.numel() > _SHOWN)


def _best(scores: Tensor, least: float, times: int = 1) -> Tensor:
    top = scores.float().topk(min(len(scores), times * limits.MOST_BOXES))
    return top.indices[top.values >= least]
