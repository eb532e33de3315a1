"""How long work tells of its progress."""

from collections.abc import Callable

OnProgress = Callable[[str, int, int | None], None]
"""Takes the activity, the steps done, and the steps in all if they are known."""

STOPPABLE = "Comparing on your inputs"
"""After Ctrl-C, telling of this activity raises ``KeyboardInterrupt``, and a report follows."""


def no_progress(activity: str, done: int, total: int | None) -> None:
    pass
