"""``opcheck.export``: the user's own export, with the checks beside it."""

import contextlib
import functools
import io
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from opcheck.api import listeners
from opcheck.api.launch import check_beside
from opcheck.api.line_edits import with_line_edits
from opcheck.api.mending import fix_session
from opcheck.api.preparing import completed
from opcheck.api.targets import Target, TracedExport
from opcheck.baselines.known_failures import suppressed
from opcheck.config import project
from opcheck.config.options import Options
from opcheck.report import Report, default_log
from opcheck.support.clashes import require_apart
from opcheck.support.errors import InputError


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
    return _with_diagnostics(TracedExport(), report) if outcome is None else outcome


def checked_export(
    run_export: Callable[..., Any],
    model: Any,
    args: Any,
    settings: dict[str, Any],
    options: Options,
    own: project.Settings,
) -> tuple[Any, Report]:
    """What the export returned or raised, with ``diagnostics`` on it, and the report."""
    from opcheck.reporting.progress_bar import progress_bar

    require_apart([options.log], models=[settings.get("f")])
    target = completed(Target(model, args, settings))
    options = target.own_options(options, is_reread=options.fix)
    export = functools.partial(run_export, model, target.args, **target.export_kwargs)
    with listeners.checking(), progress_bar() as progress:
        outcome, report = check_beside(export, target, [options], progress)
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


def require_flag(flag: object) -> bool | Options:
    if not isinstance(flag, bool | Options):
        raise InputError(f"op_level_debug must be a bool or an Options, not {flag!r}.")
    return flag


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
