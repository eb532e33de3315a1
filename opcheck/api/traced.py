"""TorchScript exports (``dynamo=False``): export as asked, and compare the file."""

import io
import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from msgspec import structs

from opcheck.api.comparing import report_from_apart
from opcheck.api.targets import Target
from opcheck.checks.file.request import FileCheck
from opcheck.config.options import Options
from opcheck.report import Report, joined
from opcheck.runtimes import registry

_FELL_BACK = "The export failed and fell back to TorchScript, whose file was checked."


class TracedExport:
    """With the flag on, this stands for the None that a TorchScript export returns."""


def is_traced(target: Target) -> bool:
    import torch

    is_captured = isinstance(target.model, torch.export.ExportedProgram | torch.onnx.ONNXProgram)
    return not target.export_kwargs.get("dynamo", True) and not is_captured


def check_traced(target: Target, *each_runtime: Options) -> Report:
    """Export apart from this process, and compare."""
    f = target.export_kwargs.get("f")
    with tempfile.TemporaryDirectory(prefix="opcheck-") as folder:
        path = Path(f) if isinstance(f, str | os.PathLike) else Path(folder, "model.onnx")
        reports = [_report(target, options, path, exports=True) for options in each_runtime]
    return joined(reports)


def export_and_compare(
    target: Target, options: Options, export: Callable[[], Any]
) -> tuple[Any, Report]:
    """What the user's own export returned or raised, and the report."""
    from opcheck.isolation.apart import exporting

    registry.require_known(options.runtime)
    try:
        with exporting:
            outcome = export()
    except Exception as error:
        outcome = error
    f = target.export_kwargs.get("f")
    with tempfile.TemporaryDirectory(prefix="opcheck-") as folder:
        path, is_there = Path(folder, "model.onnx"), not isinstance(outcome, Exception)
        if is_there and isinstance(f, io.BytesIO):
            path.write_bytes(f.getvalue())
        elif is_there and isinstance(f, str | os.PathLike) and os.path.isfile(f):
            path = Path(f)
        else:
            # An open file cannot be read back, and an error is explained by meeting it again.
            is_there = False
        return outcome, _report(target, options, path, exports=not is_there)


def fell_back(outcome: Any) -> bool:
    """Up to torch 2.10, ``fallback=True`` answers a failed export with a TorchScript one."""
    return getattr(outcome, "exported_program", True) is None


def compare_fallback(target: Target, each_runtime: Sequence[Options]) -> Report:
    target = replace(target, export_kwargs={**target.export_kwargs, "dynamo": False})
    path = Path(target.export_kwargs["f"])
    report = joined([_report(target, options, path, exports=False) for options in each_runtime])
    runs = (structs.replace(run, caveats=(_FELL_BACK, *run.caveats)) for run in report.runs)
    return Report(tuple(runs))


def _report(target: Target, options: Options, path: Path, exports: bool) -> Report:
    from opcheck.checks.file.torchscript import check_traced_export

    settings = {key: value for key, value in target.export_kwargs.items() if key != "f"}
    arguments = target.args, settings.get("kwargs")
    request = FileCheck(target.model, *arguments, path, str(target.name), target.origin)
    report = report_from_apart(
        check_traced_export, replace(request, traced=True), options, settings, exports
    )
    return Report(tuple(structs.replace(run, file="") for run in report.runs))
