"""The whole model at other sizes: the declared bounds, and what to say when a size fails."""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from opcheck.checks.cases import Case, Cases
from opcheck.exporter.observed import Guard, InputAxis
from opcheck.fx import tensors
from opcheck.fx.program import Program
from opcheck.inputs.assumptions import Assumptions
from opcheck.inputs.shapes import Axis, DynamicAxes
from opcheck.inputs.symbols import Sizes
from opcheck.isolation.forking import isolated
from opcheck.isolation.link import Died
from opcheck.judge.model import OutputJudge
from opcheck.judge.outcome import Differs, Match, Outcome
from opcheck.locate import blockers
from opcheck.locate.failure import Failure, changed
from opcheck.locate.size_patterns import find_pattern
from opcheck.models.candidates import EagerCandidate
from opcheck.results.cures import SizePattern

_MOST_ASSUMPTION_CASES, _MOST_TRIES = 4, 16
_ONE_PATH = (
    "The line decides on a size in Python, so the export holds only the example's side. Write it"
    " without the branch (torch.sym_max and torch.sym_min help) or with torch.cond; or declare, and"
    " feed, only the sizes that work."
)


def bound_cases(maker: Cases, axes: DynamicAxes, program: Program) -> Iterator[Case]:
    """Each bound that the user declared, with the other dimensions as in the example."""
    for dimension in axes.dimensions:
        declared = dimension.declared
        if declared.states_lower or (declared.may_state_lower and declared.lower == 0):
            for case in _first(maker, axes.with_size(dimension, declared.lower)):
                if declared.states_lower or _is_meant(case, axes.is_joined(dimension), program):
                    yield case
        candidates = axes.with_size(dimension, declared.upper) if declared.states_upper else []
        affordable = list(filter(axes.is_affordable, candidates))
        yield from _first(maker, affordable)
        if candidates and not affordable:
            maker.caveats.append(
                f"The declared bound {dimension.name}={declared.upper} costs too much to try. Give"
                " such inputs in Options.inputs to get it checked."
            )


def doubled_cases(maker: Cases, axes: DynamicAxes, tried: Iterable[Case]) -> Iterator[Case]:
    """For each dimension that has not grown yet, as in a model that takes multiples of 32."""
    seen = [case.sizes for case in tried if case.sizes]
    for dimension in axes.dimensions:
        size = axes.size_of(dimension, axes.example)
        if all(axes.size_of(dimension, sizes) <= size for sizes in seen):
            candidates = filter(axes.is_affordable, axes.with_size(dimension, 2 * size))
            for case in _first(maker, candidates):
                seen += filter(None, [case.sizes])
                yield case


def assumption_cases(
    maker: Cases, axes: DynamicAxes, program: Program, tried: Iterable[Case]
) -> Iterator[Case]:
    """A few sizes that break assumptions of the capture which the other cases do not."""
    assumptions, found = Assumptions(program, axes), 0
    for case in tried:
        if case.sizes:
            assumptions.note_run(case.sizes)
    affordable = filter(axes.is_affordable, assumptions.breaking())
    for sizes in itertools.islice(affordable, _MOST_TRIES):
        for case in maker.at_sizes("shapes", sizes):
            assumptions.note_run(sizes)
            found += 1
            yield case
        if found == _MOST_ASSUMPTION_CASES:
            return


def _first(maker: Cases, candidates: Iterable[Sizes]) -> Iterator[Case]:
    cases = (case for sizes in candidates for case in maker.at_sizes("shapes", sizes))
    return itertools.islice(cases, 1)


def _is_meant(case: Case, is_joined: bool, program: Program) -> bool:
    """Whether a size of 0 is of use, as an empty past is, or only ``Dim``'s default bound.

    It is if the model still answers, and either adds to that size or has a path for it.
    """
    outputs = tensors.tensors_in(list(case.expected))
    if not all(output.numel() and output.isfinite().all() for output in outputs):
        return False

    def has_own_path() -> bool:
        actual = EagerCandidate(program).run(case.inputs)
        judge = OutputJudge(case.expected)
        return isinstance(actual, Differs) or isinstance(judge.compare(actual), Differs)

    with contextlib.suppress(Died):
        return is_joined or isolated(has_own_path)
    return False


def is_of_size(failure: Failure) -> bool:
    return isinstance(failure.case, Case) and failure.case.probe == "shapes"


@dataclass
class SizeSearch:
    """Turns a failure at one size into the sizes that work, and the line that decides."""

    maker: Cases
    axes: DynamicAxes
    judge: Callable[[Case], Outcome]
    guards: Sequence[Guard]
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
        candidates = self.axes.with_size(dimension, size)[:1]
        for case in _first(self.maker, filter(self.axes.is_affordable, candidates)):
            if isinstance(outcome := self.judge(case), Match | Differs):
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
