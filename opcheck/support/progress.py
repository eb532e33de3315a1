"""How long work tells of its progress."""

from collections.abc import Callable

OnProgress = Callable[[str, int, int | None], None]
"""Takes the activity, the steps done, and the steps in all if they are known."""


def no_progress(activity: str, done: int, total: int | None) -> None:
    pass
