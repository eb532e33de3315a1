"""Judging any model against the reference, one case at a time."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from opcheck.config.options import Options
from opcheck.judge import limits
from opcheck.judge.case import Case, Judged, Outputs
from opcheck.judge.criteria import CRITERIA
from opcheck.judge.criteria.agreement import SameAnswers
from opcheck.judge.criteria.criterion import BothSides, Traits
from opcheck.judge.model import Noise, gravest
from opcheck.judge.outcome import Differs, Inconclusive, Match, Outcome
from opcheck.judge.padding import without_padding
from opcheck.models.model import Model
from opcheck.models.reference import Reference
from opcheck.results import rules

# A runtime that the user asked to compute in one of these rounds as a model in it would.
_HINTED = {"f16": torch.float16, "bf16": torch.bfloat16, "tf32": torch.float16}


@dataclass(frozen=True)
class _Measured:
    """What was measured of the reference on a case. The next model on that case reuses it."""

    case: Case
    perturbed: Noise
    nudged: Noise
    draws: Callable[[], Sequence[Outputs]]


class Comparison:
    """The reference, and the criteria for models that have these traits."""

    def __init__(
        self,
        reference: Reference,
        traits: Traits,
        options: Options,
        runtime_settings: Mapping[str, str],
        select: Callable[[Outputs], Outputs] = list,
    ) -> None:
        """``select`` picks the model's outputs from the reference's, in the model's order."""
        self.reference, self.traits, self.options, self._select = reference, traits, options, select
        self.criteria = [criterion(traits, options) for criterion in CRITERIA]
        self.agreement = next(each for each in self.criteria if isinstance(each, SameAnswers))
        self.computed_in = next(filter(None, map(_HINTED.get, runtime_settings.values())), None)
        self._measured: _Measured | None = None

    def expected(self, case: Case) -> Outputs:
        return self._select(self.reference.expected(case))

    def begin(self, head: Sequence[Case], is_long: bool) -> None:
        """With the first of the user's cases, and whether there are enough to judge by."""
        self.agreement.begin([(case, self.expected(case)) for case in head], is_long)

    def judge(self, case: Case, model: Model, in_haste: bool = False) -> Judged:
        """Leaves no mark on the verdict. ``in_haste``, it does not measure what rounding may do."""
        expected, actual = self.expected(case), model.run(case.inputs)
        if isinstance(actual, Differs):
            return Judged.of(case, actual)
        if not len(actual) == len(expected) == len(self.traits.names):
            counts = f"{len(actual)} instead of {len(expected)}"
            symptom = "gives a wrong number of outputs"
            return Judged.of(case, Differs(rules.WRONG_SHAPE, symptom, counts, output=0))
        measured = self._measured_on(case)
        sides = BothSides(
            case,
            _read(case, actual),
            _read(case, expected),
            tuple if in_haste else measured.perturbed,
            measured.draws,
            functools.partial(model.run, case.inputs),
            tuple if in_haste else measured.nudged,
        )
        left, parts = list(range(len(expected))), []
        for criterion in self.criteria:
            taken = criterion.takes(case)
            offered = range(len(expected)) if criterion.is_extra else left
            if outputs := [at for at in offered if at in taken]:
                left = [at for at in left if at not in taken]
                parts.append(criterion.judge(sides, outputs))
        return self.agreement.scored(sides, _together(case, parts))

    def is_cured(self, failed: Judged, model: Model, other: Model, by_db: float) -> bool:
        """Whether another model is right where this one failed.

        Where agreement decides, no one case fails by its noise, so it must gain ``by_db`` too.
        """
        after = self.judge(failed.case, other)
        if not (self.agreement.decides and failed.ratios and after.level == "none"):
            return isinstance(after.outcome, Match)
        new, old = (
            min((ratio.grade for ratio in each.ratios), default=0.0)
            for each in (after, self.judge(failed.case, model))
        )
        return new > max(old, 0) + by_db

    def observe(self, judged: Judged) -> None:
        for criterion in self.criteria:
            criterion.observe(judged)

    def conclude(self) -> Outcome:
        return gravest(criterion.conclude() for criterion in self.criteria)

    def _measured_on(self, case: Case) -> _Measured:
        if self._measured is None or self._measured.case is not case:
            reference, select = self.reference, self._select
            draws = functools.cache(
                lambda: [select(reference.draw(case.inputs, n)) for n in range(limits.DRAWS)]
            )
            if len(case.steps) > 1:
                runs = reference.perturbed_steps(case.steps, self.computed_in)
            else:
                runs = reference.perturbed(case.inputs, self.computed_in)
            nudged = self._kept(case, reference.nudged(case))
            self._measured = _Measured(case, self._kept(case, runs), nudged, draws)
        return self._measured

    def _kept(self, case: Case, runs: Iterable[Outputs]) -> Noise:
        """Each run is made when it is first needed, and each call starts from the first again."""
        count = len(self.reference.expected(case))
        read = (_read(case, self._select(each)) for each in runs if len(each) == count)
        [kept] = itertools.tee(read, 1)
        return lambda: copy.copy(kept)


def _read(case: Case, outputs: Outputs) -> Outputs:
    return without_padding(outputs, case.masks, case.inputs)


def _together(case: Case, parts: Sequence[Judged]) -> Judged:
    if not parts:
        return Judged(case, Inconclusive(rules.NO_VALID_INPUTS, "it has no outputs to compare"))
    ranked = sorted(parts, key=lambda part: (part.level != "error", part.level == "none"))
    first, ratios = ranked[0], [ratio for part in parts for ratio in part.ratios]
    if first.level != "none" and not first.ratios:  # An exact output is wrong: that is no noise.
        return first
    return replace(first, outcome=gravest(part.outcome for part in ranked), ratios=ratios)
