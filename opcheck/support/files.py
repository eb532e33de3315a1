"""Writing output files so that a reader, or a crash, never sees half of one."""

import contextlib
import os
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

from opcheck.support.errors import InputError


def write_atomically(path: Path, content: bytes) -> None:
    if path.exists() and not path.is_file() and not path.is_dir():
        # Renaming over a device or a pipe, such as /dev/null, would replace it.
        path.write_bytes(content)
        return
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.write_bytes(content)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns the system's refusal into bad input."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error


def require_writable(path: Path) -> None:
    """Refuse an output path now, rather than after the long work. Creates nothing."""
    with writing(path):
        if path.is_dir():
            raise InputError(f"Cannot write {path}: it is a folder.")
        if path.exists() and not path.is_file():
            return
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        tempfile.TemporaryFile(dir=folder).close()


def read_within(path: Path, most_megabytes: int) -> bytearray:
    """A file's content. A larger one is refused, unread if its size is known."""
    most, content = most_megabytes * 10**6, bytearray()
    try:
        with path.open("rb") as stream:
            size = os.fstat(stream.fileno()).st_size
            while max(size, len(content)) <= most:
                if not (chunk := stream.read(1 << 20)):
                    return content
                content += chunk
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    raise InputError(f"{path} passes the limit of {most_megabytes} MB. Is it the right file?")
