"""Trying made-up inputs in a forked child first, since they can kill or hang eager PyTorch."""

import contextlib
import faulthandler
import math
import os
import signal
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

# Elsewhere a forked child dies for reasons of its own, or cannot be had.
AVAILABLE = sys.platform == "linux"

_SURVIVED, _RAISED = b"+", b"-"


def survivors(
    trials: Sequence[Callable[[], object]], seconds: float, gigabytes: float
) -> list[bool]:
    """For each trial, whether it returns within the time and memory given."""
    if not AVAILABLE:
        return [True] * len(trials)
    outcomes: list[bool] = []
    while len(outcomes) < len(trials):
        marks = _rehearse(trials[len(outcomes) :], seconds, gigabytes)
        outcomes += [mark == _SURVIVED[0] for mark in marks]
        if len(outcomes) < len(trials):
            outcomes.append(False)
    return outcomes


def _rehearse(trials: Sequence[Callable[[], object]], seconds: float, gigabytes: float) -> bytes:
    """One mark for each trial before the one that killed the child."""
    reading, writing = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        child = os.fork()
    if child == 0:
        try:
            _confine(gigabytes)
            for trial in trials:
                signal.alarm(math.ceil(seconds))
                mark = _RAISED
                with contextlib.suppress(Exception):
                    trial()
                    mark = _SURVIVED
                os.write(writing, mark)
        finally:
            os._exit(0)
    try:
        os.close(writing)
        with os.fdopen(reading, "rb") as marks:
            return marks.read()
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


def _confine(gigabytes: float) -> None:
    import resource

    # The parent's thread pool did not come along, and waiting for it would hang.
    torch.set_num_threads(1)
    faulthandler.disable()
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    with contextlib.suppress(ValueError):  # A lower limit is in force already.
        resource.setrlimit(resource.RLIMIT_AS, (mapped + int(gigabytes * 2e9),) * 2)
    silence = os.open(os.devnull, os.O_WRONLY)
    os.dup2(silence, 1)
    os.dup2(silence, 2)
