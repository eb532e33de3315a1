"""The noise that both sides get in place of random numbers, so that they can be compared exactly.

An element's noise follows from its law and its position alone. So sizes may vary, and draws need
no pairing: one side may have dropped, moved or unrolled them.
"""

import contextlib
import functools
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Law = Literal["uniform", "normal", "gumbel"]
"""Gumbel noise picks a class: it is the largest after the noise is added to its log-probability."""

PERIOD = 65_521
"""A prime, so that no row or channel repeats another."""
# No 16-bit float rounds the uniform noise to 0 or 1.
_MARGIN = 2**-8

_is_fresh = ContextVar("fresh noise", default=False)


@functools.cache
def table(law: Law) -> NDArray[np.float32]:
    generator = np.random.default_rng(list(law.encode()))
    if law == "uniform":
        # All different, so that a shuffle by sorting has no ties, and none a round threshold.
        steps = generator.permutation(PERIOD) + 2**-0.5
        return (_MARGIN + (1 - 2 * _MARGIN) * steps / PERIOD).astype(np.float32)
    draw = generator.normal if law == "normal" else generator.gumbel
    return draw(size=PERIOD).astype(np.float32)


def is_fresh() -> bool:
    return _is_fresh.get()


@contextlib.contextmanager
def fresh() -> Iterator[None]:
    """Inside the block, graphs, modules and files draw their own random numbers."""
    token = _is_fresh.set(True)
    try:
        yield
    finally:
        _is_fresh.reset(token)
