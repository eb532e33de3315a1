"""Bags of embeddings, with empty bags and a padding index."""

import torch
from torch import Tensor

from opcheck.mend.formulations.basics import cast, indices, padded, select, widened
from opcheck.mend.formulations.registry import formulates

_NAME = "a gather of rows and a scatter into bags"
_REDUCTIONS = ("sum", "mean", "amax")


@formulates(_NAME, "embedding_bag", "embedding_bag.padding_idx", counts_from_end=True)
@formulates(_NAME, "_embedding_bag", "_embedding_bag_forward_only", counts_from_end=False)
def embedding_bag(
    table: Tensor,
    given: Tensor,
    offsets: Tensor,
    _scales_gradient: bool,
    mode: int,
    _sparse: bool,
    weights: Tensor | None,
    has_last_offset: bool,
    padding: int | None = None,
    *,
    counts_from_end: bool,
) -> tuple[Tensor, ...]:
    """The three results after the first serve only the backward pass, and are left empty."""
    rows, starts = cast(given, torch.int64), cast(offsets, torch.int64)
    count, spare = rows.shape[0], starts.shape[0] - has_last_offset
    begun = rows.new_zeros(count + 1).scatter_add(0, starts, torch.ones_like(starts)).cumsum(0)
    bags = begun.index_select(0, indices(count, rows)) - 1
    if padding is not None:  # To the private ops, -1 means that there is none.
        padding += table.shape[0] if counts_from_end and padding < 0 else 0
        bags = select(rows == padding, spare, bags)
    values = widened(table.index_select(0, rows))
    values = values if weights is None else values * widened(weights).unsqueeze(1)
    sizes = rows.new_zeros(spare + 1).scatter_add(0, bags, torch.ones_like(bags)).unsqueeze(1)
    slots, result = bags.unsqueeze(1).expand(values.shape), values.new_zeros(spare, table.shape[1])
    if _REDUCTIONS[mode] == "amax":
        result = padded(result - torch.inf, 0, after=1).scatter_reduce(0, slots, values, "amax")
        result = select(sizes == 0, 0, result)
    else:
        result = padded(result, 0, after=1).scatter_add(0, slots, values)
        result = result / sizes.clamp(min=1) if _REDUCTIONS[mode] == "mean" else result
    return cast(result[:-1], table.dtype), *(given.new_zeros(0) for _ in range(3))
