"""The ways in from Python. Torch is imported on first use, since that takes seconds."""

import contextlib
import functools
import inspect
import io
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from opcheck.api import comparing, listeners, traced
from opcheck.api.inputs import with_own_arguments
from opcheck.api.line_edits import with_line_edits
from opcheck.api.mending import fix_session
from opcheck.api.targets import Target
from opcheck.baselines.known_failures import suppressed
from opcheck.config import project
from opcheck.config.options import Options, require_options
from opcheck.report import Report
from opcheck.runtimes.registry import OPENVINO_FX
from opcheck.support.clashes import require_apart
from opcheck.support.errors import InputError, unknown
from opcheck.support.progress import OnProgress


def export(
    model: Any,
    args: Any = (),
    f: str | os.PathLike[str] | io.BytesIO | None = None,
    *,
    op_level_debug: bool | Options = False,
    **export_kwargs: Any,
) -> Any:
    """``torch.onnx.export``, with its arguments, its result and its exceptions.

    With ``op_level_debug``, the export is also checked, a summary is printed and a log is written.
    The result gets ``diagnostics`` (a ``Report``, or None without the flag) and
    ``save_diagnostics(path)``. An exception from the export gets ``diagnostics`` too.
    """
    import torch

    settings = {"f": f, **export_kwargs}
    if require_flag(op_level_debug) is False:
        program = torch.onnx.export(model, args, **settings)
        # Inside watch(), it was checked all the same.
        return _with_diagnostics(program, getattr(program, "diagnostics", None))

    own = project.nearest()
    options = own.options(op_level_debug if isinstance(op_level_debug, Options) else None)
    outcome, report = checked_export(torch.onnx.export, model, args, settings, options, own)
    publish(report, Path(options.log or default_log(report.runs[0].model)))
    if isinstance(outcome, Exception):
        raise outcome
    return _with_diagnostics(traced.TracedExport(), report) if outcome is None else outcome


def check(
    model: Any,
    args: Any = (),
    *,
    kwargs: dict[str, Any] | None = None,
    options: Options | None = None,
    **export_kwargs: Any,
) -> Report:
    """Export a module or an ``ExportedProgram``, or take an ``ONNXProgram``, and check it.

    Given the path of an ONNX file, it holds the runtime against plain ONNX Runtime on that file.
    A failed export is a result, not an exception. Nothing is written until ``Report.save``.
    """
    target = Target(model, args, {"kwargs": kwargs, **export_kwargs})
    return check_with_settings(target, options, project.nearest())


def check_with_settings(target: Target, options: Options | None, own: project.Settings) -> Report:
    report = check_target(target, own.options(require_options(options)))
    return suppressed(report, own)


def check_target(target: Target, *each_runtime: Options) -> Report:
    """Export once, apart from this process, and check with each of the options."""
    from opcheck.api.session import own_error_report
    from opcheck.isolation.apart import run_apart
    from opcheck.isolation.helper import NotPortable
    from opcheck.reporting.progress_bar import progress_bar

    if _names_a_file(target.model):
        return comparing.compare_target(target, target.model, *each_runtime)
    target = completed(usable(target))
    if traced.is_traced(target):
        return traced.check_traced(target, *each_runtime)
    with listeners.checking(), progress_bar() as progress:
        try:
            with contextlib.suppress(NotPortable):
                work = _export_and_check, target, each_runtime
                report: Report = run_apart(*work, progress=progress, same_thread=True)
                return report
            return _export_and_check(target, each_runtime, progress)
        except InputError:
            raise
        except Exception as error:
            return own_error_report(target, each_runtime, error)


def _names_a_file(model: Any) -> bool:
    """Any other text is more likely a model's name, given by mistake."""
    is_text = isinstance(model, str)
    return isinstance(model, os.PathLike) or (is_text and any(map(model.count, "./\\")))


def _export_and_check(
    target: Target, each_runtime: Sequence[Options], progress: OnProgress
) -> Report:
    import torch

    from opcheck.api.session import export_and_check
    from opcheck.exporter.kernel_cache import forget_recurrent_kernels

    def export() -> Any:
        progress("Exporting", 0, None)
        forget_recurrent_kernels()
        settings = {**target.export_kwargs, "verbose": False}
        return torch.onnx.export(target.model, target.args, **settings)

    is_exported = isinstance(target.model, torch.onnx.ONNXProgram)
    needs_onnx = any(options.runtime != OPENVINO_FX for options in each_runtime)
    chosen = export if needs_onnx and not is_exported else None
    return export_and_check(target, each_runtime, chosen, progress)[1]


