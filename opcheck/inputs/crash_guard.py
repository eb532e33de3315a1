"""Trying made-up inputs in a forked child first, since they can kill or hang eager PyTorch."""

import contextlib
from collections.abc import Callable, Sequence

from opcheck.isolation.forking import Fork, can_fork, limit_memory
from opcheck.isolation.link import Died, Link


def survivors(
    trials: Sequence[Callable[[], object]], seconds: float, gigabytes: float
) -> list[bool]:
    """For each trial, whether it returns within the time and memory given."""
    if not can_fork():
        return [True] * len(trials)
    outcomes: list[bool] = []

    def rehearse(link: Link) -> None:
        limit_memory(gigabytes)
        for trial in trials[len(outcomes) :]:
            link.serve(lambda _: _ends_well(trial))  # noqa: B023

    while len(outcomes) < len(trials):
        with Fork(rehearse, same_thread=True) as child:
            try:
                while len(outcomes) < len(trials):
                    outcomes.append(child.link.result(seconds=seconds))
            except Died:
                outcomes.append(False)
    return outcomes


def _ends_well(trial: Callable[[], object]) -> bool:
    """An exception may be the memory limit's, which the parent does not have."""
    with contextlib.suppress(Exception):
        trial()
        return True
    return False
