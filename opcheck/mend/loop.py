"""The one loop of ``fix``: propose, check, and keep only what is proven."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from opcheck.fx import source
from opcheck.locate.failure import Failure
from opcheck.mend import changes, costs
from opcheck.mend.build import Build, Refusal, Refused
from opcheck.mend.runtime.remedies import other_scatters
from opcheck.mend.tools import OutOfTime
from opcheck.mend.trial import Remedy, Trial
from opcheck.report import Report
from opcheck.results import messages, rules
from opcheck.results.base import Location
from opcheck.results.mending import Attempt, Mending, Point
from opcheck.support import debug
from opcheck.support.errors import root_cause

_MOST_STEPS = 24


class MendingLoop:
    """Faults hide behind each other, so a step is judged by the best build that it leads to."""

    def __init__(
        self,
        first: Trial,
        remedies: Sequence[Remedy],
        check: Callable[[Build], Trial],
        on_step: Callable[["MendingLoop"], None] = lambda loop: None,
    ) -> None:
        self.first = self.best = first
        self.timed_out = False
        self.refused: dict[tuple[str, Location | None], dict[str, str]] = defaultdict(dict)
        """Why, by the failure's op and line, and then by the means."""
        self._remedies, self._check, self._on_step = remedies, check, on_step

    def mend(self, most_steps: int = _MOST_STEPS) -> Trial:
        self.best = self._best_from(self.first, most_steps, set())
        return self.best

    def report(self, *errors: str) -> Report:
        """On the best build so far, with what was changed and what was refused."""
        first, best = self.first, self.best
        unmended = (
            Attempt(op=op, location=line, tried=tuple(refused), refused=refused)
            for op, line in dict.fromkeys(map(place_of, best.failures))
            for refused in [self.refused[op, line]]
        )
        mending = Mending(
            changes=best.changes,
            unmended=tuple(unmended),
            timed_out=self.timed_out,
            seconds_before=first.seconds if best is not first else None,
            seconds_after=best.seconds,
            bytes_before=costs.size_of(first.file) if best is not first else None,
            bytes_after=costs.size_of(best.file),
            points=tuple(
                replace(point, is_chosen=point is best.build.point)
                for point in best.tools.once(Point, list[Point])
            ),
        )
        [run] = best.report.runs
        done = best.changes, best.build.grafted
        results = tuple(changes.marked(result, *done) for result in run.results)
        run = replace(run, results=results, mending=mending, errors=run.errors + errors, file="")
        return Report((run,), best.report.attachments)

    def _best_from(self, now: Trial, steps: int, in_vain: set[object]) -> Trial:
        for failure in now.failures if steps else ():
            partly = None
            for after in self._steps(failure, now, in_vain):
                if not _objection(self.first, after) and after.is_right >= self.best.is_right:
                    self.best = after
                    self._on_step(self)
                end = self._best_from(after, steps - 1, set(in_vain))
                if why := _objection(now, end):
                    self.refused[place_of(failure)][after.build.means] = why
                elif end.is_right or _keys(end) <= _keys(now):
                    return end
                else:  # Another remedy may do without the new failures.
                    partly = partly or end
            if partly:
                return partly
        return now

    def _steps(self, failure: Failure, now: Trial, in_vain: set[object]) -> Iterator[Trial]:
        """The proposed builds that are rid of the failure, or else of others."""
        refused = self.refused[place_of(failure)]
        for remedy in self._remedies:
            attempt = remedy, _key(failure), bool(now.export)
            # A build that leaves the cause in place may pass its check by chance.
            needs_luck = failure.is_by_chance and remedy is not other_scatters
            if self.timed_out or attempt in in_vain or needs_luck:
                continue
            means = remedy.__name__.replace("_", " ")
            try:
                for proposed in remedy(failure, now):
                    found = self._tried(proposed, failure, now)
                    if isinstance(found, Refusal):
                        refused[found.means] = found.why
                    else:
                        yield found
            except OutOfTime:
                self.timed_out = True
            except Exception as error:
                refused[means] = _why_raised(means, error)
            in_vain.add(attempt)

    def _tried(self, build: Build | Refusal, failure: Failure, now: Trial) -> Trial | Refusal:
        if isinstance(build, Refusal):
            return build
        now.tools.step("Checking a mended build")
        try:
            after = self._check(build)
        except Exception as error:
            return Refusal(build.means, _why_raised(build.means, error))
        # The other exporter may keep a failure, but opens the way for remedies that need a graph.
        has_new_graph = after.export and not now.export
        if _key(failure) in _keys(after) and not (_keys(after) < _keys(now) or has_new_graph):
            now.tools.discard(after.file)
            return Refusal(build.means, "the failure stays")
        added = costs.added_nodes(now.file, after.file)
        done = changes.placed(after.build.changes, now.changes, place_of(failure)[1], added)
        after.build = dataclasses.replace(after.build, changes=done)
        return after


def place_of(failure: Failure) -> tuple[str, Location | None]:
    lines = [*failure.finding.suspect_locations, None]
    if failure.op and failure.suspects:
        lines = [source.location_of(failure.suspects[0].node)]
    return failure.op or changes.WHOLE_MODEL, lines[0]


def _objection(before: Trial, after: Trial) -> str:
    """Against keeping a build. If still wrong, it needs fewer faults, and none of a new kind."""
    [run] = after.report.runs
    if after.is_right:
        return ""
    if problem := run.input_error or next(iter(run.errors), ""):
        return f"its check did not finish: {problem}"
    if run.whole_model and run.whole_model.verdict == "bypass":
        return f"it cannot be compared: {messages.why_bypassed(run.whole_model)}"
    known = {each.finding.rule_id for each in before.failures}
    new = [f for f in after.failures if not f.op and f.finding.rule_id not in known]
    # The counts of an export's check and of a file's say nothing of each other.
    is_alike = bool(after.export) == bool(before.export) and not after.build.edits
    is_worse = before.is_right or (before.was_compared and not after.was_compared)
    if is_alike and not (new or is_worse) and 0 < len(after.failures) < len(before.failures):
        return ""
    for failure in new or after.failures:
        op, line = place_of(failure)
        where, what = f" at {line}" if line else "", messages.headline(failure.finding)
        return f"then {op}{where} {what} {failure.finding.advice}".rstrip()
    return "it does not pass the check"


def _why_raised(means: str, error: Exception) -> str:
    debug.note_error(f"while trying a remedy ({means})", error)
    return str(error) if isinstance(error, Refused) else f"it raises {root_cause(error)}"


def _key(failure: Failure) -> object:
    finding, nodes = failure.finding, tuple(site.name for site in failure.suspects)
    # An export that raises outside the model's code has only its error to be told apart by.
    is_unplaced = finding.rule_id == rules.EXPORT_FAILED.id and not finding.suspect_locations
    kind = finding.quoted_error.partition(":")[0] * is_unplaced
    return failure.key, finding.probe, nodes, place_of(failure), kind


def _keys(trial: Trial) -> set[object]:
    return set(map(_key, trial.failures))
