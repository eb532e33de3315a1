"""Exporting a model in another way, and checking that export as any other."""

import contextlib
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from opcheck.checks.file.pipeline import check_file
from opcheck.checks.file.request import FileCheck
from opcheck.checks.pipeline import check_export
from opcheck.checks.record import RunRecord
from opcheck.config.options import DEFAULT_PROBES, Options
from opcheck.exporter import compat
from opcheck.exporter.declared_dims import DeclaredDim, as_traced_export
from opcheck.exporter.step_hook import graphs_of_export
from opcheck.exporter.steps import Arguments, Exporter
from opcheck.fx import source
from opcheck.fx.program import Program
from opcheck.models.by_module import ModuleCall, skipped
from opcheck.models.candidates import TIMES_NODE_TIMEOUT, Host
from opcheck.models.dynamo import DynamoRoute
from opcheck.models.subject import Subject
from opcheck.report import Report
from opcheck.results.base import Location
from opcheck.runtimes.worker.client import Worker
from opcheck.support.progress import no_progress

# Only these decide what the graph is. The others name things, or write files.
_KEPT_SETTINGS = ("opset_version", "custom_translation_table", "optimize")


@dataclass(frozen=True)
class Trial:
    """The user's export, or one with something changed."""

    model: torch.nn.Module
    arguments: Arguments
    dynamic_shapes: Any
    exporter: Exporter
    options: Options
    repeated_layers: list[ModuleCall]
    strict: bool = False


def is_right(trial: Trial) -> bool:
    """Raises if the export does."""
    settings = {k: v for k, v in trial.exporter.settings.items() if k in _KEPT_SETTINGS}
    args, kwargs = trial.arguments
    # torch.onnx.export would take a last dict for the keywords.
    args = (*args, {}) if args and isinstance(args[-1], dict) and not kwargs else args
    exporter = Exporter({**settings, "kwargs": kwargs, "dynamic_shapes": trial.dynamic_shapes})
    exporter.registry = trial.exporter.registry
    subject = Subject(trial.model, args, exporter)
    # The exporter's second strategy is slow, and the user's export has tried it.
    with mock.patch.object(compat, "CAPTURE_STRATEGIES", compat.CAPTURE_STRATEGIES[:1]):
        if trial.repeated_layers:  # Most ideas fail, and do so on one layer too.
            with skipped(trial.repeated_layers):
                exporter.decompose(_captured(trial, subject))
        captured = _captured(trial, subject)
    with graphs_of_export(lambda graphs: None) as graphs:
        exported = torch.onnx.export(captured, verbose=False, **settings)
    assert exported is not None and exported.exported_program is not None

    options = _with_all_probes(trial.options)
    record = RunRecord("trial", options)
    with Worker(options.runtime, options.runtime_settings) as worker, torch.no_grad():
        record.runtime = worker.describe()
        program = Program(graphs.decomposed or exported.exported_program)
        host = Host(worker, program, options.timeout * TIMES_NODE_TIMEOUT)
        route = DynamoRoute(exporter, host, lambda: captured, lambda: host.save(exported.model))
        check_export(subject, route, worker, record, explains=False)
    return _passes(record.report())


def is_right_when_traced(
    trial: Trial,
    declared: Mapping[tuple[int, int | None], DeclaredDim],
    reading_values: Sequence[Location | None],
) -> bool:
    """A trace keeps what the lines ``reading_values`` saw, though few inputs may show that."""
    args, kwargs = trial.arguments
    if (names := as_traced_export(trial.model, trial.arguments, declared)) is None:
        return False
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "traced.onnx")
        with _refusing(reading_values):
            torch.onnx.export(
                trial.model,
                args,
                path,
                kwargs=kwargs,
                dynamo=False,
                opset_version=trial.exporter.settings.get("opset_version"),
                **names,
            )
        request = FileCheck(trial.model, args, kwargs, path, "trial", traced=True)
        return _passes(check_file(request, _with_all_probes(trial.options), no_progress))


@contextlib.contextmanager
def _refusing(lines: Sequence[Location | None]) -> Iterator[None]:
    """The tracer warns of each value that it makes a constant. On these lines, that raises."""

    def refuse(message: Any, category: type[Warning], *where: Any) -> None:
        if category is torch.jit.TracerWarning and source.own_line(source.live_stack()) in lines:
            raise RuntimeError(f"the trace would keep the example's values: {message}")

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = refuse  # type: ignore[assignment]
        yield


def _captured(trial: Trial, subject: Subject) -> torch.export.ExportedProgram:
    capture = subject.exporter.capture_strictly if trial.strict else subject.exporter.capture
    return capture(subject.model, subject.args)


def _with_all_probes(options: Options) -> Options:
    probes = tuple(dict.fromkeys([*options.probes, *DEFAULT_PROBES]))
    return replace(options, probes=probes, reproductions=False, fail_on="error", min_coverage=0)


def _passes(report: Report) -> bool:
    whole = report.runs[0].whole_model
    return report.ok and whole is not None and whole.verdict == "pass"
