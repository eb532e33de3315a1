"""The exporting side: the export runs here unchanged, and its checks beside it, elsewhere."""

import contextlib
import importlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from opcheck.api.targets import Target
from opcheck.checks.record import RunRecord
from opcheck.config.options import Options
from opcheck.exporter.step_hook import Graphs, graphs_of_export
from opcheck.fx import tensors
from opcheck.isolation import apart, helper
from opcheck.isolation.forking import Fork, pages_kept_shared, thread_count
from opcheck.isolation.link import Link
from opcheck.isolation.snapshot import Snapshot
from opcheck.report import Report, joined, with_caveat
from opcheck.runtimes import registry
from opcheck.runtimes.worker.client import Worker
from opcheck.support import debug
from opcheck.support.errors import InputError
from opcheck.support.progress import OnProgress

if TYPE_CHECKING:
    from opcheck.models.shipment import Shipment

# Below this, loading the whole model takes less time than starting a worker for it.
_LEAST_BYTES_FOR_OWN_WORKER = 32_000_000
_LAST_RESORT = (
    "Only your own inputs were tried, and no reproduction was written: there is no fork here, and"
    " the model cannot be copied to a helper process."
)

Export = Callable[[], Any]


def export_and_check(
    target: Target, each_runtime: Sequence[Options], export: Export | None, progress: OnProgress
) -> tuple[Any, Report | None]:
    """What the export returned or raised, and the report. opcheck's own errors are in that.

    Without an export, the model is an ``ONNXProgram``, or no runtime needs ONNX. A runtime or a
    runtime option that cannot be had raises ``InputError`` before any work. There is no report
    where a failed export fell back to TorchScript, as ``fallback=True`` does up to torch 2.10.
    """
    outcome = None
    if isinstance(target.model, torch.onnx.ONNXProgram):
        outcome, target = target.model, replace(target, model=target.model.exported_program)
    with contextlib.ExitStack() as stack:
        session = _Session(target, each_runtime, stack)
        with apart.exporting:
            session.prepare(can_copy=outcome is None)
            if export:
                watched = graphs_of_export(session.begin)
                with debug.timed("exporting"), pages_kept_shared(), watched as session.graphs:
                    outcome = outcome_of(export)
            elif outcome is not None:
                session.graphs = Graphs(target.model, target.model)
        fell_back = getattr(outcome, "exported_program", True) is None
        return outcome, None if fell_back else session.finish(outcome, progress)


def stopped_report(target: Target, each_runtime: Sequence[Options], error: Exception) -> Report:
    """For work that bad input, or an error of opcheck's own, has cut short."""
    records = [RunRecord(str(target.name), options, target.origin) for options in each_runtime]
    for record in records:
        with record.guard("checking the file" if target.file else "checking the export"):
            raise error
    return joined([record.report(file=str(target.file or "")) for record in records])


