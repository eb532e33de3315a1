"""Moving a finished file, with its external data, to where the user wants it."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from opcheck.support.files import writing


@contextlib.contextmanager
def scratch_beside(destination: Path | None) -> Iterator[Path]:
    """A folder on the destination's file system, so that the last step is a rename."""
    home = destination and next(each for each in destination.parents if each.is_dir())
    with tempfile.TemporaryDirectory(prefix=".opcheck-", dir=home) as folder:
        yield Path(folder)


def install(file: Path, destination: Path) -> None:
    """The file is alone in its folder. If a step fails, what was at the destination is put back."""
    with writing(destination):
        if file.name != destination.name:
            file = _renamed(file, destination.name)
        parts = sorted(file.parent.iterdir(), key=lambda part: part == file)
        destination.parent.mkdir(parents=True, exist_ok=True)
        old = Path(tempfile.mkdtemp(dir=file.parent))
        with contextlib.ExitStack() as undo:
            for part in parts:
                target = destination.with_name(part.name)
                if part != file and target.is_file():
                    os.replace(target, old / part.name)
                    undo.callback(os.replace, old / part.name, target)
                os.replace(part, target)
            undo.pop_all()


def free_name(destination: Path) -> Path:
    """The destination, or a name beside it, at which neither a file nor its data exists."""
    stem, suffix = destination.stem, destination.suffix
    name, count = destination, 0
    while name.exists() or name.with_name(f"{name.name}.data").exists():
        count += 1
        name = destination.with_name(f"{stem}.partial{count if count > 1 else ''}{suffix}")
    return name


def _renamed(file: Path, name: str) -> Path:
    """A file names its external data, so that has to be written again."""
    from opcheck.onnx_graph import storage

    has_data = len(list(file.parent.iterdir())) > 1
    (folder := file.parent / "renamed").mkdir()
    storage.save(storage.load(file), folder / name, external=has_data)
    return folder / name
