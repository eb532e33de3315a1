"""The files that ``fix`` tried, placed by what they cost and how many answers they keep."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from opcheck.reporting import agreement, outcomes
from opcheck.results.mending import Point


class Chart(NamedTuple):
    """Places are in percent of the plot, from the left and from the top."""

    title: str
    ends: tuple[str, str]
    heights: tuple[str, str]
    dots: list[tuple[float, float, Point]]
    limit: float | None


def charts(points: Sequence[Point], limit: float | None) -> list[Chart]:
    values = [*(point.agreement for point in points), *([] if limit is None else [limit])]
    heights = agreement.share(max(values)), agreement.share(min(values))

    def place(value: float, among: Sequence[float]) -> float:
        span = max(among) - min(among)
        return round(100 * (value - min(among)) / span, 1) if span else 50

    def chart(title: str, cost: Callable[[Point], float], words: Callable[..., str]) -> Chart:
        costs = [0, *map(cost, points)]
        dots = [(place(cost(p), costs), 100 - place(p.agreement, values), p) for p in points]
        line = None if limit is None else 100 - place(limit, values)
        return Chart(title, ("0", words(max(costs))), heights, dots, line)

    return [
        chart("Size", lambda point: point.size, outcomes.size),
        chart("Time of one run", lambda point: point.seconds, outcomes.milliseconds),
    ]
