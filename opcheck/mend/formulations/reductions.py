"""Reductions that are right on NaN, on empty tensors and at rank 0."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from opcheck.mend.formulations.basics import (
    axes,
    cast,
    first_true,
    is_infinite,
    padded,
    select,
    total,
    widened,
)
from opcheck.mend.formulations.registry import formulates

Dims = int | Sequence[int] | None


def _rows(x: Tensor, dims: list[int]) -> Tensor:
    """With the axes to reduce as one last axis."""
    kept = [dim for dim in range(x.dim()) if dim not in dims]
    length = math.prod(x.shape[dim] for dim in dims)
    moved = x.permute(*kept, *dims) if x.dim() else x
    return moved.reshape(*(x.shape[dim] for dim in kept), length)


def _shaped(result: Tensor, x: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    sizes = enumerate(x.shape)
    return result.reshape([1 if d in dims else n for d, n in sizes if keepdim or d not in dims])


def best_position(rows: Tensor, largest: bool) -> Tensor:
    """Of the first NaN or else the first extreme along the last axis, which is kept."""
    hits = rows == rows.topk(1, rows.dim() - 1, largest).values
    if rows.is_floating_point():
        hits = rows.isnan() | (hits & (total(rows.isnan(), keepdim=True) == 0))
    return first_true(hits)


@formulates("the position of the maximum, with NaN first", "argmax", largest=True)
@formulates("the position of the minimum, with NaN first", "argmin", largest=False)
def arg_extreme(x: Tensor, dim: int | None, keepdim: bool, *, largest: bool) -> Tensor:
    dims = axes(x, dim)
    return _shaped(best_position(_rows(widened(x), dims), largest), x, dims, keepdim)


@formulates("a maximum that keeps NaN", "max.dim", largest=True)
@formulates("a minimum that keeps NaN", "min.dim", largest=False)
def extreme_and_position(
    x: Tensor, dim: Dims, keepdim: bool, *, largest: bool
) -> tuple[Tensor, Tensor]:
    dims = axes(x, dim)
    rows = _rows(widened(x), dims)
    position = best_position(rows, largest)
    value = cast(rows.gather(-1, position), x.dtype)
    return _shaped(value, x, dims, keepdim), _shaped(position, x, dims, keepdim)


@formulates("a maximum that keeps NaN", "amax", "max", largest=True)
@formulates("a minimum that keeps NaN", "amin", "min", largest=False)
def extreme(x: Tensor, dim: Dims = None, keepdim: bool = False, *, largest: bool) -> Tensor:
    return extreme_and_position(x, dim, keepdim, largest=largest)[0]


@formulates("any as a count", "any", "any.dim", "any.dims", every=False)
@formulates("all as a count", "all", "all.dim", "all.dims", every=True)
def truth(x: Tensor, dim: Dims = None, keepdim: bool = False, *, every: bool) -> Tensor:
    # Here alone, an empty list names no axis.
    dims = [] if isinstance(dim, Sequence) and not dim else axes(x, dim)
    true = widened(x) != 0
    result = total(~true, dims, keepdim) == 0 if every else total(true, dims, keepdim) > 0
    return cast(result, torch.uint8 if x.dtype == torch.uint8 else torch.bool)


def _accumulator(x: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    return dtype or (x.dtype if x.is_floating_point() else torch.int64)


@formulates("the sum as the end of a running sum", "sum.dim_IntList")
def sum_over(x: Tensor, dim: Dims, keepdim: bool, dtype: torch.dtype | None) -> Tensor:
    dims, dtype = axes(x, dim), _accumulator(x, dtype)
    rows = cast(cast(x, dtype), torch.float64 if dtype.is_floating_point else torch.int64)
    running = padded(_rows(rows, dims), -1, before=1).cumsum(-1)
    return _shaped(cast(running.select(-1, -1), dtype), x, dims, keepdim)


@formulates("the sum as the end of a running sum", "sum")
def sum_of_all(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    return sum_over(x, None, False, dtype)


@formulates("the product over one flattened axis", "prims::prod")
def product(x: Tensor, dims: Sequence[int], dtype: torch.dtype | None) -> Tensor:
    rows = _rows(widened(x), list(dims))
    return cast(rows.prod(rows.dim() - 1), dtype or x.dtype)


@formulates("the product over one flattened axis", "prod")
def product_of_all(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    dtype = _accumulator(x, dtype)
    return product(cast(x, dtype), axes(x, None), dtype)


def _top(x: Tensor, dims: list[int]) -> Tensor:
    """The maximum, which for no values is minus infinity."""
    for dim in dims:
        x = padded(x, dim, after=1, value=-math.inf).amax(dim, keepdim=True)
    return x


def peak(x: Tensor, dims: list[int]) -> Tensor:
    """What to subtract before ``exp``: the maximum, or 0 where that is infinite."""
    top = _top(x, dims)
    return select(is_infinite(top), 0, top)


@formulates("logsumexp with infinities", "logsumexp")
def logsumexp(x: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    dims, wide = axes(x, dim), cast(x, torch.float64)
    shift = peak(wide, dims)
    result = total((wide - shift).exp(), dims, True).log() + shift
    return _shaped(
        cast(result, x.dtype if x.is_floating_point() else torch.float32), x, dims, keepdim
    )
