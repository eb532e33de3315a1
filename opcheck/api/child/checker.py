"""The checking side of an export: from its graphs to a report, for each runtime in turn."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from opcheck.api.targets import Target
from opcheck.checks.blocked.report import check_blocked, explain_bad_input
from opcheck.checks.pipeline import Checked, check_export
from opcheck.checks.record import RunRecord
from opcheck.config.options import Options
from opcheck.exporter import compat, fx_packing
from opcheck.exporter.step_hook import Graphs
from opcheck.exporter.steps import Exporter
from opcheck.fx import tensors
from opcheck.fx.program import Program
from opcheck.inputs.cases import first_requests
from opcheck.isolation.forking import can_fork
from opcheck.isolation.helper import NotPortable
from opcheck.isolation.link import Link
from opcheck.isolation.snapshot import Copies, Request, Unchanged
from opcheck.mend import advice
from opcheck.mend.builder import Blocked
from opcheck.mend.checking import plain_modes
from opcheck.models.arrival import Arrival
from opcheck.models.candidates import Host
from opcheck.models.dynamo import DynamoRoute
from opcheck.models.model import TIMES_NODE_TIMEOUT
from opcheck.models.module_runs import ModuleRunner
from opcheck.models.openvino_fx import FxRoute
from opcheck.models.route import Route
from opcheck.models.shipment import Shipment
from opcheck.models.subject import Subject
from opcheck.report import Report, joined
from opcheck.repro.writer import add_reproductions
from opcheck.runtimes.registry import OPENVINO_FX
from opcheck.runtimes.worker.client import Worker
from opcheck.support.errors import root_cause
from opcheck.support.progress import OnProgress

_WITHOUT_FORK = "Without fork, the integer limits were left out of the edge values."


def subject_of(target: Target) -> Subject:
    return Subject(target.model, target.args, Exporter(target.export_kwargs))


def module_to_keep(target: Target, seed: int) -> tuple[ModuleRunner, list[Request]]:
    """For a snapshot: the module with its example, and the runs that it can start on."""
    arguments = subject_of(target).arguments
    assert arguments is not None
    has_data = tensors.has_data([arguments, target.model.state_dict()])
    return ModuleRunner(target.model, arguments, can_fork()), first_requests(seed) * has_data


@dataclass
class Checker:
    """Checks one export, which may still be running in another process."""

    target: Target
    each_runtime: Sequence[Options]
    workers: Sequence[Sequence[Worker]]
    """For each runtime: one for the nodes, and perhaps another for the whole model."""
    receive: Callable[[], Shipment]
    graphs: Graphs = field(default_factory=Graphs)
    raised: Exception | None = None
    """What the export raised, if it has ended so."""
    unchanged: Unchanged | None = None
    in_users_process: bool = False
    _cannot_repeat: str = ""

    def run(self, progress: OnProgress) -> Report:
        compat.leave_export()
        self._subject = subject = subject_of(self.target)
        if self.graphs.registry is not None:
            subject.exporter.registry = self.graphs.registry
        if subject.is_module and not (self.unchanged or can_fork() or self.in_users_process):
            self.unchanged = Copies(module_to_keep(self.target, 0)[0])

        records, checks = [], []
        for options, workers in zip(self.each_runtime, self.workers, strict=True):
            name, origin = str(self.target.name), self.target.origin
            records.append(record := RunRecord(name, options, origin, self.target.export_kwargs))
            with record.guard("checking the export"):
                record.runtime = workers[0].describe()
                checks.append((self._check(workers, record, progress), workers[0], record))
            if self._cannot_repeat:
                raise NotPortable(self._cannot_repeat)
            if "edge" in options.probes and not can_fork():
                record.caveats.append(_WITHOUT_FORK)
        if any(checked.failures for checked, *_ in checks) and not self.in_users_process:
            if isinstance(progress, Link):
                progress.send_draft(joined([record.report() for record in records]))
            progress("Writing reproductions", 0, None)
            for checked, worker, record in checks:
                with record.guard("writing reproductions"), plain_modes():
                    add_reproductions(checked, worker, record)
        return joined([record.report() for record in records])

    def _check(self, workers: Sequence[Worker], record: RunRecord, progress: OnProgress) -> Checked:
        subject, made_up = self._subject, not self.in_users_process
        try:
            route = self._route(workers, record.options)
        except Blocked as blocked:
            how = blocked.stage, blocked.error, workers[0], record, progress
            checked, blockers = check_blocked(subject, *how, goes_on=made_up)
            if made_up:
                progress("Trying cures", 0, None)
                advice.add_cure(checked, record, blocked, blockers)
            return checked
        with plain_modes():
            checked = check_export(
                subject, route, workers[0], record, progress, self.unchanged, made_up_inputs=made_up
            )
        if record.input_error:
            explain_bad_input(subject, record)
        advice.add_cure(checked, record)
        return checked

    def _route(self, workers: Sequence[Worker], options: Options) -> Route:
        subject, exporter = self._subject, self._subject.exporter
        timeout = options.timeout * TIMES_NODE_TIMEOUT
        if options.runtime == OPENVINO_FX:
            with _step("capture"):
                captured = exporter.capture(subject.model, subject.args, for_onnx=False)
            with _step("decomposition"):
                program = Program(fx_packing.plain_aten(captured))
            return FxRoute(exporter, Host(workers[-1], program, timeout), lambda: captured)

        graphs = self._graphs()
        host = Host(workers[-1], Program(graphs.decomposed), timeout)
        arrival = Arrival(host, lambda: self._shipment, has_own_worker=len(workers) > 1)
        return DynamoRoute(exporter, host, lambda: graphs.captured, arrival.result, arrival.expect)

    def _graphs(self) -> Graphs:
        graphs, subject = self.graphs, self._subject
        if graphs.decomposed is not None:
            return graphs
        try:
            if self.raised and graphs.is_watched:
                raise Blocked("decomposition" if graphs.captured else "capture", self.raised)
            with _step("capture"):
                graphs.captured = subject.exporter.capture(subject.model, subject.args)
            with _step("decomposition"):
                graphs.decomposed = subject.exporter.decompose(graphs.captured)
        except Blocked as blocked:
            if isinstance(self._shipment, Exception):
                raise self._shipment from None
            if isinstance(self._shipment, Path):  # The real export got through.
                self._cannot_repeat = root_cause(blocked.error)
                raise blocked.error from None
            raise
        return graphs

    @functools.cached_property
    def _shipment(self) -> Shipment:
        try:
            return self.receive()
        except Exception as error:
            return error


@contextlib.contextmanager
def _step(stage: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise Blocked(stage, error) from error
