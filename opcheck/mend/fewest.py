"""Finding the few changes that matter among many, with few trials."""

from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


def fewest(candidates: Sequence[T], works: Callable[[list[T]], bool]) -> list[T] | None:
    """A subset that works and has no member to spare, or None if all together do not work.

    The empty subset is taken not to work. Earlier candidates are preferred.
    """

    def needed(given: list[T], rest: list[T]) -> list[T]:
        """Of ``rest``, given that all of it works with ``given``, and none of it does not."""
        if len(rest) == 1:
            return rest
        first, second = rest[: len(rest) // 2], rest[len(rest) // 2 :]
        if works(given + first):
            return needed(given, first)
        later = needed(given + first, second)
        return later if works(given + later) else needed(given + later, first) + later

    return needed([], list(candidates)) if candidates and works(list(candidates)) else None
