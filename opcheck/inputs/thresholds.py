"""The sizes at which a comparison in Python comes out otherwise than on the example."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from opcheck.inputs.shapes import Axis

# A length is often compared with a few special tokens added.
_MOST_OFFSET = 4


def crossings(
    example: Mapping[Axis, int], thresholds: Sequence[tuple[int, int]]
) -> Iterator[dict[Axis, int]]:
    """Likeliest first. A threshold is a size that Python saw, and what it was held against."""
    near = [
        (abs(seen - size), name, number - (seen - size))
        for (name, size), (seen, number) in itertools.product(example.items(), thresholds)
        if abs(seen - size) <= _MOST_OFFSET
    ]
    changes: list[tuple[tuple[Axis, int], ...]] = [
        ((name, other),)
        for _, name, limit in sorted(near, key=lambda each: (each[0], each[2]))
        for other in (limit, limit + (1 if example[name] <= limit else -1))
        if other > 0 and other != example[name]
    ]
    for seen, number in thresholds:
        for names in _factors(example, seen) if 0 < seen <= number else ():
            growth = (number / seen) ** (1 / len(names))
            changes.append(tuple((name, int(example[name] * growth) + 1) for name in names))
    return map(dict, dict.fromkeys(changes))


def _factors(example: Mapping[Axis, int], product: int) -> Iterator[tuple[Axis, ...]]:
    """The dimensions that an area or a volume may be made of."""
    wide = [name for name, size in example.items() if size > 1]
    for names in (*itertools.combinations(wide, 2), *itertools.combinations(wide, 3)):
        if math.prod(example[name] for name in names) == product:
            yield names
