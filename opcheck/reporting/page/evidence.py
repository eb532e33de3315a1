"""The evidence on a card: source lines, numbers and the histogram of errors."""

import itertools
import math
from dataclasses import dataclass

from opcheck.reporting.source import lines_of
from opcheck.results.base import Location, Number
from opcheck.results.precision import LayerCost, PrecisionLoss
from opcheck.results.records import HISTOGRAM_EDGES, Element, Mismatch

_LINES_BEFORE, _LINES_AFTER = 3, 2
_MOST_LAYERS = 16


@dataclass(frozen=True)
class Bar:
    """One bin of the histogram."""

    label: str
    count: int
    height: int
    """In percent, on a logarithmic scale: one wrong element among a million must show."""
    is_wrong: bool


def excerpt(location: Location) -> list[tuple[int, str]]:
    """The recorded line, with those round it if the file is here and still has that line."""
    if not location.code:
        return []
    if not (lines := lines_of(location)):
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


def layer_bars(loss: PrecisionLoss) -> list[tuple[LayerCost, float]]:
    """Each layer with the size of its noise, in percent of the worst one's."""
    layers = loss.layers[:_MOST_LAYERS]
    worst = min((each.snr_db for each in layers if not isinstance(each.snr_db, str)), default=0)

    def width(ratio: Number) -> float:
        if isinstance(ratio, str):
            return 0 if ratio == "inf" else 100
        return round(100 * math.pow(10, (worst - ratio) / 20), 1)

    return [(layer, width(layer.snr_db)) for layer in layers]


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
