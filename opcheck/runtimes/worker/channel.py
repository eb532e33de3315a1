"""Messages between opcheck and its worker: a pipe for the pickle, a file for the arrays in it.

A pipe is slow for gigabytes, and containers often have only 64 MB of shared memory. The file is
written with ``write``, so a full disk is an ``OSError`` instead of a bus error.
"""

import errno
import io
import mmap
import pickle
from pathlib import Path
from typing import IO, Any

import numpy as np

_ALIGNMENT = 64
_SMALLEST_IN_FILE = 16 * 1024
_LARGEST_KEPT_MAPPED = 64 * 1024 * 1024


class _Pickler(pickle.Pickler):
    """NumPy 1, which a worker in another environment may have, cannot read NumPy 2's pickles."""

    def reducer_override(self, value: object) -> Any:
        if not isinstance(value, np.ndarray | np.generic):
            return NotImplemented
        array = np.require(value, requirements="C")
        if array.dtype.kind in "OUS":
            return np.array, (array.tolist(), array.dtype.str)
        content = pickle.PickleBuffer(array.reshape(-1).view(np.uint8).data)
        return _array, (content, array.dtype.name, array.shape)


def _array(content: Any, dtype: str, shape: tuple[int, ...]) -> Any:
    if dtype not in np.sctypeDict:
        import ml_dtypes  # noqa: F401  It teaches NumPy bfloat16 and the like.
    return np.frombuffer(content, dtype).reshape(shape)


class Sender:
    def __init__(self, pipe: IO[bytes], file: Path) -> None:
        self._pipe = pipe
        self._file = file.open("r+b")

    def send(self, message: object) -> None:
        spans: list[tuple[int, int]] = []

        def divert(buffer: pickle.PickleBuffer) -> bool:
            content = buffer.raw()
            if content.nbytes < _SMALLEST_IN_FILE:
                return True
            start = -(-spans[-1][1] // _ALIGNMENT) * _ALIGNMENT if spans else 0
            self._file.seek(start)
            self._file.write(content)
            spans.append((start, start + content.nbytes))
            return False

        _Pickler(body := io.BytesIO(), protocol=5, buffer_callback=divert).dump(message)
        self._file.flush()
        try:
            pickle.dump((body.getvalue(), spans), self._pipe, protocol=5)
            self._pipe.flush()
        except OSError as error:
            if error.errno == errno.EINVAL:  # What Windows says of a pipe with no reader.
                raise BrokenPipeError from error
            raise

    def close(self) -> None:
        self._file.close()


class Receiver:
    def __init__(self, pipe: IO[bytes], file: Path) -> None:
        self._pipe = pipe
        self._file = file
        self._view = memoryview(b"")

    def receive(self) -> Any:
        """The next message. Its arrays are overwritten by the one after it."""
        body, spans = pickle.load(self._pipe)
        view = self._view
        if spans and spans[-1][1] > len(view):
            with self._file.open("r+b") as file:
                view = memoryview(mmap.mmap(file.fileno(), spans[-1][1]))
            # Mapping costs a page fault per page, so a small mapping is worth keeping.
            if len(view) <= _LARGEST_KEPT_MAPPED:
                self._view = view
        return pickle.loads(body, buffers=[view[start:end] for start, end in spans])

    def close(self) -> None:
        """Windows removes no file that is still mapped."""
        self._view = memoryview(b"")