class _Session:
    """The processes of one check. Nothing that goes wrong in here may reach the export."""

    def __init__(
        self, target: Target, each_runtime: Sequence[Options], stack: contextlib.ExitStack
    ) -> None:
        self._target = target
        self._each_runtime = each_runtime
        self._stack = stack
        self._forks = apart.can_fork_with(target)
        self._workers: list[list[Worker]] = []
        self._snapshot: Snapshot | None = None
        self._checker: Fork | helper.Helper | None = None
        self._error: Exception | None = None
        self.graphs = Graphs()

    def prepare(self, can_copy: bool) -> None:
        """Start what can start before the export, and so sees the module as the export will."""
        target, each_runtime = self._target, self._each_runtime
        try:
            self._workers = _start_workers(target, each_runtime, self._stack)
            if self._forks and isinstance(target.model, torch.nn.Module):
                seed = each_runtime[0].seed
                apart.preload(apart.FOR_EXPORTS)
                keep = Snapshot(
                    lambda: _checker_module().module_to_keep(target, seed), spare_core=True
                )
                self._snapshot = self._stack.enter_context(keep)
            elif not self._forks and not helper.is_helper() and can_copy:
                with contextlib.suppress(helper.NotPortable):
                    portable = target.with_settings(f=None)
                    started = helper.Helper(lambda link: _in_helper(portable, each_runtime, link))
                    self._checker = self._stack.enter_context(started)
        except InputError:
            raise
        except Exception as error:
            self._error = error

    def begin(self, graphs: Graphs, raised: Exception | None = None, ended: bool = False) -> None:
        """Fork the checker, which then has the graphs without any copying."""

        def check(link: Link) -> Report:
            return self._check(link.receive, graphs, raised, link)

        if self._forks and not (self._checker or self._error):
            try:
                self._checker = self._stack.enter_context(Fork(check, spare_core=not ended))
            except OSError as error:
                self._error = error

    def finish(self, outcome: Any, progress: OnProgress) -> Report:
        raised = outcome if isinstance(outcome, Exception) else None
        try:
            with apart.exporting:
                self.begin(self.graphs, raised, ended=True)
            if self._error:
                raise self._error
            _checker_module()  # While there is time, and once for all later forks.
            shipment = self._shipment(outcome)
            if self._checker:
                self._checker.link.send(shipment)
                with contextlib.suppress(helper.NotPortable), debug.timed("waiting for the checks"):
                    report: Report = apart.last_word(self._checker.link, progress)
                    return report
            if helper.is_helper():
                return self._check(lambda: shipment, self.graphs, raised, progress)
            return self._last_resort(shipment, raised, progress)
        except Exception as error:
            return stopped_report(self._target, self._each_runtime, error)

    def _shipment(self, outcome: Any) -> "Shipment":
        from opcheck.models.shipment import shipment_of

        if outcome is None:
            return RuntimeError("nothing was exported")
        try:
            return shipment_of(outcome, self._target.export_kwargs, self._workers[0][0].folder)
        except OSError as error:
            return error

    def _check(self, receive: Any, graphs: Graphs, raised: Any, progress: OnProgress) -> Report:
        parts = self._target, self._each_runtime, self._workers, receive, graphs, raised
        report: Report = _checker_module().Checker(*parts, self._snapshot).run(progress)
        return report

    def _last_resort(self, shipment: "Shipment", raised: Any, progress: OnProgress) -> Report:
        """In the user's process: the graph alone, on the user's inputs alone."""
        parts = self._target, self._each_runtime, self._workers, lambda: shipment, self.graphs
        with torch.random.fork_rng([]):
            report = _checker_module().Checker(*parts, raised, in_users_process=True).run(progress)
        return with_caveat(report, _LAST_RESORT)


def _checker_module() -> Any:
    """Imported late, where a torch that has moved its private names cannot stop the export."""
    return importlib.import_module("opcheck.api.child.checker")


def _in_helper(target: Target, each_runtime: Sequence[Options], link: Link) -> Any:
    with contextlib.ExitStack() as stack:
        workers = _start_workers(target, each_runtime, stack)
        return _checker_module().Checker(target, each_runtime, workers, link.receive).run(link)


def _start_workers(
    target: Target, each_runtime: Sequence[Options], stack: contextlib.ExitStack
) -> list[list[Worker]]:
    weights = list(target.model.parameters()) if hasattr(target.model, "parameters") else []
    size = tensors.byte_size(weights) if tensors.has_data(weights) else 0
    # The nodes' worker leaves a core to the export, and after it to the whole model's worker.
    threads = [max(1, thread_count() - 1), 0] if size >= _LEAST_BYTES_FOR_OWN_WORKER else [0]
    started = []
    for options in each_runtime:
        registry.require_known(options.runtime)
        settings = options.runtime_settings
        started.append([stack.enter_context(Worker(options.runtime, settings, n)) for n in threads])
        if settings or options.runtime != Options.runtime:
            started[-1][0].describe()
    return started


def outcome_of(export: Export) -> Any:
    try:
        with apart.exporting:
            return export()
    except Exception as error:
        return error
