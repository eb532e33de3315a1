"""Sums over many inputs, and what they say of all inputs like them."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass

import numpy as np

from opcheck.judge import limits

# Sums of such steps are exact, so jobs that share the inputs give the very same value.
_STEP = 2.0**-24


@dataclass(frozen=True)
class Score:
    """One input's. ``weight`` counts its tokens, pixels or boxes."""

    value: float
    weight: int = 1
    kl: float = 0.0
    """The mean over its tokens."""
    expected: str = ""
    actual: str = ""
    """The two answers, in a few words."""


@dataclass
class Tally:
    """The tokens of one input are not independent, so the spread is that between inputs."""

    rows: float = 0
    changed: float = 0
    weight: float = 0
    hits: float = 0
    kl_sum: float = 0
    weight_squares: float = 0
    products: float = 0
    miss_squares: float = 0

    def add(self, score: Score) -> None:
        if weight := score.weight:
            hits, kl = (round(each * weight / _STEP) * _STEP for each in (score.value, score.kl))
            misses = weight - hits
            self.merge((1, misses > 0, weight, hits, kl, weight**2, weight * misses, misses**2))

    def merge(self, sums: Sequence[float]) -> None:
        for name, amount in zip(vars(self), sums, strict=True):
            vars(self)[name] += amount

    @property
    def sums(self) -> tuple[float, ...]:
        return astuple(self)

    @property
    def value(self) -> float:
        return self.hits / self.weight if self.weight else 1.0

    @property
    def kl(self) -> float:
        return self.kl_sum / (self.weight or 1)

    @property
    def deviation(self) -> float:
        """Of the value, from one such set of inputs to another."""
        lost = 1 - self.value
        squares = self.miss_squares - 2 * lost * self.products + lost**2 * self.weight_squares
        return math.sqrt(max(0.0, squares)) / (self.weight or 1)

    @property
    def low(self) -> float:
        return self._bound(self.value)

    @property
    def high(self) -> float:
        return 1 - self._bound(1 - self.value)

    def _bound(self, share: float) -> float:
        """Clopper and Pearson's, one-sided at 95%, for as many coin throws as spread like this."""
        variance, count = self.deviation**2, self.rows
        if share <= 0 or not count:
            return 0.0
        if share >= 1:
            return float(limits.DOUBT ** (1 / count))
        if variance and count >= 10:  # Fewer do not show their spread.
            count = max(count, share * (1 - share) / variance)
        a, b = share * count, (1 - share) * count + 1
        reach = 12 * math.sqrt(a * b / (a + b + 1)) / (a + b)
        grid = np.linspace(max(0, share - reach), min(1, share + reach), 20_002)[1:-1]
        logs = (a - 1) * np.log(grid) + (b - 1) * np.log1p(-grid)
        mass = np.exp(logs - logs.max()).cumsum()
        return min(share, float(grid[np.searchsorted(mass, limits.DOUBT * mass[-1])]))
