"""The lines at which a module changes what it remembers."""

import contextlib
import sys
import time
from collections.abc import Collection
from types import FrameType
from typing import Any

from opcheck.fx import source
from opcheck.fx.module_state import state_marks
from opcheck.models.module_runs import Conditions, ModuleRunner, Rejected
from opcheck.results.base import Location

_SECONDS = 5.0


def lines_that_change(
    runner: ModuleRunner, conditions: Conditions, names: Collection[str]
) -> list[Location]:
    """Looks at those marks after each line, since no hook sees an assignment or Python's random."""
    found: list[Location | None] = []
    marks, line = state_marks(runner.model, names), None
    deadline = time.process_time() + _SECONDS

    def after_each_line(frame: FrameType, event: str, _: Any) -> Any:
        nonlocal marks, line
        if not source.is_own(frame.f_code.co_filename) or time.process_time() > deadline:
            return None
        if (now := state_marks(runner.model, names)) != marks:
            found.append(line)
        marks, line = now, source.running_location(frame.f_back if event == "return" else frame)
        return after_each_line

    sys.settrace(after_each_line)
    try:
        with contextlib.suppress(Rejected):
            runner.run(conditions, runner.example)
    finally:
        sys.settrace(None)
    return list(filter(None, found))
