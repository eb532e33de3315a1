"""Choosing the fewest layers to keep in float32, so that a narrow file is close enough."""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from opcheck.judge import limits
from opcheck.judge.case import Judged
from opcheck.judge.snr import Ratio
from opcheck.locate.file import costs
from opcheck.locate.file.diagnosis import lowest_grade
from opcheck.locate.file.ranking import Layer

_SLICE_ALLOWANCE_DB = 4.5
_MADE_UP_ALLOWANCE_DB = 4


def worst_grade(ratios: Sequence[Ratio]) -> float:
    """An output is only as good as its slices: no token or channel may be far behind the aim."""
    return min(
        (min(r.grade, r.slice_db + _SLICE_ALLOWANCE_DB) for r in ratios), default=float("inf")
    )


def by_worth(layers: Sequence[Layer]) -> list[Layer]:
    powers = {layer: costs.power_of(layer.db) for layer in layers}
    return costs.by_worth(powers, _weight_count)


def most_affordable(ordered: Sequence[Layer]) -> int:
    spent = list(itertools.accumulate(map(_weight_count, ordered)))
    return bisect.bisect_right(spent, limits.MOST_SAVINGS_LOST * spent[-1])


def fewest_layers(
    ordered: Sequence[Layer], judge: Callable[[Sequence[Layer]], Sequence[Judged]], aim: float
) -> list[Layer]:
    """``judge`` tries the file with these layers wide."""
    tried = functools.cache(lambda count: judge(ordered[:count]))

    def reaches(count: int, strictly: bool) -> bool:
        for each in tried(count):
            is_real = each.case.is_real
            least = aim if is_real else aim - _MADE_UP_ALLOWANCE_DB
            # Made-up inputs can leave a channel nearly silent. The level says if that counts.
            ratios = [r if is_real else replace(r, channel_db=math.inf) for r in each.ratios]
            grade = worst_grade(ratios) if strictly else lowest_grade(ratios)
            if each.level != "none" or grade < least:
                return False
        return True

    count = _first(1, len(ordered), lambda count: reaches(count, strictly=False))
    # The slices are worth a few more layers, but not the file's purpose.
    weighted = [at for at, layer in enumerate(ordered) if _weight_count(layer)]
    most = min(weighted[len(weighted) // 2] if weighted else len(ordered), 2 * count + 2)
    if count < most and not reaches(count, strictly=True) and reaches(most, strictly=True):
        count = _first(count + 1, most, lambda count: reaches(count, strictly=True))
    return list(ordered[:count])


def _first(least: int, most: int, holds: Callable[[int], bool]) -> int:
    """Doubling first, since the answer is mostly small. ``most`` if it never holds."""
    low = high = least
    while high < most and not holds(high):
        low, high = high + 1, min(most, 2 * high)
    return low + bisect.bisect_left(range(low, high), True, key=holds)


def _weight_count(layer: Layer) -> int:
    read = (each for stretch in layer.stretches for op in stretch.ops for each in op.inputs)
    return sum(
        {
            each.weight: each.value.size for each in read if each.weight and each.value.ndim > 1
        }.values()
    )
