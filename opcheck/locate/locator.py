"""What the whole-model check asks of a way to place a fault."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from opcheck.judge.case import Judged
from opcheck.locate.failure import Failure
from opcheck.models.model import Model


class Locator(Protocol):
    def settle(self, judged: Judged, model: Model) -> Judged:
        """A match instead, if a choice that rounding flips is all that there is to a difference."""

    def locate(self, judged: Sequence[Judged]) -> list[Failure]:
        """What is wrong, and where. The first of the cases is the example, if that was tried."""


class Notebook(Protocol):
    """Where a locator enters what it could not do."""

    caveats: list[str]

    def guard(self, doing: str) -> AbstractContextManager[None]: ...

    def own_error(self, doing: str, error: Exception) -> object: ...


def gravest_first(judged: Sequence[Judged]) -> list[Judged]:
    """Those that failed."""
    failed = (each for each in judged if each.level != "none")
    return sorted(failed, key=lambda each: each.level != "error")
