"""Running products, extremes and log-sums, with work in proportion to a length of any size."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from opcheck.mend.formulations.basics import (
    LONGEST_AXIS,
    axis_back,
    axis_last,
    cast,
    indices,
    like,
    padded,
    select,
    take,
    widened,
)
from opcheck.mend.formulations.reductions import logsumexp
from opcheck.mend.formulations.registry import formulates

_BLOCK = 64
# Over the blocks, each step looks this many times further back than the last.
_FAN = 8


@dataclass(frozen=True)
class _Scan:
    """Reduces every prefix of the last axis: within blocks, and then over the blocks' ends."""

    pair: Callable[[Tensor, Tensor], Tensor]
    reduce: Callable[[Tensor, int], Tensor]
    neutral: float

    def __call__(self, rows: Tensor) -> Tensor:
        length = rows.shape[-1]
        if isinstance(length, int) and length <= _BLOCK:
            return self._doubling(rows, length)
        count = (length + _BLOCK - 1) // _BLOCK
        block = indices(count, rows)
        places = block.unsqueeze(1) * _BLOCK + indices(_BLOCK, rows)
        places = torch.minimum(places, like(length - 1, places))
        blocks = self._doubling(take(rows, -1, places), _BLOCK)
        ends = padded(blocks[..., -1], -1, before=1, value=self.neutral).index_select(-1, block)
        whole = self.pair(self._widening(ends).unsqueeze(-1), blocks)
        whole = whole.reshape(*rows.shape[:-1], count * _BLOCK)
        return whole.index_select(-1, indices(length, rows))

    def _doubling(self, rows: Tensor, length: int) -> Tensor:
        for step in range((max(length, 1) - 1).bit_length()):
            earlier = padded(rows[..., : length - 2**step], -1, before=2**step, value=self.neutral)
            rows = self.pair(earlier, rows)
        return rows

    def _widening(self, rows: Tensor) -> Tensor:
        """The first value is the neutral one, so it may count many times."""
        length, reach = rows.shape[-1], 1
        here, back = indices(length, rows).unsqueeze(1), indices(_FAN, rows)
        while reach < (length if isinstance(length, int) else LONGEST_AXIS // _BLOCK):
            rows = self.reduce(take(rows, -1, (here - back * reach).clamp(min=0)), rows.dim())
            reach *= _FAN
        return rows


@formulates("the running product as a running sum of logs", "cumprod")
def cumprod(x: Tensor, dim: int, dtype: torch.dtype | None) -> Tensor:
    dtype = dtype or (x.dtype if x.is_floating_point() else torch.int64)
    rows = axis_last(widened(cast(x, dtype)), dim)
    if dtype.is_floating_point:
        size = cast(rows, torch.float64).abs().log().cumsum(-1).exp()
        result = torch.where((rows < 0).long().cumsum(-1) & 1 == 1, -size, size)
    else:
        result = _Scan(torch.mul, torch.prod, 1)(rows)
    return axis_back(cast(result, dtype), x, dim)


@formulates("the running maximum by blocks", "cummax", largest=True)
@formulates("the running minimum by blocks", "cummin", largest=False)
def running_extreme(x: Tensor, dim: int, *, largest: bool) -> tuple[Tensor, Tensor]:
    rows = axis_last(widened(x), dim)
    end = math.inf if rows.is_floating_point() else 2**63 - 1
    if largest:
        values = _Scan(torch.maximum, torch.amax, -end)(rows)
    else:
        values = _Scan(torch.minimum, torch.amin, end)(rows)
    leads = rows == values
    if rows.is_floating_point():
        is_spoilt = rows.isnan().long().cumsum(-1) > 0
        values, leads = select(is_spoilt, math.nan, values), rows.isnan() | (leads & ~is_spoilt)
    # Each leader writes its position under its number, from 1, and all others under 0.
    number = leads.long().cumsum(-1)
    here = indices(rows.shape[-1], x).expand(rows.shape)
    table = padded(torch.zeros_like(number), -1, after=1).scatter(-1, number * leads, here)
    return axis_back(cast(values, x.dtype), x, dim), axis_back(table.gather(-1, number), x, dim)


@formulates("the running log-sum by blocks", "logcumsumexp", "_logcumsumexp")
def logcumsumexp(x: Tensor, dim: int) -> Tensor:
    def pair(a: Tensor, b: Tensor) -> Tensor:
        return torch.maximum(a, b) + (select(a == b, 0, -(a - b).abs()).exp() + 1).log()

    scan = _Scan(pair, lambda window, last: logsumexp(window, last, False), -math.inf)
    return axis_back(cast(scan(axis_last(cast(x, torch.float64), dim)), x.dtype), x, dim)
