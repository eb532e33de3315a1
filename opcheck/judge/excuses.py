"""Every reason why a difference is not held against the file, and the count of their uses."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from contextvars import ContextVar
from enum import Enum, unique

_counts: ContextVar[Counter[str] | None] = ContextVar("excuses", default=None)


@unique
class Excuse(Enum):
    """Call ``use()`` wherever one decides. Its test shows a real fault that it does not excuse."""

    # One node
    AS_EXACT_AS_PYTORCH = "The node is about as near to the float64 answer as PyTorch is."
    CANCELLING_SUM = "The node adds terms that cancel, and is off by no more than their rounding."
    TIE = "Among equal elements, the runtime chose another one."
    OVERFLOWING_EDGE = "On edge values PyTorch overflows, so those elements have no right answer."
    UNDEFINED_INPUT = "PyTorch promises nothing on these inputs, such as two writes to one place."
    UNREPEATED = "One made-up draw was ill-conditioned, and the node is right on a fresh one."
    NEVER_NEGATIVE = "The node is wrong only on negative integers, which the model never gives it."
    UNKNOWN_DOMAIN = "Another library's op differs on made-up values, which its author may exclude."
    IMPRECISE_KERNEL = "The translation is right, and the runtime's kernel is off in last digits."
    UNUSED_FLOAT64 = "A float64 node is right to float32, and no float64 output depends on it."
    NOT_IN_MODEL = "The node fails alone, but nothing reads it, or the file does not hold it."

    # A whole model
    ROUNDING = "The output differs by no more than PyTorch's own does when it is rounded otherwise."
    PLATEAU = "Elements that a ReLU or a clamp holds at one value leave it as under rounding."
    OVERFLOW_IN_PYTORCH = "PyTorch overflows, and gives the file's answer when rounded otherwise."
    FLIPPED_INTEGER = (
        "PyTorch gives this integer too, or some on both sides, when rounded otherwise."
    )
    UNSTABLE_SIZE = "A size that the data decides changes as much when PyTorch rounds otherwise."
    FLIPPED_CHOICE = "Rounding flips a choice, such as an argmax, and all that follows it is right."

    # A stretch of a narrow file
    NARROW_ROUNDING = "The stretch moves as far when its narrow numbers are rounded otherwise."
    MOVED_SCALE = "A scale or a bias was moved into the next layer, which undoes the difference."
    HARMLESS_STRETCH = "The stretch differs in a way that no output shows, as before a norm."

    # Both
    USER_TOLERANCE = "The difference is within the rtol and atol that the user gave."

    @property
    def key(self) -> str:
        """Its name in the log."""
        return self.name.lower().replace("_", "-")

    def use(self) -> None:
        if (counts := _counts.get()) is not None:
            counts[self.key] += 1


@contextlib.contextmanager
def counted_in(counts: Counter[str]) -> Iterator[Counter[str]]:
    """Uses inside the block go to ``counts``, and not to those of a block round it."""
    token = _counts.set(counts)
    try:
        yield counts
    finally:
        _counts.reset(token)
