"""Outputs that follow from random numbers, judged by many draws from each side."""

from collections.abc import Collection, Sequence

from opcheck.judge import distribution, limits
from opcheck.judge.case import Case, Judged
from opcheck.judge.criteria.criterion import Criterion, Trial
from opcheck.judge.model import gravest
from opcheck.judge.outcome import Differs, Inconclusive
from opcheck.results import rules


class Distribution(Criterion):
    def takes(self, case: Case) -> Collection[int]:
        return self.traits.random

    def judge(self, trial: Trial, outputs: Sequence[int]) -> Judged:
        if not trial.case.is_real:  # Each draw costs a run of both sides.
            return Judged(trial.case, Inconclusive(rules.RANDOM))
        draws = [trial.actual]
        while len(draws) < limits.DRAWS:
            if isinstance(again := trial.run_again(), Differs):
                return Judged.of(trial.case, again)
            draws.append(again)
        outcomes = (distribution.compare_runs(at, draws, trial.draws()) for at in outputs)
        return Judged.of(trial.case, gravest(outcomes))
