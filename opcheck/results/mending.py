"""What ``fix`` changed, and what it tried in vain."""

from opcheck.results.base import Location, Record


class SourceEdit(Record, frozen=True):
    """Whole lines of a Python file, and those that take their place."""

    path: str
    line: int
    code: str
    new_code: str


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
    slowdown: float | None = None
    """The cure's run time over that of PyTorch's own op. None if it is too short to tell."""
    timed_on: int = 0
    """How many elements its inputs had then: many, where their sizes are dynamic."""
    snippet: str = ""
    """Python that gives the same cure without opcheck, where there is such."""
    edits: tuple[SourceEdit, ...] = ()
    """Of a function that was rewritten. The snippet is their diff."""


class Attempt(Record, frozen=True, kw_only=True):
    """A failure that was not mended."""

    op: str
    location: Location | None = None
    tried: tuple[str, ...] = ()
    refused: dict[str, str] = {}
    """Why, for each means that was tried. It may quote an error."""


class Point(Record, frozen=True, kw_only=True):
    """A narrow file that was tried on the searched part of the inputs."""

    label: str
    size: int
    seconds: float
    agreement: float
    is_chosen: bool = False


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
    patch: str = ""
    """The file that has all rewrites of the source, if one was written."""
    points: tuple[Point, ...] = ()
