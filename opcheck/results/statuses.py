"""The exit statuses."""

from collections.abc import Iterable

STATUSES = {2: "bad input", 1: "FAIL", 3: "error", 4: "not checked", 0: "ok"}
"""Gravest first, each with its word."""


def gravest_status(statuses: Iterable[int]) -> int:
    """With no run at all, nothing was checked."""
    return min(statuses, key=list(STATUSES).index, default=4)
