"""What ``fix`` changed, and what it tried in vain."""

from opcheck.results.base import Location, Record


class Change(Record, frozen=True, kw_only=True):
    """One cure that is in the written file."""

    op: str
    done: str
    """What was done, in opcheck's own words."""
    nodes: tuple[str, ...] = ()
    module: str = ""
    location: Location | None = None
    added_nodes: int = 0
    """The cost in ONNX nodes. It may be negative."""
    snippet: str = ""
    """Python that gives the same cure without opcheck, where there is such."""


class Attempt(Record, frozen=True, kw_only=True):
    """A failure that was not mended."""

    op: str
    location: Location | None = None
    tried: tuple[str, ...] = ()
    refused: dict[str, str] = {}
    """Why, for each means that was tried. It may quote an error."""


class Mending(Record, frozen=True, kw_only=True):
    """The outcome of ``fix``."""

    written: bool = False
    changes: tuple[Change, ...] = ()
    unmended: tuple[Attempt, ...] = ()
    timed_out: bool = False
    seconds_before: float | None = None
    """One run of the file on the example inputs. None if it did not run."""
    seconds_after: float | None = None
    bytes_before: int | None = None
    bytes_after: int | None = None
