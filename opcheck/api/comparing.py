"""``opcheck.compare``, and the other ways in that end in the comparison of a file."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from opcheck.api import listeners
from opcheck.api.targets import Target
from opcheck.baselines.known_failures import suppressed
from opcheck.checks.file.request import FileCheck
from opcheck.config import project
from opcheck.config.options import Options, require_options
from opcheck.report import Report, joined
from opcheck.runtimes import registry
from opcheck.support.errors import InputError


def compare(
    reference: Any,
    args: Any,
    f: str | os.PathLike[str],
    kwargs: dict[str, Any] | None = None,
    options: Options | None = None,
) -> Report:
    """Check the ONNX file ``f``, whatever made it, and name the nodes at fault.

    The reference is a module, an ``ExportedProgram`` or the path of another ONNX file. For the
    last two, ``args`` may be empty. Nothing is written until ``Report.save``.
    """
    own = project.nearest()
    chosen = own.options(require_options(options))
    report = compare_target(Target(reference, args, {"kwargs": kwargs}), f, chosen)
    if error := report.runs[0].input_error:
        raise InputError(error)
    return suppressed(report, own)


def compare_target(target: Target, f: Any, *each_runtime: Options) -> Report:
    request = request_for(target, f)
    return joined([compare_file(request, options) for options in each_runtime])


def compare_file(request: FileCheck, options: Options) -> Report:
    from opcheck.checks.file.pipeline import check_file

    return report_from_apart(check_file, request, options)


def report_from_apart(
    work: Callable[..., Report], request: FileCheck, options: Options, *more: Any
) -> Report:
    """``work(request, options, *more, progress)``, outside this process."""
    from opcheck.checks.record import RunRecord
    from opcheck.isolation.apart import run_apart
    from opcheck.isolation.helper import NotPortable
    from opcheck.reporting.progress_bar import progress_bar

    registry.require_known(options.runtime)
    record = RunRecord(request.name, options, request.origin)
    with listeners.checking(), progress_bar() as progress, record.guard("checking the file"):
        try:
            report: Report = run_apart(work, request, options, *more, progress=progress)
        except NotPortable as error:
            text = f"Without fork, a file needs a reference that can be pickled: {error}"
            raise InputError(text) from None
        return report
    return record.report(file=str(request.path))


def request_for(target: Target, f: Any) -> FileCheck:
    import torch

    from opcheck.fx.source import origin_of

    if not isinstance(f, str | os.PathLike):
        raise InputError(f"The file must be given by its path, not as {type(f).__name__}.")
    reference, args, kwargs = target.model, target.args, target.export_kwargs.get("kwargs")
    if isinstance(reference, torch.onnx.ONNXProgram):
        reference = reference.exported_program
    if isinstance(reference, str | os.PathLike):
        reference = Path(reference)
    elif not isinstance(reference, torch.nn.Module | torch.export.ExportedProgram):
        raise InputError(
            "The reference must be a torch.nn.Module, an ExportedProgram or the path of an ONNX"
            f" file, not {type(reference).__name__}."
        )
    elif not isinstance(args := () if args is None else args, tuple | list | torch.Tensor):
        raise InputError(f"args must be a tuple of the model's inputs, not {type(args).__name__}.")
    if not isinstance(kwargs, dict | None):
        raise InputError(f"kwargs must be a dict, not {type(kwargs).__name__}.")
    origin = origin_of(reference, target.origin)
    return FileCheck(reference, args, kwargs, Path(f), Path(f).stem, origin)
