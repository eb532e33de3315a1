"""The smallest file that keeps enough of its answers: cheap cures first, then float32."""

import bisect
import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar, cast

from opcheck.judge import limits
from opcheck.judge.criteria.agreement import rounded_down
from opcheck.locate.file.bench import Bench, Tried
from opcheck.locate.file.costs import by_worth, power_of
from opcheck.mend.build import Refusal
from opcheck.mend.tools import Tools
from opcheck.onnx_graph.editing import Edit
from opcheck.onnx_graph.quantized import Unit
from opcheck.onnx_graph.requantizing import Recipe
from opcheck.results.mending import Point

MEANS = "kept as narrow as the agreement allows"
_MOST_PROPOSALS = 3
_BETTER_DB = 2
"""A file that fails on the unseen inputs is followed by one with this much less noise."""
_LEAST_GAIN_DB = 0.1
_MOST_CALIBRATED = 128

Key = TypeVar("Key")


class Budget:
    """What has been tried on the searched inputs. A key is whatever tells the files apart."""

    def __init__(self, bench: Bench, tools: Tools) -> None:
        self.bench, self._tools = bench, tools
        self.points: list[Point] = tools.once(Point, list)
        self._tried: dict[object, tuple[Tried, Point]] = {}
        self._least_db = -float("inf")

    def tried(self, key: object, edit: Callable[[], Edit | None], label: str) -> Tried:
        if key not in self._tried:
            self._tools.step(f"Trying the file {label}")
            found = self.bench.run(edit(), self.bench.cases)
            value = self.bench.comparison.agreement.gravest(found.totals)[1].value
            point = Point(label=label, size=found.size, seconds=found.seconds, agreement=value)
            self._tried[key] = found, point
            self.points += [point] if found.seconds else []
        return self._tried[key][0]

    def point(self, key: object) -> Point:
        return self._tried[key][1]

    def reaches(self, found: Tried) -> bool:
        """With room for chance, since other inputs will judge it."""
        return found.db > self._least_db and self.bench.passes(found, limits.SEARCH_DEVIATIONS)

    def fewest(self, most: int, tried: Callable[[int], Tried]) -> int | None:
        if not self.reaches(tried(most)):
            return None
        return bisect.bisect_left(range(most), True, key=lambda n: self.reaches(tried(n)))

    def proposals(self, search: Callable[[], Key | None], room: int) -> Iterator[Key | Refusal]:
        """Keys of files, and at last a ``Refusal``. ``room`` is the most bytes to spend."""
        agreement, last = self.bench.comparison.agreement, None
        for _ in range(_MOST_PROPOSALS):
            if (key := search()) is None:
                break
            yield (last := key)
            self._least_db = self._tried[key][0].db + _BETTER_DB
        nearest, (best, point) = max(self._tried.items(), key=lambda each: each[1][0].db)
        name, tally, level = agreement.gravest(best.totals)
        if nearest not in (last, next(iter(self._tried))) and level != "error":
            yield cast(Key, nearest)  # It has no room for chance, but it may do.
        safe = min(tally.low, tally.value - limits.SEARCH_DEVIATIONS * tally.deviation)
        asked = f"--min-agreement {rounded_down(safe)[:-1]}"
        yield Refusal(
            MEANS,
            f"the budget cannot be met{' on the unseen inputs' * bool(last)} with the"
            f" {room / 1e6:,.1f} MB that half of the savings allow. The best file has"
            f" {rounded_down(tally.value)} ({name}) on the searched inputs, in"
            f" {best.size / 1e6:,.1f} MB, {point.label}. It can meet {asked}",
        )


