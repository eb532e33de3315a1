"""What a file costs: its run time and its size."""

import time
from collections.abc import Callable
from pathlib import Path

_MOST_RUNS = 15
_ENOUGH_SECONDS = 0.3


def seconds_of(run: Callable[[], bool]) -> float | None:
    """The fastest of some runs, after one that loads the file. None if it does not run."""
    if not run():
        return None
    times: list[float] = []
    while len(times) < _MOST_RUNS and sum(times) < _ENOUGH_SECONDS:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


def size_of(file: Path) -> int:
    """With its external data, for a file that is alone in its folder."""
    return sum(each.stat().st_size for each in file.parent.iterdir())
