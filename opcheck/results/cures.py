"""What was tried against a failure, and the sizes at which it shows."""

from opcheck.results.base import Location, Record

TRACED = "dynamo=False"
STRICT = "torch.export.export(..., strict=True)"


class Cure(Record, frozen=True, kw_only=True):
    """A change that opcheck made, exported and compared, and found right."""

    change: str
    """In the user's terms, such as ``use_cache=False``."""
    line: Location | None = None
    new_code: str = ""
    """Where the cure is an edit of one line: what takes the place of ``line.code``."""

    @property
    def is_traced(self) -> bool:
        return self.change.startswith(TRACED)


class SizePattern(Record, frozen=True, kw_only=True):
    """The sizes of one dynamic dimension at which a model works."""

    dimension: str
    condition: str = ""
    """Completes "It works only", as in "when width is even". Empty if no pattern was found."""
    passing: tuple[int, ...] = ()
    failing: tuple[int, ...] = ()
