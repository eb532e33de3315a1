"""The sizes at which a comparison in Python comes out otherwise than on the example."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

# A length is often compared with a few special tokens added.
_MOST_OFFSET = 4


def crossings(
    example: Mapping[str, int], thresholds: Sequence[tuple[int, int]]
) -> Iterator[dict[str, int]]:
    """Likeliest first. A threshold is a size that Python saw, and what it was held against."""
    near = sorted(
        (abs(seen - size), name, number - (seen - size))
        for (name, size), (seen, number) in itertools.product(example.items(), thresholds)
        if abs(seen - size) <= _MOST_OFFSET
    )
    changes: list[tuple[tuple[str, int], ...]] = [
        ((name, other),)
        for _, name, limit in near
        for other in (limit, limit + (1 if example[name] <= limit else -1))
        if other > 0 and other != example[name]
    ]
    for seen, number in thresholds:
        for names in _factors(example, seen) if 0 < seen <= number else ():
            growth = (number / seen) ** (1 / len(names))
            changes.append(tuple((name, int(example[name] * growth) + 1) for name in names))
    return map(dict, dict.fromkeys(changes))


def _factors(example: Mapping[str, int], product: int) -> Iterator[tuple[str, ...]]:
    """The dimensions that an area or a volume may be made of."""
    wide = [name for name, size in example.items() if size > 1]
    for names in (*itertools.combinations(wide, 2), *itertools.combinations(wide, 3)):
        if math.prod(example[name] for name in names) == product:
            yield names