def checked_export(
    run_export: Callable[..., Any],
    model: Any,
    args: Any,
    settings: dict[str, Any],
    options: Options,
    own: project.Settings,
) -> tuple[Any, Report]:
    """What the export returned or raised, with ``diagnostics`` on it, and the report."""
    from opcheck.api.session import export_and_check
    from opcheck.reporting.progress_bar import progress_bar

    require_apart([options.log], models=[settings.get("f")])
    target = completed(Target(model, args, settings))
    export = functools.partial(run_export, model, target.args, **target.export_kwargs)
    with listeners.checking():
        if traced.is_traced(target):
            outcome, report = traced.export_and_compare(target, options, export)
        else:
            with progress_bar() as progress:
                outcome, report = export_and_check(target, [options], export, progress)
    if options.fix:
        outcome, report = fix_session.mend_export(target, options, own, outcome, report)
    report = suppressed(with_line_edits(report), own)
    for listener in listeners.listeners:
        listener(report)
    for follower in listeners.followers:
        follower(target, outcome, report)
    return _with_diagnostics(outcome, report), report


def publish(report: Report, log: Path) -> None:
    """Save the log and print the summary. Neither may cost the user their export."""
    from opcheck.reporting import terminal

    saved: Path | None = log
    try:
        report.save(log)
    except OSError as error:
        saved = None
        warnings.warn(f"opcheck cannot write {log}: {error.strerror}.", stacklevel=3)
    with contextlib.suppress(OSError, UnicodeError):
        terminal.print_summary(report.runs, saved, stderr=True)


def default_log(name: str) -> Path:
    return Path("reports", f"{name}.sarif")


def require_flag(flag: object) -> bool | Options:
    if not isinstance(flag, bool | Options):
        raise InputError(f"op_level_debug must be a bool or an Options, not {flag!r}.")
    return flag


def require_good_input(report: Report) -> Report:
    for run in report.runs:
        if run.input_error:
            raise InputError(run.input_error)
    return report


def completed(target: Target) -> Target:
    """With its inputs, its name and its origin, which may be a line of the caller's."""
    from opcheck.fx.source import origin_of

    target = with_own_arguments(target)
    model = getattr(target.model, "exported_program", target.model)
    name = type(model).__name__
    if isinstance(file := target.export_kwargs.get("f"), str | os.PathLike):
        name = Path(os.fsdecode(file)).stem
    return replace(target, name=target.name or name, origin=origin_of(model, target.origin))


def usable(target: Target) -> Target:
    import torch

    from opcheck.fx import tensors

    model, settings = target.model, dict(target.export_kwargs)
    args = tuple(target.args) if isinstance(target.args, list) else target.args
    _require_usable(model, args, settings)
    if isinstance(model, torch.onnx.ONNXProgram):
        settings = {"opset_version": model.model.opset_imports.get(""), **settings, "f": None}
        model = model.exported_program
    if not tensors.has_data([*model.parameters(), *model.buffers()]):
        # The optimizer reads weights, and there is no model to ship anyway.
        settings.setdefault("optimize", False)
    return replace(target, args=args, export_kwargs=settings)


def _with_diagnostics(outcome: Any, report: Report | None) -> Any:
    def save_diagnostics(path: str | os.PathLike[str]) -> None:
        if report is None:
            raise InputError("There are no diagnostics to save: export with op_level_debug=True.")
        report.save(path)

    if outcome is not None:
        outcome.diagnostics = report
    if outcome is not None and not isinstance(outcome, Exception):
        outcome.save_diagnostics = save_diagnostics
    return outcome


def _require_usable(model: Any, args: Any, settings: dict[str, Any]) -> None:
    import torch

    kinds = (torch.nn.Module, torch.export.ExportedProgram, torch.onnx.ONNXProgram)
    if not isinstance(model, kinds):
        raise InputError(
            "The model must be a torch.nn.Module, an ExportedProgram or an ONNXProgram, not"
            f" {type(model).__name__}."
        )
    if isinstance(model, torch.jit.ScriptModule) and settings.get("dynamo", True):
        raise InputError("A TorchScript module can be exported only with dynamo=False.")
    if isinstance(model, torch.onnx.ONNXProgram) and model.exported_program is None:
        raise InputError("This ONNXProgram has no exported_program to compare with.")
    if not isinstance(args, tuple | torch.Tensor):
        raise InputError(f"args must be a tuple of the model's inputs, not {type(args).__name__}.")
    known = inspect.signature(torch.onnx.export).parameters.keys() - {"model", "args"}
    for key in settings.keys() - known:
        raise unknown("export argument", key, known)
