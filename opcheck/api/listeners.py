"""What the ways in share, so that each export is checked once and ``watch`` hears of it."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from opcheck.api.targets import Target
from opcheck.report import Report

listeners: list[Callable[[Report], None]] = []
"""Each gets the report on every export that is checked as it happens."""

followers: list[Callable[[Target, object, Report], None]] = []
"""Each also gets what was exported and what came back, while the model is as the export saw it."""

_checking = ContextVar("checking", default=False)


def is_checking() -> bool:
    """True while opcheck exports, whether for the user or to find a cause."""
    return _checking.get()


@contextlib.contextmanager
def checking() -> Iterator[None]:
    token = _checking.set(True)
    try:
        yield
    finally:
        _checking.reset(token)
