"""The one way from a target to a report: out of the user's process, and back.

Torch is imported on first use, since that takes seconds.
"""

import io
import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

from opcheck.api import listeners
from opcheck.api.preparing import prepared
from opcheck.api.targets import Target
from opcheck.config.options import Options
from opcheck.report import Report, joined, with_caveat, with_fields
from opcheck.runtimes import registry
from opcheck.support.errors import InputError
from opcheck.support.progress import OnProgress

_FELL_BACK = "The export failed and fell back to TorchScript, whose file was checked."

Made = TypeVar("Made")


def check_target(target: Target, *each_runtime: Options) -> Report:
    """Check the target's file, or else export it once and check that, with each of the options."""
    reports, parts = [], target.parts()
    for part in parts:
        own = [part.own_options(each, bool(parts[1:] or each_runtime[1:])) for each in each_runtime]
        report = _check(prepared(part), own)
        reports.append(with_caveat(report, part.part.caveat if part.part else ""))
    return joined(reports)


def _check(target: Target, each_runtime: Sequence[Options]) -> Report:
    if target.file:
        from opcheck.checks.file.folders import check_files
        from opcheck.repro.file_scripts import add_file_reproductions

        work = partial(check_files, target.file_check(), reproduce=add_file_reproductions)
        return joined([launch(partial(work, each), target, each) for each in each_runtime])
    if target.is_traced:
        return check_traced(target, *each_runtime)
    return launch(partial(_export, target, each_runtime), target, *each_runtime, exports=True)


def launch(
    work: Callable[[Any], Made],
    target: Target,
    *each_runtime: Options,
    exports: bool = False,
    may_stop: bool = True,
) -> Made | Report:
    """What ``work(link)`` gives in a process of its own, or else a report of why it gave nothing.

    Work that ``exports`` guards the process that it runs in, so the user's will do if need be.
    Work that ``may_stop`` is asked to finish with what it has, if Ctrl-C comes amid the inputs.
    """
    from opcheck.api.session import stopped_report
    from opcheck.isolation.apart import last_word, start_apart
    from opcheck.isolation.helper import NotPortable
    from opcheck.reporting.progress_bar import progress_bar

    for options in each_runtime:
        registry.require_known(options.runtime)
    with listeners.checking(), progress_bar() as progress:
        try:
            try:
                with start_apart(work, target, _slow_imports(target), same_thread=exports) as child:
                    return cast(Made, last_word(child.link, progress, may_stop))
            except NotPortable as error:
                if not exports:
                    refusal = InputError(f"Without fork, the model has to be pickled: {error}")
                    return stopped_report(target, each_runtime, refusal)
            return work(progress)
        except InputError:
            raise
        except Exception as error:
            return stopped_report(target, each_runtime, error)


def _slow_imports(target: Target) -> Sequence[str]:
    from opcheck.isolation import apart

    if target.file is None:
        return *apart.FOR_EXPORTS, "opcheck.api.child.checker"
    return () if isinstance(target.model, Path) else apart.FOR_MODULES


def check_beside(
    export: Callable[[], Any] | None,
    target: Target,
    each_runtime: Sequence[Options],
    progress: OnProgress,
) -> tuple[Any, Report]:
    """Run the export in this process. Gives what it returned or raised, and the report."""
    from opcheck.api import session

    if export and target.is_traced:
        registry.require_known(each_runtime[0].runtime)
        outcome = session.outcome_of(export)
        is_written = not isinstance(outcome, Exception)
        return outcome, check_traced(target, *each_runtime, is_written=is_written)
    outcome, report = session.export_and_check(target, each_runtime, export, progress)
    if report is None:
        target = target.with_settings(dynamo=False)
        report = with_caveat(check_traced(target, *each_runtime, is_written=True), _FELL_BACK)
    return outcome, report


def check_traced(target: Target, *each_runtime: Options, is_written: bool = False) -> Report:
    """A TorchScript export has no graph to go by, so its file is compared."""
    from opcheck.checks.file.torchscript import check_traced_export
    from opcheck.repro.file_scripts import add_file_reproductions

    settings = dict(target.export_kwargs)
    f = settings.pop("f", None)
    with tempfile.TemporaryDirectory(prefix="opcheck-") as folder:
        path = Path(folder, "model.onnx")
        if isinstance(f, str | os.PathLike) and (os.path.isfile(f) or not is_written):
            path = Path(f)
        elif is_written and isinstance(f, io.BytesIO):
            path.write_bytes(f.getvalue())
        # An open file cannot be read back, so the export is repeated.
        exports = not (is_written and path.is_file())
        request = replace(target, file=path).file_check(traced=True)
        work = partial(check_traced_export, request, reproduce=add_file_reproductions)
        reports = [
            launch(partial(work, each, settings, exports), target, each) for each in each_runtime
        ]
    return with_fields(joined(reports), file="")


def require_good_input(report: Report) -> Report:
    for run in report.runs:
        if run.input_error:
            raise InputError(run.input_error)
    return report


def _export(target: Target, each_runtime: Sequence[Options], progress: OnProgress) -> Report:
    import torch

    from opcheck.exporter.kernel_cache import forget_recurrent_kernels

    def export() -> Any:
        progress("Exporting", 0, None)
        forget_recurrent_kernels()
        settings = {**target.export_kwargs, "verbose": False}
        return torch.onnx.export(target.model, target.args, **settings)

    is_exported = isinstance(target.model, torch.onnx.ONNXProgram)
    needs_onnx = any(options.runtime != registry.OPENVINO_FX for options in each_runtime)
    chosen = export if needs_onnx and not is_exported else None
    return check_beside(chosen, target, each_runtime, progress)[1]
