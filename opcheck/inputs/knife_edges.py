"""Sizes at which a resize depends on the order and the precision of its arithmetic.

A runtime may then give one row less, or a row's neighbour. Such sizes are scattered and rare, so
they are worked out here. Only a run says whether the file is wrong at one.
"""

from collections.abc import Iterator

import numpy as np

from opcheck.judge import limits
from opcheck.models.habits import Resize


def knife_edges(resize: Resize) -> list[int]:
    """Sizes of its input, nearest to the example's first, and a few for each way to compute it."""
    top = min(max(limits.KNIFE_EDGE_REACH * resize.before, 256), limits.FAR_SIZE)
    found: dict[str, list[int]] = {}
    for size in sorted(range(2, top), key=lambda size: abs(size - resize.before)):
        for way in _other_ways(resize, size):
            found.setdefault(way, []).append(size)
    nearest = (size for sizes in found.values() for size in sizes[: limits.KNIFE_EDGES])
    return list(dict.fromkeys(nearest))


def _other_ways(resize: Resize, size: int) -> Iterator[str]:
    """Those that give another answer than PyTorch's at this size."""
    single, factor = np.float32, resize.factor
    after = int(size * factor) if factor else resize.after
    if factor and int(single(size) * single(factor)) != after:
        yield "the size in float32"
    if resize.offset is None or not after:
        return
    positions = np.arange(after, dtype=single) + single(resize.offset)
    factor = factor or after / size
    own = np.floor(positions * single(1 / factor))
    ways = {
        "by division": positions / single(factor),
        "in float64": positions.astype(float) / factor,
    }
    yield from (way for way, sources in ways.items() if (np.floor(sources) != own).any())
