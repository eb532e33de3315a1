"""Stable sorting with NaN as the largest value, and the statistics that follow from it."""

import math

import torch
from torch import Tensor

from opcheck.mend.formulations.basics import (
    Size,
    axis_back,
    axis_last,
    cast,
    first_true,
    flat,
    indices,
    padded,
    select,
    total,
    widened,
)
from opcheck.mend.formulations.registry import formulates

Pair = tuple[Tensor, Tensor]


def run_starts(rows: Tensor) -> Tensor:
    """Where a value of the last axis differs from the one before it. The first one does."""
    here = indices(rows.shape[-1], rows)
    return (rows != rows.index_select(-1, select(here == 0, 0, here - 1))) | (here == 0)


def _missing(rows: Tensor) -> Tensor:
    return rows.isnan() if rows.is_floating_point() else torch.zeros_like(rows, dtype=torch.bool)


def stable_order(rows: Tensor, descending: bool = False) -> Tensor:
    """The positions that sort the last axis, whatever the runtime does with ties and NaN."""
    length, last = rows.shape[-1], rows.dim() - 1
    missing = _missing(rows)
    values, order = select(missing, 0, rows).topk(length, last, descending)
    # The second pass has no ties: it sorts by rank, and within a rank by position.
    rank = run_starts(values).long().cumsum(last)
    rank = select(missing.gather(last, order), 0 if descending else length + 1, rank)
    return order.gather(last, (rank * length + order).topk(length, last, False).indices)


def _picked(x: Tensor, dim: int, positions: Tensor, keepdim: bool = True) -> Pair:
    values = cast(axis_last(widened(x), dim).gather(-1, positions), x.dtype)
    return axis_back(values, x, dim, keepdim), axis_back(positions, x, dim, keepdim)


@formulates("a sort by value and then by position", "sort")
def sort(x: Tensor, dim: int, descending: bool) -> Pair:
    return _picked(x, dim, stable_order(axis_last(widened(x), dim), descending))


@formulates("a sort by value and then by position", "sort.stable")
def sort_stable(x: Tensor, _stable: bool | None, dim: int, descending: bool) -> Pair:
    return sort(x, dim, descending)


@formulates("the start of a sort, with NaN as the largest", "topk")
def topk(x: Tensor, k: Size, dim: int, largest: bool, _sorted: bool) -> Pair:
    rows = axis_last(widened(x), dim)
    missing = _missing(rows)
    order = select(missing, 0, rows).sort(-1, largest).indices
    length = rows.shape[-1]
    place = indices(length, x) + missing.gather(-1, order).long() * length * (-1 if largest else 1)
    return _picked(x, dim, order.gather(-1, place.sort(-1).indices).narrow(-1, 0, k))


@formulates("the k-th value of a sort", "kthvalue")
def kthvalue(x: Tensor, k: Size, dim: int, keepdim: bool) -> Pair:
    return _picked(x, dim, stable_order(axis_last(widened(x), dim)).narrow(-1, k - 1, 1), keepdim)


@formulates("the middle of a sort", "median.dim", skips_nan=False)
@formulates("the middle of a sort", "nanmedian.dim", skips_nan=True)
def median(x: Tensor, dim: int, keepdim: bool, *, skips_nan: bool) -> Pair:
    rows = axis_last(widened(x), dim)
    present = total(~_missing(rows), keepdim=True)
    middle = select(present == 0, rows.shape[-1], present) - 1
    # The first NaN is sorted to just behind the numbers.
    place = (
        middle // 2 if skips_nan else torch.where(present < rows.shape[-1], present, middle // 2)
    )
    return _picked(x, dim, stable_order(rows).gather(-1, place), keepdim)


@formulates("the middle of a sort", "median", skips_nan=False)
@formulates("the middle of a sort", "nanmedian", skips_nan=True)
def median_of_all(x: Tensor, *, skips_nan: bool) -> Tensor:
    row = flat(widened(x))
    present = total(~_missing(row), keepdim=True)
    # One more value at the end, to be the median of nothing.
    spare = math.nan if row.is_floating_point() else 0
    ordered = padded(row.gather(0, stable_order(row)), 0, after=1, value=spare)
    undefined = present == 0 if skips_nan else (present == 0) | (present < row.shape[0])
    return cast(ordered.gather(0, torch.where(undefined, present, (present - 1) // 2)), x.dtype)[0]


@formulates("the longest run of a sort", "mode")
def mode(x: Tensor, dim: int, keepdim: bool) -> Pair:
    rows = axis_last(widened(x), dim)
    order = stable_order(rows)
    run = run_starts(rows.gather(-1, order)).long().cumsum(-1) - 1
    lengths = torch.zeros_like(run).scatter_add(-1, run, torch.ones_like(run)).gather(-1, run)
    longest = lengths.amax(rows.dim() - 1, keepdim=True)
    return _picked(x, dim, order.gather(-1, first_true(lengths == longest) + longest - 1), keepdim)
