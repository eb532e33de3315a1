"""Distances between all pairs of rows."""

import math

import torch
from torch import Tensor

from opcheck.mend.formulations.basics import (
    cast,
    flat,
    indices,
    like,
    padded,
    select,
    total,
    widened,
)
from opcheck.mend.formulations.registry import formulates
from opcheck.mend.formulations.searching import true_positions_first

# With more rows than this, PyTorch computes Euclidean distances by a matrix product too.
_MOST_DIRECT_ROWS = 25


def _lengths(differences: Tensor, p: float) -> Tensor:
    sizes = differences.abs()
    if p == 0:
        return total(sizes != 0)
    if p == math.inf:
        return padded(sizes, -1, after=1).amax(sizes.dim() - 1)
    return total(sizes) if p == 1 else total(sizes.pow(p)).pow(1 / p)


@formulates("distances from their definition", "cdist", "_cdist_forward")
def cdist(a: Tensor, b: Tensor, p: float, _compute_mode: int | None) -> Tensor:
    few = all(isinstance(x.shape[-2], int) and x.shape[-2] <= _MOST_DIRECT_ROWS for x in (a, b))
    if p == 2 and not few:
        return euclidean(a, b)
    return cast(_lengths(widened(a).unsqueeze(-2) - widened(b).unsqueeze(-3), p), a.dtype)


@formulates("distances from a matrix product in float64", "_euclidean_dist")
def euclidean(first: Tensor, second: Tensor) -> Tensor:
    """Needs no memory for the differences of all pairs."""
    a, b = cast(first, torch.float64), cast(second, torch.float64)
    squares = total(a * a).unsqueeze(-1) + total(b * b).unsqueeze(-2) - a @ b.transpose(-1, -2) * 2
    return cast(select(squares < 0, 0, squares).sqrt(), first.dtype)


@formulates("distances from their definition", "pdist", "_pdist_forward")
def pdist(x: Tensor, p: float) -> Tensor:
    count, row = x.shape[0], indices(x.shape[0], x)
    pairs = true_positions_first(flat(row.unsqueeze(1) < row), count * (count - 1) // 2)
    a, b = (
        widened(x).index_select(0, rows) for rows in (pairs // count, pairs % like(count, pairs))
    )
    return cast(_lengths(a - b, p), x.dtype)
