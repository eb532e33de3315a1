"""Cheap proofs that a large float32 output is right. Where one fails, the full method decides.

They go through the tensors once, in pieces that fit the cache. NaN and infinity never pass.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

_PIECE = 1 << 16
# The sum of squares is rounded.
_MARGIN = 0.99


def within_share_of_rms(
    actual: Tensor, expected: Tensor, share: float, most: float = math.inf
) -> bool:
    if not _suits(actual, expected):
        return False
    gaps, squares = zip(
        *(((got - want).abs_().max(), want.dot(want)) for got, want in _pieces(actual, expected)),
        strict=True,
    )
    rms = math.sqrt(sum(map(float, squares)) / expected.numel())
    return float(torch.stack(gaps).max()) <= _MARGIN * share * min(rms, most) and rms < math.inf


def within_share_of_each(actual: Tensor, expected: Tensor, share: float) -> bool:
    return _suits(actual, expected) and all(
        (got - want).abs_().sub_(want.abs(), alpha=_MARGIN * share).max() <= 0
        for got, want in _pieces(actual, expected)
    )


def _suits(actual: Tensor, expected: Tensor) -> bool:
    is_large = expected.dtype == torch.float32 and expected.numel() > _PIECE
    return is_large and actual.is_contiguous() and expected.is_contiguous()


def _pieces(actual: Tensor, expected: Tensor) -> Iterable[tuple[Tensor, Tensor]]:
    return zip(actual.view(-1).split(_PIECE), expected.view(-1).split(_PIECE), strict=True)
