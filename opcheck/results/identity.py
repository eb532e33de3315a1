"""What identifies a result from one run to the next: no line, node number, path or error size."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from opcheck.results.base import Location
from opcheck.results.records import Result

KEY = "opcheckResult/v1"
_LAYER_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


class Place(NamedTuple):
    """Where a result is, in terms that outlast edits elsewhere."""

    sample: str
    module: str
    function: str
    code: str


def place_of(result: Result, location: Location | None = None) -> Place:
    location = location or result.location
    # The whole model's location is that of its first suspect, which any other fault can move.
    if location is None or result.scope == "model":
        return Place(result.sample, result.module, "", "")
    return Place(result.sample, result.module, location.function, "".join(location.code.split()))


def fault_of(result: Result) -> tuple[str | None, ...]:
    # A node's stage is a second opinion on the same fault. For the model, it is the fault.
    stage = result.stage if result.scope == "model" else None
    return result.scope, result.op, result.rule_id, result.level, stage


def operator_of(result: Result) -> str:
    """In a sweep: the sample's name without its index."""
    return result.sample.partition("[")[0]


def part_of(result: Result) -> str:
    """The sweep's operator, or the module with a star for each layer index."""
    return operator_of(result) or _LAYER_INDEX.sub("*", result.module)


def fingerprints(identities: Iterable[Iterable[str | None]]) -> Iterator[str]:
    """A digest of each identity, and its number among equal ones."""
    seen: Counter[str] = Counter()
    for identity in identities:
        text = "\0".join(part or "" for part in identity)
        seen[text] += 1
        digest = hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()
        yield f"{digest[:16]}:{seen[text]}"
