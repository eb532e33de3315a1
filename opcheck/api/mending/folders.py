"""``fix`` for a model that needs several files. All are written, or none."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from msgspec import structs

from opcheck.api.mending import install
from opcheck.api.targets import Target
from opcheck.baselines.known_failures import suppressed
from opcheck.config import project
from opcheck.report import Report, joined
from opcheck.results.records import Run
from opcheck.support.errors import InputError
from opcheck.support.files import require_writable, write_atomically, writing


def fix_parts(
    parts: Sequence[Target],
    f: Any,
    own: project.Settings,
    fix_file: Callable[[Target, Path], Report],
) -> Report:
    """``f`` becomes a folder, which also gets the model's configuration unless it has one."""
    if not isinstance(f, str | os.PathLike) or (os.path.exists(f) and not os.path.isdir(f)):
        raise InputError(f"Cannot write {f}: this model has several files, and needs a folder.")
    folder, real = Path(f), Path(os.path.realpath(f))
    names = [f"{target.part.name}.onnx" for target in parts if target.part]
    for name in names:
        require_writable(folder / name)
    with install.scratch_beside(real / names[0]) as scratch:
        files = [scratch / str(number) / name for number, name in enumerate(names)]
        report = joined(reports := list(map(fix_file, parts, files)))
        # Partly mended files never take the place of others.
        may_write = suppressed(report, own).ok or not any((real / n).exists() for n in names)
        if is_written := may_write and all(map(Path.is_file, files)):
            for file in files:
                install.install(file, real / file.name)
            _add_configuration(parts[0], folder)

        def in_folder(run: Run, file: Path) -> Run:
            patch = run.mending.patch if run.mending and is_written else ""
            patch = patch and str(Path(patch).replace(folder / Path(patch).name))
            mending = run.mending and structs.replace(run.mending, written=is_written, patch=patch)
            return structs.replace(
                run, made_from=run.model, file=str(folder / file.name), mending=mending
            )

        own_files = [file for file, each in zip(files, reports, strict=True) for _ in each.runs]
        return Report(tuple(map(in_folder, report.runs, own_files)), report.attachments)


def _add_configuration(target: Target, folder: Path) -> None:
    for name, text in target.pretrained.configuration.items() if target.pretrained else ():
        if not (path := folder / name).exists():
            with writing(path):
                write_atomically(path, text.encode())
