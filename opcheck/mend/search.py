"""Export, check, mend, and again, until the file is right or nothing more helps."""

import contextlib
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir
import torch
from msgspec.structs import replace

from opcheck.checks.blocked.report import check_blocked
from opcheck.checks.pipeline import Checked, check_export
from opcheck.checks.record import RunRecord
from opcheck.fx import source
from opcheck.isolation.link import Link
from opcheck.isolation.snapshot import Pristine
from opcheck.judge.outcome import Differs
from opcheck.locate.failure import Failure
from opcheck.mend import captures, changes, file_search, graph_search
from opcheck.mend.builds import Blocked, Builder
from opcheck.mend.call_search import Workshop
from opcheck.mend.clock import Clock, OutOfTime
from opcheck.mend.node_search import NodeSearch, is_worth_mending
from opcheck.mend.plan import Plan
from opcheck.mend.timing import seconds_of, size_of
from opcheck.models.candidates import TIMES_NODE_TIMEOUT, Host, OnnxCandidate
from opcheck.models.dynamo import DynamoRoute
from opcheck.models.route import ExportFailure
from opcheck.models.subject import Subject
from opcheck.report import Report
from opcheck.repro.writer import add_reproductions
from opcheck.results import rules
from opcheck.results.base import Location
from opcheck.results.mending import Attempt, Change, Mending
from opcheck.runtimes.worker.client import Worker

_MOST_ROUNDS = 16
_SPARE_SECONDS = 30.0
_TRIED_IN_PYTORCH = (*captures.UNAWARE.values(), graph_search.STRICT, "leaving ops undecomposed")

Outcome = tuple[Report, Path | None]
"""The report on the best file that was reached, and that file in a scratch folder."""


@dataclass
class _Round:
    """One plan, exported and checked."""

    plan: Plan
    record: RunRecord
    checked: Checked
    blocked: Blocked | None = None
    shipped: OnnxCandidate | None = None
    seconds: float | None = None
    size: int | None = None
    changes: list[Change] = field(default_factory=list)

    @property
    def is_right(self) -> bool:
        return self.shipped is not None and self.record.report().ok

    @property
    def node_count(self) -> int | None:
        return sum(1 for _ in self.shipped.model.graph.all_nodes()) if self.shipped else None


