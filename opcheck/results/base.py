"""What every record is built from."""

import math

from msgspec import Struct

Number = bool | int | float | str
"""JSON has no NaN or infinity, so those are the texts ``nan``, ``inf`` and ``-inf``."""


def number(value: bool | int | float) -> Number:
    return value if math.isfinite(value) else str(value)


class Record(Struct, frozen=True, omit_defaults=True, rename="camel", gc=False):
    """Frozen data that a log can hold. Field names, in camel case, are the log's keys."""


class Location(Record, frozen=True):
    """A line of Python source."""

    path: str
    line: int
    function: str = ""
    code: str = ""

    def __str__(self) -> str:
        return f"{self.path}:{self.line}"
