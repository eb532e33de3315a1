"""What a file costs: its run time, its size and its nodes."""

import time
from collections.abc import Callable
from pathlib import Path

from opcheck.onnx_graph import storage

_ENOUGH_SECONDS = 0.15


def seconds_of(run: Callable[[], bool], most_runs: int = 15) -> float | None:
    """The fastest of some runs, after one that loads the file. None if it does not run."""
    if not run():
        return None
    times: list[float] = []
    while len(times) < most_runs and sum(times) < _ENOUGH_SECONDS:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


def size_of(file: Path | None) -> int | None:
    """With its external data."""
    if file is None:
        return None
    return sum(each.stat().st_size for each in (file, *storage.data_files(storage.load(file))))


def added_nodes(before: Path | None, after: Path | None) -> int:
    if not (before and after):
        return 0
    old, new = (sum(1 for _ in storage.load(each).graph.all_nodes()) for each in (before, after))
    return new - old
