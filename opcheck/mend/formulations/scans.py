"""Running products, extremes and log-sums, in a number of steps that needs no fixed size."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from opcheck.mend.formulations.basics import (
    LONGEST_AXIS,
    axis_back,
    axis_last,
    cast,
    indices,
    select,
    take,
    total,
    widened,
)
from opcheck.mend.formulations.reductions import peak
from opcheck.mend.formulations.registry import formulates

# Each step looks this many times further back than the last, and needs as many copies of the input.
_FAN = 16


def _scan(rows: Tensor, reduce: Callable[[Tensor], Tensor], neutral: float | None) -> Tensor:
    """Reduce every prefix of the last axis. With no neutral value, the first may count twice."""
    length = rows.shape[-1]
    longest = length if isinstance(length, int) else LONGEST_AXIS
    here, back = indices(length, rows).unsqueeze(1), indices(max(1, min(_FAN, longest)), rows)
    reach = 1
    while reach < longest:
        sources = here - back * reach
        window = take(rows, -1, select(sources < 0, 0, sources))
        rows = reduce(window if neutral is None else select(sources < 0, neutral, window))
        reach *= _FAN
    return rows


def running_maximum(rows: Tensor) -> Tensor:
    """Of values without NaN."""
    return _scan(rows, lambda window: window.amax(window.dim() - 1), None)


@formulates("the running product as a running sum of logs", "cumprod")
def cumprod(x: Tensor, dim: int, dtype: torch.dtype | None) -> Tensor:
    dtype = dtype or (x.dtype if x.is_floating_point() else torch.int64)
    rows = axis_last(widened(cast(x, dtype)), dim)
    if dtype.is_floating_point:
        size = cast(rows, torch.float64).abs().log().cumsum(-1).exp()
        result = torch.where((rows < 0).long().cumsum(-1) % 2 == 1, -size, size)
    else:
        result = _scan(rows, lambda window: window.prod(window.dim() - 1), 1)
    return axis_back(cast(result, dtype), x, dim)


@formulates("the running maximum in widening steps", "cummax", largest=True)
@formulates("the running minimum in widening steps", "cummin", largest=False)
def running_extreme(x: Tensor, dim: int, *, largest: bool) -> tuple[Tensor, Tensor]:
    rows = axis_last(widened(x), dim)
    if rows.is_floating_point():
        missing = rows.isnan()
        keys = select(missing, 0, rows if largest else -rows)
        leads = missing | ((keys == running_maximum(keys)) & (missing.long().cumsum(-1) == 0))
    else:
        keys = rows if largest else -1 - rows
        leads = keys == running_maximum(keys)
    positions = running_maximum(leads.long() * indices(rows.shape[-1], x))
    values = cast(rows.gather(-1, positions), x.dtype)
    return axis_back(values, x, dim), axis_back(positions, x, dim)


@formulates("the running log-sum in widening steps", "logcumsumexp", "_logcumsumexp")
def logcumsumexp(x: Tensor, dim: int) -> Tensor:
    def log_sum(window: Tensor) -> Tensor:
        last = window.dim() - 1
        shift = peak(window, [last])
        return total((window - shift).exp()).log() + shift.squeeze(last)

    rows = axis_last(cast(x, torch.float64), dim)
    return axis_back(cast(_scan(rows, log_sum, -math.inf), x.dtype), x, dim)
