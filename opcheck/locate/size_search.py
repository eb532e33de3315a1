"""From a failure at one size to the sizes that work, and the line that decides."""

import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from opcheck.exporter.observed import Guard, InputAxis
from opcheck.inputs.shapes import Axes, Axis
from opcheck.inputs.sizes import SizeCases
from opcheck.inputs.symbols import Sizes
from opcheck.judge import limits
from opcheck.judge.case import Case, Judged
from opcheck.judge.outcome import Differs, Match
from opcheck.locate import blockers
from opcheck.locate.failure import Failure, changed
from opcheck.locate.size_patterns import find_pattern
from opcheck.results.cures import SizePattern

_ONE_PATH = (
    "The line decides on a size in Python, so the export holds only the example's side. Write it"
    " without the branch (torch.sym_max and torch.sym_min help) or with torch.cond; or declare, and"
    " feed, only the sizes that work."
)


def is_of_size(failure: Failure) -> bool:
    case = failure.case
    return isinstance(case, Case) and case.probe == "shapes" and not failure.is_by_chance


@dataclass
class SizeSearch:
    maker: SizeCases
    axes: Axes
    judge: Callable[[Case], Judged]
    guards: Sequence[Guard]
    """What a capture assumed of the sizes. A file has none."""
    deadline: float
    """In ``time.monotonic``."""

    def explained(self, failure: Failure) -> list[Failure]:
        """One failure for each dimension that fails on its own."""
        assert isinstance(failure.case, Case) and failure.case.sizes is not None
        sizes = failure.case.sizes
        probed = [sizes, *(each[0] for each in self.axes.other_sizes() if each)]
        found = []
        for dimension in self.axes.dimensions:
            example = self.axes.size_of(dimension, self.axes.example)
            suspected = dict.fromkeys(self.axes.size_of(dimension, each) for each in probed)
            suspected.pop(example, None)
            failing = next((s for s in suspected if self._works(dimension, s) is False), None)
            if failing is not None:
                works = functools.partial(self._works, dimension)
                pattern = find_pattern(dimension.name, example, failing, works)
                found.append(self._with_pattern(failure, dimension, pattern))
        return found or [self._at_guard(failure, self._deciding([], [sizes]))]

    def _works(self, dimension: Axis, size: int) -> bool | None:
        if time.monotonic() > self.deadline:
            return None
        for sizes in self.axes.with_size(dimension, size)[:1]:
            case = self.maker.is_within(limits.AIMED_BUDGET, sizes) and self.maker.at(sizes)
            if case and isinstance(outcome := self.judge(case).outcome, Match | Differs):
                return isinstance(outcome, Match)
        return None

    def _with_pattern(self, failure: Failure, dimension: Axis, pattern: SizePattern) -> Failure:
        passing, failing = (
            [sizes for size in each for sizes in self.axes.with_size(dimension, size)[:1]]
            for each in (pattern.passing, pattern.failing)
        )
        return self._at_guard(changed(failure, sizes=pattern), self._deciding(passing, failing))

    def _deciding(self, passing: list[Sizes], failing: list[Sizes]) -> Guard | None:
        """The first guard that most of the failing sizes break, and none of the passing ones."""
        good, bad = ([self._by_axis(sizes) for sizes in each] for each in (passing, failing))
        fitting = [guard for guard in self.guards if guard.stack and all(map(guard.holds, good))]
        best = min(fitting, key=lambda guard: sum(map(guard.holds, bad)), default=None)
        return best if best and 2 * sum(map(best.holds, bad)) <= len(bad) else None

    def _at_guard(self, failure: Failure, guard: Guard | None) -> Failure:
        finding = failure.finding
        if guard is None or finding.stage not in ("capture", "decomposition"):
            return failure
        lines, advice = blockers.lines_of(guard.stack), _ONE_PATH
        frozen = [axis for axis in self.axes.axes if (axis.leaf, axis.axis) == guard.frozen_axis]
        if frozen:
            example = self.axes.size_of(frozen[0], self.axes.example)
            blocker = blockers.frozen_size(guard, frozen[0].name, example)
            advice = f"Here {blocker.meaning}. {blocker.advice}"
        elif not lines or not blockers.is_branch(lines[0]):
            advice = "The export of this line holds for some sizes only. Write it another way."
        places = tuple(dict.fromkeys([*lines, *finding.suspect_locations]))
        return changed(failure, advice=advice, suspect_locations=places)

    def _by_axis(self, sizes: Sizes) -> dict[InputAxis, int]:
        return {
            (axis.leaf, axis.axis): self.axes.size_of(axis, sizes)
            for axis in self.axes.axes
            if axis.axis is not None
        }
