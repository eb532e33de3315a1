"""The side of ``fix`` in the user's process: it starts the search, and delivers its file."""

import io
import os
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import structs

from opcheck.api.launch import check_target, launch, require_good_input
from opcheck.api.mending import folders, install
from opcheck.api.preparing import prepared
from opcheck.api.targets import Target, TracedExport
from opcheck.baselines.known_failures import suppressed
from opcheck.config import project
from opcheck.config.options import Options
from opcheck.report import Report, joined, with_caveat, with_fields
from opcheck.results.mending import Mending
from opcheck.runtimes import registry
from opcheck.support.clashes import require_apart
from opcheck.support.errors import InputError
from opcheck.support.files import require_writable, write_atomically, writing

if TYPE_CHECKING:
    from opcheck.mend.exports import Outcome


def fix_target(
    target: Target,
    f: Any,
    options: Options,
    own: project.Settings,
    source: Any = None,
    also: Sequence[Options] = (),
) -> Report:
    """Write ``f``: the mended source, or else the mended export. ``also`` are further runtimes."""
    if source is None:
        target, *more = target.parts()
        if more:
            return folders.fix_parts(
                [target, *more], f, own, partial(fix_target, options=options, own=own, also=also)
            )
    options = target.own_options(options, is_reread=True)
    also = [replace(each, inputs=options.inputs) for each in also]
    destination = destination_of(f, source, target.model)
    if source is not None:
        target = target.against(source, Path(f).stem)
    elif isinstance(target.model, str | os.PathLike):
        raise InputError(
            f"{target.model} is only the reference. Name the file to mend with"
            " --from FILE.onnx, or source= in Python."
        )
    target = prepared(target.with_settings(f=f))
    with install.scratch_beside(destination) as scratch:
        report, file = mended(target, options, scratch / destination.name, also)
        if file and also:
            report = _on_each(report, target.against(file, report.runs[0].model), [options, *also])
        report = with_fields(require_good_input(report), made_from=target.description)
        report = with_caveat(report, target.part.caveat if target.part else "")
        return delivered(report, file, Path(f), options, own)


def mend_export(
    target: Target, options: Options, own: project.Settings, outcome: Any, report: Report
) -> tuple[Any, Report]:
    """After a checked export: its outcome and its report, or those of the mended export."""
    import onnx_ir as ir
    import torch

    if report.status == 2 or not any(result.verdict == "fail" for result in report.results):
        return outcome, report
    f = target.export_kwargs.get("f")
    try:
        if not isinstance(f, str | os.PathLike | io.BytesIO | None):
            raise InputError("it went to an open file, which cannot be written again.")
        destination = destination_of(f) if isinstance(f, str | os.PathLike) else None
        with install.scratch_beside(destination) as scratch:
            name = destination.name if destination else "model.onnx"
            after, file = mended(target, options, scratch / name)
            if file and suppressed(after, own).ok:
                model = ir.external_data.load_to_model(ir.load(file))
                if isinstance(f, io.BytesIO):
                    f.seek(0)
                    f.truncate(f.write(ir.to_proto(model).SerializeToString()))
                program = torch.onnx.ONNXProgram(model, getattr(outcome, "exported_program", None))
                outcome = TracedExport() if target.is_traced else program
            elif not (file and destination and options.keep_partial_fix):
                # The script's own export stands, so the report has to be about that one.
                return outcome, _with_mending(report, _without_changes(after))
            if destination:
                return outcome, delivered(after, file, Path(str(f)), options, own)
            return outcome, _with_mending(after, written=True)
    except InputError as error:
        warnings.warn(f"opcheck cannot mend this export: {error}", stacklevel=4)
        return outcome, report