class Requantizing:
    """The search for a file whose units are known."""

    def __init__(self, budget: Budget, tools: Tools) -> None:
        self._budget, self._bench, self._tools = budget, budget.bench, tools
        self._cures = self._cheap_cures()
        self._cured = Recipe()
        self._powers: dict[Unit, float] = {}
        self.room = int(limits.MOST_SAVINGS_LOST * sum(u.saved_bytes for u in self._bench.units))

    def search(self) -> Recipe | None:
        budget, units = self._budget, self._bench.units
        self._tried(self._cured)
        for cure in self._cures:
            gain = self._tried(cured := cure(self._cured)).grade - self._tried(self._cured).grade
            if gain > _LEAST_GAIN_DB:
                self._cured = cured
                if budget.reaches(self._tried(cured)):
                    return cured
        for unit in units[len(self._powers) :]:
            self._tools.step("Ranking the layers")
            self._powers[unit] = power_of(self._bench.alone([unit], self._cured))
        noisiest = sorted(units, key=lambda unit: -self._powers[unit])
        worth = by_worth(self._powers, lambda unit: unit.saved_bytes)
        worth = [u for u in worth if 0 < u.saved_bytes <= self.room]
        spent = list(itertools.accumulate(unit.saved_bytes for unit in worth))

        def recipe(wide: int, mixed: int) -> Recipe:
            own = frozenset(worth[:wide])
            return replace(self._cured, wide=own, mixed=own.union(noisiest[:mixed]))

        # Computing in float32 costs time but no bytes, so weights are widened only for want of it.
        wide: int | None = 0
        if not budget.reaches(self._tried(recipe(0, len(units)))):
            most = bisect.bisect_right(spent, self.room)
            wide = budget.fewest(most, lambda n: self._tried(recipe(n, len(units))))
        if wide is None:
            return None
        mixed = budget.fewest(len(units), lambda n: self._tried(recipe(wide, n)))
        return recipe(wide, len(units) if mixed is None else mixed)

    def _tried(self, recipe: Recipe) -> Tried:
        def edit() -> Edit | None:
            return None if recipe == Recipe() else self._bench.requantizer.edit(recipe)

        return self._budget.tried(
            recipe, edit, _label(recipe, len(self._bench.requantizer.in_floats(recipe)))
        )

    def _cheap_cures(self) -> Iterator[Callable[[Recipe], Recipe]]:
        bench = self._bench
        if bench.without_saturation:
            yield lambda recipe: replace(recipe, weights="7 bits")
            yield lambda recipe: replace(recipe, weights="unsigned")
        spreads = bench.spreads(_MOST_CALIBRATED) if bench.requantizer.askers else {}

        def calibrated(
            low: Callable[..., float], high: Callable[..., float]
        ) -> Callable[..., Recipe]:
            ranges = {pair: (low(each.lows), high(each.highs)) for pair, each in spreads.items()}
            return lambda recipe: replace(recipe, ranges=ranges)

        if spreads:
            yield calibrated(min, max)
        weights = (each for unit in bench.units for each in unit.weights.values())
        if any(each.axis is not None and each.scale.size == 1 for each in weights):
            yield lambda recipe: replace(recipe, per_channel=True)
        if spreads:  # One input's outlier need not set the scale for all.
            yield calibrated(statistics.fmean, statistics.fmean)


def cheap_cures_in(recipe: Recipe) -> Sequence[tuple[str, str]]:
    """What was done, and the quantizer's argument for it."""
    cures = [
        (
            recipe.weights == "7 bits",
            "weights of 7 bits, on which no sum saturates",
            "reduce_range=True",
        ),
        (
            recipe.weights == "unsigned",
            "unsigned weights, on which no sum saturates",
            "weight_type=QuantType.QUInt8",
        ),
        (bool(recipe.ranges), "ranges calibrated again on your inputs", ""),
        (recipe.per_channel, "a scale for each channel", "per_channel=True"),
    ]
    return [(done, argument) for is_used, done, argument in cures if is_used]


def _label(recipe: Recipe, in_floats: int) -> str:
    words = [done.partition(",")[0] for done, _ in cheap_cures_in(recipe)]
    words += [f"float32 arithmetic in {in_floats} of the layers"] * bool(recipe.mixed)
    words += [f"float32 weights in {len(recipe.wide)}"] * bool(recipe.wide)
    return f"with {', '.join(words)}" if words else "as it is"
