"""ONNX files that a script changes or derives after an export, compared with the model."""

import filecmp
import io
import os
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opcheck.api import listeners
from opcheck.api.launch import check_target
from opcheck.api.preparing import prepared
from opcheck.api.targets import Target
from opcheck.config.options import Options
from opcheck.report import Report
from opcheck.support.errors import InputError
from opcheck.support.progress import no_progress

if TYPE_CHECKING:
    from opcheck.onnx_graph.file import OnnxFile

_SAME_LIKENESS = 0.95
_MOST_RIVALS = 4

Stamp = tuple[int, int]
"""A file's size and the time of its last change, with its external data."""


@dataclass
class Exported:
    """One export, and what its model was then. The script may go on to change or drop that."""

    target: Target
    path: Path
    stamp: Stamp
    ends: frozenset[str]
    """The names of its inputs and outputs."""
    names: frozenset[str]
    """Of its values, many of which a derived file keeps."""
    snapshot: Any = field(default=None, repr=False)

    def compare(self, path: Path, options: Options) -> Report:
        target = self.target.against(path, path.name)
        if self.snapshot is None:
            return check_target(target, options)
        from opcheck.api.session import stopped_report

        try:
            report: Report = self.snapshot.call(_compare, path, options)
        except Exception as error:
            return stopped_report(target, [options], error)
        return report

    def release(self) -> None:
        if self.snapshot is not None:
            self.snapshot.__exit__()


def remembered(target: Target, outcome: object, spool: Path, keeps_model: bool) -> Exported | None:
    """Where the model cannot be kept, a copy of its export stands in for it."""
    from opcheck.exporter.steps import split_arguments
    from opcheck.fx import tensors
    from opcheck.isolation import apart
    from opcheck.isolation.snapshot import Snapshot
    from opcheck.onnx_graph.editing import Edit
    from opcheck.onnx_graph.file import OnnxFile

    if (path := _file_of(target, outcome, spool)) is None:
        return None
    target, file = prepared(target.against(path).with_settings(f=None)), OnnxFile(path)
    ends, names = _names(file)
    if keeps_model and apart.can_fork_with(target):
        del file
        with listeners.checking(), apart.exporting:
            snapshot = Snapshot(lambda: (target, ()))
        return Exported(target, path, _stamp(path), ends, names, snapshot)
    copy = Path(tempfile.mkdtemp(dir=spool), "export")
    Edit(file).save(copy)
    example = tensors.tensors_in(split_arguments(target.args, target.kwargs))
    # Keywords may be in any order, and then made-up inputs are safer.
    fits = len(example) == len(file.inputs) and not split_arguments(target.args, target.kwargs)[1]
    args = tuple(each.detach().cpu().clone() for each in example) if fits else ()
    return Exported(Target(copy, args, origin=target.origin), path, _stamp(path), ends, names)


def _file_of(target: Target, outcome: object, spool: Path) -> Path | None:
    """An export that went to no file gets one in the spool, since the script may save it later."""
    import torch

    f = target.export_kwargs.get("f")
    if isinstance(f, str | os.PathLike):
        return Path(f).absolute() if os.path.isfile(f) else None
    path = Path(tempfile.mkdtemp(dir=spool), "unsaved.onnx")
    if isinstance(outcome, torch.onnx.ONNXProgram):
        outcome.save(path)
    elif isinstance(f, io.BytesIO) and not isinstance(outcome, Exception):
        path.write_bytes(f.getvalue())
    return path if path.is_file() else None


def changed_files(written: Iterable[Path], exports: Sequence[Exported]) -> list[Path]:
    """A runtime writes its optimized model unseen by Python, mostly beside the export."""
    paths = dict.fromkeys([*(each.path for each in exports), *written])
    for path in (each.path for each in exports):
        beside = sorted(path.parent.glob("*.[oO][nN][nN][xX]"))
        paths.update((each, None) for each in beside if path.stem in each.stem)
    stamps = {each.stamp for each in exports}
    first = min((time for _, time in stamps), default=float("inf"))
    left = {path.resolve(): _stamp(path) for path in paths if path.is_file()}
    new = [path for path, stamp in left.items() if stamp not in stamps and stamp[1] >= first]
    intact = [each.path for each in exports if left.get(each.path.resolve()) == each.stamp]
    return [path for path in new if not any(_is_copy(path, export) for export in intact)]


def _is_copy(path: Path, export: Path) -> bool:
    return not _data_of(export).exists() and filecmp.cmp(path, export, shallow=False)


def compared(path: Path, exports: Sequence[Exported], options: Options) -> Report | None:
    """Against the export that it is most like. None if it fits none.

    Checkpoints of one model export alike, and then the nearest of them is taken.
    """
    from opcheck.onnx_graph.file import OnnxFile

    try:
        ends, names = _names(OnnxFile(path))
    except InputError:
        return exports[-1].compare(path, options)  # That says what is wrong with it.
    likeness = [
        (len(names & each.names) / len(names | each.names or [0]), number)
        for number, each in enumerate(exports)
        if ends <= each.ends
    ]
    if not likeness:
        # It may do more than the model on purpose, so a difference would prove nothing.
        report = exports[-1].compare(path, options)
        return report if report.ok else None
    most = max(likeness, default=(0.0, 0))[0]
    rivals = [exports[number] for share, number in likeness[::-1] if share >= _SAME_LIKENESS * most]
    rivals.sort(key=lambda each: each.path.stem not in path.stem)
    reports = []
    for each in rivals[:_MOST_RIVALS]:
        report = each.compare(path, options)
        reports += [report] if report.status != 2 else []
        if report.ok:
            return report
    return min(reports, key=_fail_count, default=None)


def _compare(target: Target, path: Path, options: Options) -> Report:
    from opcheck.checks.file.pipeline import check_file

    return check_file(target.against(path, path.name).file_check(), options, no_progress)


def _names(file: "OnnxFile") -> tuple[frozenset[str], frozenset[str]]:
    ends = frozenset([*file.input_names, *file.output_names])
    return ends, frozenset([*file.producers, *file.stored])


def _fail_count(report: Report) -> int:
    return sum(result.verdict == "fail" for result in report.results)


def _stamp(path: Path) -> Stamp:
    parts = [each.stat() for each in (path, _data_of(path)) if each.exists()]
    return sum(part.st_size for part in parts), max(part.st_mtime_ns for part in parts)


def _data_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")