class Search:
    """Mends one export. It patches torch, so it runs only apart from the user's process."""

    def __init__(
        self,
        subject: Subject,
        new_record: Callable[[], RunRecord],
        worker: Worker,
        pristine: Pristine | None,
        file: Path,
        link: Link,
    ) -> None:
        """Each round writes a file of this name, in a folder of its own beside it."""
        self._subject, self._new_record, self._worker = subject, new_record, worker
        self._pristine, self._file, self._link = pristine, file, link
        self._options = options = new_record().options
        self._clock = Clock(options.fix_timeout, link)
        self._builder = Builder(subject)
        self._nodes = NodeSearch(
            self._builder, Workshop(subject.exporter, worker, options, self._clock)
        )
        self._model_changes: list[Change] = []
        self._step: tuple[Plan, Location | None, int | None] | None = None
        self._tried: dict[object, tuple[str, ...]] = {}
        self._timed_out = False

    def run(self) -> Outcome:
        start = time.monotonic()
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            self._first = self._best = last = self._round(0)
            with self._watchdog(self._options.fix_timeout + 2 * (time.monotonic() - start)):
                for number in range(1, _MOST_ROUNDS):
                    if not self._mend(last):
                        break
                    last = self._round(number)
                    self._prefer(last)
            best = self._best
            if best.blocked:
                with best.record.guard("looking into the failed export"):
                    best.checked.failures = self._explain(best.blocked, best.record)
            if best.checked.failures:
                self._link.send_draft(self._outcome())
                self._link("Writing reproductions", 0, None)
                with best.record.guard("writing reproductions"):
                    add_reproductions(best.checked, self._worker, best.record)
        return self._outcome()

    def _round(self, number: int) -> _Round:
        plan, record, builder = self._nodes.plan, self._new_record(), self._builder
        exporter = builder.exporter(plan)
        subject = Subject(self._subject.model, self._subject.args, exporter)
        done = _Round(plan, record, Checked(subject))
        self._link("Exporting again" if number else "Exporting", 0, None)
        try:
            program = builder.program(plan)
        except Blocked as blocked:
            done.blocked = blocked
            return done
        record.runtime = self._worker.describe()
        host = Host(self._worker, program, self._options.timeout * TIMES_NODE_TIMEOUT)
        model = builder.model(exporter)
        if isinstance(model, ir.Model):
            builder.save(model, path := self._file.parent / str(number) / self._file.name)
            done.shipped, done.size = host.load(path), size_of(path)
            done.seconds = self._seconds_of(done.shipped)

        def shipment() -> OnnxCandidate | ExportFailure:
            return model if isinstance(model, ExportFailure) else done.shipped  # type: ignore[return-value]

        route = DynamoRoute(exporter, host, lambda: builder.captured(plan), shipment)
        with record.guard("checking the export"):
            how = subject, route, self._worker, record, self._link, self._pristine
            done.checked = check_export(*how)
        if self._step:
            (before, place, count), self._step = self._step, None
            added = done.node_count - count if count and done.node_count else 0
            self._model_changes += changes.model_changes(before, plan, place, added)
        done.changes = changes.node_changes(plan, program, builder.origins(plan))
        done.changes += self._model_changes
        return done

    def _seconds_of(self, shipped: OnnxCandidate) -> float | None:
        inputs = self._builder.example() or []
        return seconds_of(lambda: not isinstance(shipped.run(inputs), Differs))

    def _prefer(self, later: _Round) -> None:
        """A cure for a warning must not cost a file that passed."""
        if later.blocked or (self._best.is_right and not later.is_right):
            return
        if self._best.shipped:
            shutil.rmtree(self._best.shipped.path.parent, ignore_errors=True)
        self._best = later

    def _mend(self, last: _Round) -> bool:
        """Whether there is a new plan to check."""
        if last.record.input_error or self._timed_out:
            return False
        if not self._best.blocked:
            self._link.send_draft(self._outcome("while mending: the search's process died"))
        failures = [f for f in last.checked.failures if is_worth_mending(f, self._options)]
        nodes, axes = last.checked.nodes, last.checked.axes
        with last.record.guard("mending"):
            try:
                if last.blocked:
                    found = graph_search.past_error(
                        self._builder, last.plan, last.blocked, self._clock
                    )
                    self._take(found, last, source.location_of_error(last.blocked.error))
                elif nodes and axes:
                    self._nodes.mend(nodes, axes, [each for each in failures if each.op])
                for failure in failures:
                    if self._nodes.plan == last.plan and _is_the_models_own(failure):
                        self._mend_model(failure, last)
            except OutOfTime:
                self._timed_out = True
        return self._nodes.plan != last.plan

    def _mend_model(self, failure: Failure, last: _Round) -> None:
        builder, finding, route = self._builder, failure.finding, last.checked.route
        assert isinstance(route, DynamoRoute) and last.checked.axes
        found, in_pytorch = None, finding.stage in ("capture", "decomposition")
        raised = finding.rule_id == rules.EXPORT_FAILED.id and not in_pytorch
        if finding.rule_id == rules.UNTRUE_SHAPE.id and last.shipped:
            found = file_search.with_true_shapes(
                builder, last.plan, last.shipped, last.checked.axes
            )
        elif failure.key in self._tried or not (raised or (failure.case and failure.compare)):
            return
        elif in_pytorch:
            self._tried[failure.key] = _TRIED_IN_PYTORCH
            found = graph_search.right_in_pytorch(builder, last.plan, failure, self._clock)
        else:
            self._tried[failure.key] = file_search.TRIED
            search = file_search.FileSearch(builder, last.plan, route.host, failure, self._clock)
            found = search.run()
        self._take(found, last, next(iter(finding.suspect_locations), None))
        if found:
            self._tried.pop(failure.key, None)
        if found and (kept := found.kept - last.plan.kept):
            self._nodes.mend_origins(kept, getattr(failure.case, "inputs", None))

    def _take(self, plan: Plan | None, last: _Round, place: Location | None) -> None:
        if plan:
            self._nodes.plan, self._step = plan, (last.plan, place, last.node_count)

    def _explain(self, blocked: Blocked, record: RunRecord) -> list[Failure]:
        record.runtime = self._worker.describe()
        how = blocked.stage, blocked.error, self._worker, record, self._link
        failures = check_blocked(self._subject, *how).failures
        self._tried |= {each.key: _TRIED_IN_PYTORCH for each in failures if not each.op}
        return failures

    def _outcome(self, *errors: str) -> Outcome:
        first, best = self._first, self._best
        mending = Mending(
            changes=tuple(best.changes),
            unmended=tuple(dict.fromkeys(self._unmended())),
            timed_out=self._timed_out,
            seconds_before=first.seconds if best is not first else None,
            seconds_after=best.seconds,
            bytes_before=first.size if best is not first else None,
            bytes_after=best.size,
        )
        report = best.record.report(mending=mending)
        [run] = report.runs
        results = tuple(changes.marked(result, best.changes) for result in run.results)
        report = Report(
            (replace(run, results=results, errors=run.errors + errors),), report.attachments
        )
        return report, best.shipped.path if best.shipped else None

    def _unmended(self) -> Iterator[Attempt]:
        for failure in self._best.checked.failures:
            if failure.op and is_worth_mending(failure, self._options):
                [site] = failure.suspects or [None]
                tried = self._nodes.tried.get(site.call.signature, ()) if site else ()
                place = source.location_of(site.node) if site else None
                yield Attempt(op=failure.op, location=place, tried=tried)
            elif _is_the_models_own(failure):
                place = next(iter(failure.finding.suspect_locations), None)
                tried = self._tried.get(failure.key, ())
                yield Attempt(op=changes.WHOLE_MODEL, location=place, tried=tried)

    @contextlib.contextmanager
    def _watchdog(self, seconds: float) -> Iterator[None]:
        """The clock is asked between steps. A step that never ends is cut off here."""

        def give_up() -> None:
            self._timed_out = True
            try:
                self._link.send_draft(self._outcome())
            finally:
                os._exit(0)

        timer = threading.Timer(min(seconds + _SPARE_SECONDS, threading.TIMEOUT_MAX), give_up)
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()


def _is_the_models_own(failure: Failure) -> bool:
    return failure.op is None and not failure.finding.explained_by_nodes
