"""How far an answer may be off, given how far the reference's moves when rounded otherwise."""

import math

import torch
from torch import Tensor

from opcheck.judge import limits
from opcheck.judge.scale import least_mean, quantile


class Movement:
    """Of each element of one tensor, in that element's own unit. It keeps sums, not runs."""

    def __init__(self, unit: Tensor) -> None:
        self._unit = unit
        self._squares, self._most = torch.zeros_like(unit), torch.zeros_like(unit)
        self.runs = 0
        self.longest = 0.0
        """The largest norm of one run's movement."""

    def observe(self, moved: Tensor) -> None:
        """Take in each element's absolute distance in one more run."""
        # Being pushed out of a function's domain says nothing about finite answers.
        moved = (moved / self._unit).nan_to_num_(nan=0, posinf=0).to(self._most.dtype)
        self._squares += moved.square()
        self._most = self._most.maximum(moved)
        self.longest = max(self.longest, float(moved.norm()))
        self.runs += 1

    def typical(self) -> Tensor:
        """Few runs say little of one element, so its neighbours count too, unless they jump."""
        own = self._squares / self.runs
        calm = own.clamp(max=quantile(own, 1 - limits.JUMPING_SHARE))
        return own.maximum(least_mean(calm)).maximum(self._absolute(own)).sqrt_()

    def allowed(self) -> Tensor:
        # The largest of many scattered errors grows with their number.
        times = max(limits.TIMES_TYPICAL_MOVEMENT, math.sqrt(2 * math.log(self._most.numel())))
        return (times * self.typical()).maximum(limits.TIMES_LARGEST_MOVEMENT * self._most)

    def _absolute(self, own: Tensor) -> Tensor:
        """A sum that happens to come out small moves as far as its larger neighbours do.

        Those that a ReLU holds still say nothing of that.
        """
        if not (moves := own > 0).any():
            return own
        weight = (self._unit / quantile(self._unit[moves], 0.5)).square_()
        squares = (own * weight).nan_to_num_(nan=0)
        calm = squares.clamp_(max=quantile(squares[moves], 1 - limits.JUMPING_SHARE))
        shared = (least_mean(calm, moves) / weight).nan_to_num_(nan=0)
        return shared.minimum(limits.TIMES_OWN_MOVEMENT**2 * own)

    def is_hopeless(self, excess: float) -> bool:
        """Whether further runs will not explain an error of this many times its allowance."""
        return excess > limits.HOPELESS_EXCESS and self.runs >= limits.RUNS_BEFORE_HOPELESS