def mended(target: Target, options: Options, file: Path, also: Sequence[Options] = ()) -> "Outcome":
    """Writes only under the file's folder, and in that only files of its name."""
    options, *also = map(with_example, (options, *also))
    if target.file:
        from opcheck.mend.files import mend_file

        report = launch(
            partial(mend_file, target.file_check(), options, file, also=also),
            target,
            options,
            may_stop=False,
        )
        return report, file if file.is_file() else None
    for each in (options, *also):
        _require_mendable(target, each)
    portable = target.with_settings(f=None)

    def work(link: Any) -> "Outcome":
        from opcheck.api.child.mender import mend

        return mend(portable, options, file, link, also)

    outcome = launch(work, portable, options, may_stop=False)
    if isinstance(outcome, Report):
        return require_good_input(outcome), None
    # The search adds the sizes that failed to its inputs, and those are no sample of any data.
    report, written = outcome
    return report if options.has_inputs else with_fields(report, agreement=None), written


def _on_each(report: Report, written: Target, each_runtime: Sequence[Options]) -> Report:
    """The search reports on one runtime. The very same file is compared on the others."""
    others = [with_example(each) for each in each_runtime if each.runtime != report.runs[0].runtime]
    return joined([report, check_target(written, *others)])


def with_example(options: Options) -> Options:
    """A file counts as right only if it has run."""
    return replace(options, probes=tuple(dict.fromkeys(["example", *options.probes])))


def delivered(
    report: Report, file: Path | None, f: Path, options: Options, own: project.Settings
) -> Report:
    is_right = suppressed(report, own).ok
    if file is None or not (is_right or options.keep_partial_fix):
        return _with_mending(report, file=str(f))
    f = f if is_right else install.free_name(f)
    install.install(file, Path(os.path.realpath(f)))
    return _with_mending(report, _with_patch(report, f), str(f), written=True)


def _with_patch(report: Report, f: Path) -> Mending | None:
    mending = report.runs[0].mending
    if mending and any(change.edits for change in mending.changes):
        from opcheck.mend.rewrites.diffs import patch_of

        if patch := patch_of(mending.changes):
            with writing(path := f.with_name(f"{f.name}.patch")):
                write_atomically(path, patch)
            return structs.replace(mending, patch=str(path))
    return mending


def _with_mending(
    report: Report, mending: Mending | None = None, file: str = "", written: bool = False
) -> Report:
    run, *others = (structs.replace(each, file=file) for each in report.runs)
    others = [structs.replace(each, mending=None if written else Mending()) for each in others]
    mending = structs.replace(mending or run.mending or Mending(), written=written)
    return Report((structs.replace(run, mending=mending), *others), report.attachments)


def _without_changes(report: Report) -> Mending:
    mending = report.runs[0].mending or Mending()
    return Mending(unmended=mending.unmended, timed_out=mending.timed_out)


def destination_of(f: Any, source: Any = None, reference: Any = None) -> Path:
    import onnx

    for name, path in (("f", f), ("source", "" if source is None else source)):
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"{name} must be the path of an ONNX file, not {type(path).__name__}.")
    destination = Path(os.path.realpath(f))
    require_writable(destination)
    require_apart(models=[f], inputs=[source, reference])
    form = onnx.serialization.registry.get_format_from_file_extension(destination.suffix)
    if form not in (None, "protobuf") or destination.suffix in (".py", ".pt2"):
        raise InputError(f"Cannot write {f}: fix writes a binary ONNX file. Name it *.onnx.")
    if destination.exists() and not destination.is_file():
        raise InputError(f"Cannot write {f}: it is not a regular file.")
    return destination


def _require_mendable(target: Target, options: Options) -> None:
    import torch

    from opcheck.fx import tensors

    registry.require_known(options.runtime)
    if options.runtime == registry.OPENVINO_FX:
        raise InputError(f"fix writes an ONNX file, and {registry.OPENVINO_FX} reads none.")
    if not isinstance(target.model, torch.nn.Module | torch.export.ExportedProgram):
        kind = type(target.model).__name__
        raise InputError(f"fix exports a torch.nn.Module or an ExportedProgram, not {kind}.")
    if not tensors.has_data([*target.model.parameters(), *target.model.buffers(), target.args]):
        raise InputError("fix has to run the file, so it needs real weights and real inputs.")
    if not target.export_kwargs.get("export_params", True):
        raise InputError("fix has to run the file, so it needs export_params=True.")
