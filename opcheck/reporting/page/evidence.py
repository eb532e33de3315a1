"""The evidence on a card: source lines, numbers and the histogram of errors."""

import itertools
import linecache
import math
import os
from dataclasses import dataclass

from opcheck.results.base import Location, Number
from opcheck.results.records import HISTOGRAM_EDGES, Element, Mismatch

_LINES_BEFORE, _LINES_AFTER = 3, 2


@dataclass(frozen=True)
class Bar:
    label: str
    count: int
    height: int
    """In percent, on a logarithmic scale: one wrong element among a million must show."""
    is_wrong: bool


def excerpt(location: Location) -> list[tuple[int, str]]:
    """The recorded line, with those round it if the file is here and still has that line."""
    if not location.code:
        return []
    is_source = location.path.endswith(".py") and os.path.isfile(location.path)
    linecache.checkcache(location.path)
    lines = linecache.getlines(location.path) if is_source else []
    if not 0 < location.line <= len(lines) or lines[location.line - 1].strip() != location.code:
        return [(location.line, location.code)]
    start = max(1, location.line - _LINES_BEFORE)
    near = list(enumerate(lines[start - 1 : location.line + _LINES_AFTER], start))
    written = [(number, line) for number, line in near if line.strip()]
    indent = min(len(line) - len(line.lstrip()) for _, line in written)
    return [(n, line[indent:].rstrip()) for n, line in near if written[0][0] <= n <= written[-1][0]]


def bars(mismatch: Mismatch) -> list[Bar]:
    labels = [*(f"≤{edge:g}" for edge in HISTOGRAM_EDGES), "more"]
    wrong = [*(edge > 1 for edge in HISTOGRAM_EDGES), True]
    counts = [max(count, 0) for count in mismatch.histogram]
    top = math.log1p(max(counts, default=0)) or 1
    return [
        Bar(label, count, round(100 * math.log1p(count) / top), is_wrong)
        for label, count, is_wrong in zip(labels, counts, wrong, strict=False)
    ]


def split_digits(element: Element) -> tuple[str, str]:
    """The actual value as the digits that agree with the expected one, and the rest."""
    actual, expected = str(element.actual), str(element.expected)
    if actual.partition("e")[2] != expected.partition("e")[2]:
        return "", actual
    same = actual[: len(list(itertools.takewhile(bool, map(str.__eq__, actual, expected))))]
    if len(actual.partition(".")[0]) != len(expected.partition(".")[0]):
        same = ""
    return same, actual.removeprefix(same)


def rounded(value: Number) -> str:
    if isinstance(value, str):
        return value
    return f"{value:,.0f}" if 100 <= value < 1e7 else f"{value:.2g}"
