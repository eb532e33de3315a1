"""Finding, counting and selecting values."""

import math

import torch
from torch import Tensor

from opcheck.mend.formulations.basics import (
    LONGEST_AXIS,
    Operand,
    Size,
    cast,
    first_true,
    fixed,
    flat,
    indices,
    like,
    operands,
    padded,
    require,
    select,
    total,
    widened,
)
from opcheck.mend.formulations.ordering import run_starts, stable_order
from opcheck.mend.formulations.registry import formulates

_FEW = 16


@formulates("a binary search", "searchsorted.Tensor", "searchsorted.Scalar")
def searchsorted(
    sequence: Tensor,
    wanted: Operand,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    rows, values, dtype = operands(sequence, wanted)
    rows, values = (widened(cast(each, dtype)) for each in (rows, values))
    length = rows.shape[-1]
    # A finished search may point one past the end.
    rows = padded(rows if sorter is None else rows.gather(-1, sorter), -1, after=1)
    keys = flat(values) if rows.dim() == 1 else values
    low = torch.zeros_like(keys, dtype=torch.int64)
    high = low + length
    for _ in range((length if isinstance(length, int) else LONGEST_AXIS).bit_length()):
        middle = (low + high) // 2
        found = rows.gather(-1, middle)
        stays = (found > keys if right or side == "right" else found >= keys) | (low == high)
        low, high = torch.where(stays, low, middle + 1), torch.where(stays, middle, high)
    return cast(low.reshape(values.shape), torch.int32 if out_int32 else torch.int64)


@formulates("a binary search", "bucketize.Tensor", "bucketize.Scalar")
def bucketize(values: Operand, boundaries: Tensor, out_int32: bool, right: bool) -> Tensor:
    return searchsorted(boundaries, values, out_int32, right)


@formulates("a comparison with each of a few values", "isin.Tensor_Tensor")
def is_one_of_few(elements: Tensor, known: Tensor, _unique: bool, invert: bool) -> Tensor:
    a, b, _ = operands(elements, known)
    fixed(math.prod(b.shape), _FEW)
    matches = total(a.unsqueeze(-1) == flat(b))
    return matches == 0 if invert else matches > 0


@formulates("one sort of both tensors", "isin.Tensor_Tensor")
def isin(elements: Tensor, known: Tensor, _unique: bool, invert: bool) -> Tensor:
    a, b, dtype = operands(elements, known)
    both = widened(cast(torch.cat([flat(a), flat(b)]), dtype))
    is_number, count = both == both, math.prod(a.shape)
    values, order = select(~is_number, 0, both).topk(both.shape[0])
    run = torch.zeros_like(order).scatter(0, order, run_starts(values).long().cumsum(0) - 1)
    is_known = is_number & (indices(both.shape[0], both) >= count)
    matches = torch.zeros_like(run).scatter_add(0, run, is_known.long()).gather(0, run)
    found = ((matches > 0) & is_number).index_select(0, indices(count, both)).reshape(a.shape)
    return ~found if invert else found


def true_positions(flags: Tensor) -> Tensor:
    """Of a vector. How many there are depends on the data."""
    return flags.nonzero().squeeze(1)


def true_positions_first(flags: Tensor, length: Size) -> Tensor:
    """Those of a vector, then zeros, to a length that does not depend on the data."""
    place = flags.long().cumsum(0) - 1
    slots = select(~flags | (place >= length), length, place)
    return slots.new_zeros(length + 1).scatter(0, slots, indices(flags.shape[0], flags))[:length]


@formulates("a gather at the mask's positions", "masked_select")
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return flat(x).index_select(0, true_positions(flat(mask)))


@formulates("the positions of a vector, with no coordinates", "nonzero")
def nonzero_of_scalar(x: Tensor) -> Tensor:
    require(x.dim() == 0, "rank 0")
    row = x.new_zeros(1, 1, dtype=torch.int64)
    rows: Tensor = torch.ops.aten.index.Tensor(row, [flat(x) != 0])
    return rows[:, :0]


@formulates("positions from a running count", "nonzero_static")
def nonzero_static(x: Tensor, size: Size, fill: int) -> Tensor:
    require(x.dim() > 0, "an axis")
    flags = flat(widened(x) != 0)
    rest, columns = true_positions_first(flags, size), []
    for length in reversed(x.shape):
        divisor = like(length, rest).clamp(min=1)
        columns.append(rest % divisor)
        rest = rest // divisor
    return select(
        (indices(size, x) >= total(flags)).unsqueeze(1), fill, torch.stack(columns[::-1], 1)
    )


@formulates("the starts of runs", "unique_consecutive")
def unique_consecutive(
    x: Tensor, wants_inverse: bool, wants_counts: bool, dim: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    if dim is None:
        source, starts = flat(x), run_starts(flat(widened(x)))
    else:
        source, columns = x, widened(x).movedim(dim, -1)
        starts = total(run_starts(columns), range(x.dim() - 1)) > 0
    firsts = true_positions(starts)
    run = starts.long().cumsum(0) - 1
    counts = torch.zeros_like(firsts).scatter_add(0, run, torch.ones_like(run))
    values = source.index_select(dim or 0, firsts)
    if dim is not None:
        return values, run, counts
    nothing = run.new_zeros(0)
    inverse = run.reshape(x.shape) if wants_inverse else nothing
    return values, inverse, counts if wants_counts else nothing


@formulates("the distinct slices, in sorted order", "unique_dim")
def unique_slices(x: Tensor, dim: int, *_: bool) -> tuple[Tensor, Tensor, Tensor]:
    moved = widened(x).movedim(dim, 0)
    rows = moved.reshape(moved.shape[0], width := math.prod(moved.shape[1:]))
    if isinstance(width, int) and width <= _FEW:
        order = indices(rows.shape[0], x)
        for column in reversed(range(width)):
            order = order.gather(0, stable_order(rows[:, column].gather(0, order)))
    else:  # Each row's rank, from a comparison of all pairs.
        a, b = padded(rows, 1, after=1).unsqueeze(1), padded(rows, 1, after=1).unsqueeze(0)
        deciding = first_true(a != b).clamp(max=width)
        order = stable_order(total((a > b).long().gather(2, deciding), [1, 2]))
    values, run, counts = unique_consecutive(x.index_select(dim, order), True, True, dim)
    return values, torch.zeros_like(run).scatter(0, order, run), counts


def _as_size(count: Tensor) -> Size:
    size = count.item()
    torch._check(size >= 0)
    return size


@formulates("counting by a scattered sum", "bincount")
def bincount(x: Tensor, weights: Tensor | None, least: Size) -> Tensor:
    bins = cast(x, torch.int64)
    length = _as_size(torch.cat([bins + 1, like(least, bins).unsqueeze(0)]).amax(0))
    if weights is None:
        amounts = torch.ones_like(bins)
    else:
        amounts = weights if weights.dtype == torch.float32 else cast(weights, torch.float64)
    return amounts.new_zeros(length).scatter_add(0, bins, amounts)


@formulates("counting by a scattered sum", "histc")
def histc(x: Tensor, bins: int, start: float, stop: float) -> Tensor:
    values = flat(widened(x))
    low, high = like(start, values), like(stop, values)
    if start == stop:
        low = padded(values, 0, after=1, value=math.inf).amin(0)
        high = padded(values, 0, after=1, value=-math.inf).amax(0)
        low, high = torch.where(low == high, low - 1, low), torch.where(low == high, high + 1, high)
    inside = (values >= low) & (values <= high)
    place = select(~inside, 0, (values - low) * bins / (high - low)).long().clamp(max=bins - 1)
    return cast(place.new_zeros(bins).scatter_add(0, place, inside.long()), x.dtype)


@formulates("repeats from a running count", "repeat_interleave.Tensor")
def repeated_positions(repeats: Tensor, length: Size | None) -> Tensor:
    counts = cast(repeats, torch.int64)
    length = _as_size(total(counts)) if length is None else length
    # Each position is the number of runs that have ended by it.
    ends = counts.new_zeros(length + 1).scatter_add(0, counts.cumsum(0), torch.ones_like(counts))
    return cast(ends.cumsum(0).index_select(0, indices(length, counts)), repeats.dtype)


@formulates("a gather at repeated positions", "repeat_interleave.self_Tensor")
def repeat_interleave(x: Tensor, repeats: Tensor, dim: int | None, length: Size | None) -> Tensor:
    x, dim = (flat(x), 0) if dim is None else (x, dim)
    return x.index_select(dim, repeated_positions(repeats.expand(x.shape[dim]), length))
