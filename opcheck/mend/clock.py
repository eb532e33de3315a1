"""The search's time limit and its progress."""

import time

from opcheck.support.progress import OnProgress, no_progress


class OutOfTime(Exception):
    """The search has passed ``fix_timeout``."""


class Clock:
    """Starts with the search's first step, so a slow export does not use it up."""

    def __init__(self, seconds: float, progress: OnProgress = no_progress) -> None:
        self._seconds = seconds
        self._progress = progress
        self._end: float | None = None
        self._steps = 0

    def step(self, activity: str) -> None:
        self._end = self._end or time.monotonic() + self._seconds
        if time.monotonic() >= self._end:
            raise OutOfTime
        self._steps += 1
        self._progress(activity, self._steps, None)
