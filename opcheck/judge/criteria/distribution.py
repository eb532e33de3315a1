"""Outputs that follow from random numbers, judged by many draws from each side."""

from collections.abc import Callable, Collection, Sequence

from torch import Tensor

from opcheck.judge import distribution, limits
from opcheck.judge.case import Case, Judged
from opcheck.judge.criteria.criterion import BothSides, Criterion
from opcheck.judge.model import gravest
from opcheck.judge.outcome import MATCH, Differs, Inconclusive, Outcome
from opcheck.results import rules
from opcheck.support import noise


class Distribution(Criterion):
    """For outputs whose random ops cannot be given the reference's noise."""

    def takes(self, case: Case) -> Collection[int]:
        return self.traits.random

    def judge(self, sides: BothSides, outputs: Sequence[int]) -> Judged:
        if not sides.case.is_real:  # Each draw costs a run of both sides.
            return Judged(sides.case, Inconclusive(rules.RANDOM))
        return Judged.of(sides.case, _by_draws(sides, outputs, distribution.compare_draws))


class Spread(Criterion):
    """The same noise hides a random op that the runtime drops, and one draw that serves as two."""

    is_extra = True

    def takes(self, case: Case) -> Collection[int]:
        is_example = case.is_real and case.probe == "example"
        return set(self.traits.noisy).difference(self.traits.random) if is_example else ()

    def judge(self, sides: BothSides, outputs: Sequence[int]) -> Judged:
        def compare(at: int, actual: Tensor, expected: Tensor) -> Outcome:
            is_faint = distribution.noise_share(expected) < limits.LEAST_NOISE_IN_A_NARROW_FILE
            if at in self.traits.lossy and is_faint:
                return MATCH
            return distribution.compare_spreads(at, actual, expected)

        outcome = _by_draws(sides, outputs, compare)
        # A size that the noise decides may stay the same on one side by chance.
        is_wrong = isinstance(outcome, Differs) and outcome.rule is not rules.WRONG_SHAPE
        return Judged.of(sides.case, outcome if is_wrong else MATCH)


def _by_draws(
    sides: BothSides, outputs: Sequence[int], compare: Callable[[int, Tensor, Tensor], Outcome]
) -> Outcome:
    draws = []
    with noise.fresh():
        for _ in range(limits.DRAWS):
            if isinstance(again := sides.run_again(), Differs):
                return again
            draws.append(again)
        expected = sides.draws()
    stacked = {at: distribution.stacked(at, draws, expected) for at in outputs}
    return gravest(compare(at, *s) if isinstance(s, tuple) else s for at, s in stacked.items())
