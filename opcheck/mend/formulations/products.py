"""The matrix products of a mixture of experts."""

import torch
from torch import Tensor

from opcheck.mend.formulations.basics import (
    cast,
    fixed,
    indices,
    like,
    padded,
    require,
    widened,
)
from opcheck.mend.formulations.registry import formulates
from opcheck.mend.formulations.searching import true_positions


@formulates(
    "one product for each group of rows", "_grouped_mm", "transformers::grouped_mm_fallback"
)
def grouped_product(
    x: Tensor,
    weights: Tensor,
    ends: Tensor | None,
    bias: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    require(x.dim() == 2 and weights.dim() == 3 and bias is None, "rows, and a matrix per group")
    assert ends is not None
    row, start, products = indices(x.shape[0], x), like(0, ends).long(), []
    for group in range(fixed(weights.shape[0])):
        end = ends[group].long()
        members = true_positions((row >= start) & (row < end))
        products.append(widened(x).index_select(0, members) @ widened(weights[group]))
        start = end
    # Rows behind the last group are zero.
    result = padded(torch.cat(products), 0, after=1).index_select(0, torch.minimum(row, start))
    return cast(result, dtype or x.dtype)
