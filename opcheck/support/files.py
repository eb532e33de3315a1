"""Writing output files so that a reader, or a crash, never sees half of one."""

import os
import tempfile
import uuid
from pathlib import Path

from opcheck.support.errors import InputError


def write_atomically(path: Path, content: bytes) -> None:
    if path.exists() and not path.is_file() and not path.is_dir():
        # Renaming over a device or a pipe, such as /dev/null, would replace it.
        path.write_bytes(content)
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.write_bytes(content)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def require_writable(path: Path) -> None:
    """Refuse an output path now, rather than after the long work. Creates nothing."""
    try:
        if path.is_dir():
            raise InputError(f"Cannot write {path}: it is a folder.")
        if path.exists() and not path.is_file():
            return
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error
