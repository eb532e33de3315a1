"""The debug log: tracebacks of opcheck's own errors, and the time of each phase.

It is a file named in the environment, so that every process of a check appends to the same one,
and the user's own logging is left alone.
"""

import contextlib
import os
import time
import traceback
from collections.abc import Iterator

VARIABLE = "OPCHECK_DEBUG"


def note(text: str) -> None:
    if path := os.environ.get(VARIABLE):
        with contextlib.suppress(OSError), open(path, "a", errors="backslashreplace") as log:
            log.write(f"{time.strftime('%H:%M:%S')} [{os.getpid()}] {text.rstrip()}\n")


def note_error(doing: str, error: BaseException) -> None:
    note(f"error {doing}\n{''.join(traceback.format_exception(error))}")


@contextlib.contextmanager
def timed(phase: str) -> Iterator[None]:
    start, cpu = time.perf_counter(), time.process_time()
    try:
        yield
    finally:
        wall, cpu = time.perf_counter() - start, time.process_time() - cpu
        note(f"{phase}: {wall:.3f} s, {cpu:.3f} s of CPU")
