"""A progress bar, shown on a terminal only."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

OnProgress = Callable[[str, int, int | None], None]
"""Takes the activity, the steps done, and the steps in all if they are known."""


def no_progress(activity: str, done: int, total: int | None) -> None:
    pass


@contextlib.contextmanager
def progress_bar() -> Iterator[OnProgress]:
    if not sys.stderr.isatty():
        yield no_progress
        return
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        # Bound now, because the exporter's chatter is silenced by swapping sys.stderr.
        console=Console(file=sys.stderr),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    current = ""

    def update(activity: str, done: int, total: int | None) -> None:
        nonlocal current
        if activity != current:
            current = activity
            for task in bar.task_ids:
                bar.remove_task(task)
            bar.add_task(activity, total=total)
        bar.update(bar.task_ids[0], completed=done)

    with bar:
        yield update
