"""A progress bar, shown on a terminal only."""

import contextlib
import shutil
import sys
import time
from collections.abc import Iterator

from opcheck.reporting.ansi import is_terminal, printable
from opcheck.support.progress import STOPPABLE, OnProgress, no_progress

_BAR_WIDTH = 20
_REDRAW_SECONDS = 0.1


@contextlib.contextmanager
def progress_bar() -> Iterator[OnProgress]:
    # Bound now, because the exporter's chatter is silenced by swapping sys.stderr.
    stream = sys.stderr
    if not is_terminal(stream):
        yield no_progress
        return
    started = drawn_at = time.monotonic()
    current, width = "", 0

    def draw(text: str) -> None:
        nonlocal width
        text = text[: shutil.get_terminal_size().columns - 1]
        with contextlib.suppress(OSError, ValueError):
            print(f"\r{text:{width}}\r", end="", file=stream, flush=True)
        width = len(text)

    def update(activity: str, done: int, total: int | None) -> None:
        nonlocal current, drawn_at
        now = time.monotonic()
        if activity == current and now - drawn_at < _REDRAW_SECONDS:
            return
        current, drawn_at = activity, now
        if total:
            bar = "#" * (_BAR_WIDTH * min(done, total) // total)
            draw(f"{printable(activity)} [{bar:{_BAR_WIDTH}}] {done}/{total} {now - started:.0f} s")
        else:
            draw(f"{printable(activity)}..." + (f" {done:,}" if activity == STOPPABLE else ""))

    try:
        yield update
    finally:
        draw("")
