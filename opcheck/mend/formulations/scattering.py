"""Writing at indices, with every reduction, and with masks."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from opcheck.mend.formulations.basics import (
    Operand,
    as_tensor,
    cast,
    flat,
    indices,
    is_size,
    like,
    padded,
    require,
    select,
    total,
    widened,
)
from opcheck.mend.formulations.ordering import run_starts, stable_order
from opcheck.mend.formulations.registry import formulates
from opcheck.mend.formulations.searching import true_positions_first


def _flat_positions(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """Where in ``flat(x)`` each entry of a gather's or a scatter's index points."""
    index = cast(index, torch.int64)
    if x.dim() == 0 or index.dim() != x.dim():
        return flat(index)
    position = like(0, index)
    for axis, size in enumerate(x.shape):
        own = indices(index.shape[axis], x).reshape(index.shape[axis], *[1] * (x.dim() - 1 - axis))
        position = position * size + (index if axis == dim % x.dim() else own)
    return flat(position)


def _flat_source(source: Tensor, index: Tensor) -> Tensor:
    """PyTorch allows a source that is larger than the index, and ONNX does not."""
    for axis, size in enumerate(index.shape if source.dim() else ()):
        source = source.index_select(axis, indices(size, source))
    return flat(widened(source if source.dim() else source.expand(index.shape)))


def _added(row: Tensor, positions: Tensor, values: Tensor) -> Tensor:
    return row.scatter_reduce(0, positions, values, "sum")


def _reduced(x: Tensor, positions: Tensor, values: Tensor, how: str, with_self: bool) -> Tensor:
    row = flat(widened(x))
    hits = positions.new_zeros(row.shape).scatter_add(0, positions, torch.ones_like(positions))
    if how in ("amax", "amin"):
        # Sorted by position, and within one by value, the first of each run wins.
        order = stable_order(values, descending=how == "amax")
        order = order.gather(0, stable_order(positions.gather(0, order)))
        targets = positions.gather(0, order)
        slots = select(~run_starts(targets), row.shape[0], targets)
        result = padded(row, 0, after=1).scatter(0, slots, values.gather(0, order))[:-1]
        if with_self:
            result = torch.where(row > result if how == "amax" else row < result, row, result)
        if row.is_floating_point():
            missing = torch.zeros_like(hits).scatter_add(0, positions, values.isnan().long()) > 0
            result = select(missing | row.isnan() if with_self else missing, math.nan, result)
    elif how == "prod":
        start = row if with_self else select(hits > 0, 1, row)
        result = start.scatter_reduce(0, positions, values, "prod")
    else:
        result = (row if with_self else select(hits > 0, 0, row)).scatter_add(0, positions, values)
        if how == "mean":
            count = hits + 1 if with_self else hits.clamp(min=1)
            result = result / count.to(row.dtype) if row.is_floating_point() else result // count
    return cast(result.reshape(x.shape), x.dtype)


@formulates("a scatter on the flattened tensor", "scatter_reduce.two")
def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, how: str, with_self: bool
) -> Tensor:
    require(how != "prod", "another reduction than prod")
    return _reduced(x, _flat_positions(x, dim, index), _flat_source(source, index), how, with_self)


@formulates("a scatter on the flattened tensor", "scatter.reduce", "scatter.value_reduce")
def scatter_combining(x: Tensor, dim: int, index: Tensor, source: Operand, how: str) -> Tensor:
    values = _flat_source(as_tensor(source, x.dtype), index)
    how = "sum" if how == "add" else "prod"
    return _reduced(x, _flat_positions(x, dim, index), values, how, True)


@formulates("a scatter on the flattened tensor", "scatter_add")
def scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    row = _added(flat(widened(x)), _flat_positions(x, dim, index), _flat_source(source, index))
    return cast(row.reshape(x.shape), x.dtype)


@formulates("a scatter on the flattened tensor", "scatter.src", "scatter.value")
def scatter(x: Tensor, dim: int, index: Tensor, source: Operand) -> Tensor:
    values = _flat_source(as_tensor(source, x.dtype), index)
    row = flat(widened(x)).index_put((_flat_positions(x, dim, index),), values)
    return cast(row.reshape(x.shape), x.dtype)


@formulates("a scatter on the flattened tensor", "index_reduce")
def index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, how: str, with_self: bool
) -> Tensor:
    if source.dim():
        trailing = [1] * (source.dim() - 1 - dim % source.dim())
        index = index.reshape(source.shape[dim], *trailing).expand(source.shape)
    return _reduced(x, _flat_positions(x, dim, index), flat(widened(source)), how, with_self)


def _from_start(index: Tensor, size: Operand) -> Tensor:
    index = cast(index, torch.int64)
    return torch.where(index < 0, index + size, index)


@formulates("a scatter on the flattened tensor", "put")
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    row = flat(widened(x))
    write = row.scatter_add if accumulate else row.scatter
    row = write(0, _from_start(flat(index), row.shape[0]), flat(widened(source)))
    return cast(row.reshape(x.shape), x.dtype)


@formulates("a scatter of whole rows", "index_put", "_unsafe_index_put")
def index_put(
    x: Tensor, given: Sequence[Tensor | None], values: Tensor, accumulate: bool
) -> Tensor:
    indexed: list[int] = []
    parts: list[tuple[Tensor, Operand]] = []
    axis = 0
    for index in given:
        covers = index.dim() if index is not None and _is_mask(index) else 1
        if index is not None:
            indexed += range(axis, axis + covers)
            parts.append((index, math.prod(x.shape[axis : axis + covers])))
        axis += covers
    require(bool(indexed), "an index")
    others = [dim for dim in range(x.dim()) if dim not in indexed]
    rest, count = [x.shape[dim] for dim in others], math.prod(size for _, size in parts)
    masked = any(_is_mask(index) for index, _ in parts)
    targets = _masked_targets(parts, count) if masked else _targets(parts)

    # Indices that stand together keep their place among the axes of the values. Others go first.
    place = indexed[0] if indexed[-1] - indexed[0] + 1 == len(indexed) else 0
    rank = len(rest) + targets.dim()
    values = widened(values).reshape(([1] * rank + list(values.shape))[values.dim() :])
    if masked and not is_size(values.shape[place], 1):
        wanted = indices(targets.shape[0], x).clamp(max=values.shape[place] - 1).clamp(min=0)
        values = padded(values, place, after=1).index_select(place, wanted)
    values = values.expand([*rest[:place], *targets.shape, *rest[place:]])
    entries = math.prod(targets.shape)
    values = values.reshape(*rest[:place], entries, *rest[place:]).movedim(place, 0)

    moved = widened(x).permute(*indexed, *others)
    rows = padded(moved.reshape(count, *rest), 0, after=1)
    slots = targets.reshape(entries, *[1] * len(rest)).expand(values.shape)
    rows = rows.scatter_add(0, slots, values) if accumulate else rows.scatter(0, slots, values)
    back = [[*indexed, *others].index(dim) for dim in range(x.dim())]
    return cast(rows[:-1].reshape(moved.shape).permute(back), x.dtype)


def _is_mask(index: Tensor) -> bool:
    return index.dtype in (torch.bool, torch.uint8)


def _targets(parts: Sequence[tuple[Tensor, Operand]]) -> Tensor:
    targets = _from_start(*parts[0])
    for index, size in parts[1:]:
        targets = targets * size + _from_start(index, size)
    return targets


def _masked_targets(parts: Sequence[tuple[Tensor, Operand]], spare: Operand) -> Tensor:
    """As many as the masks could select. Those that they do not select go to a spare row."""
    require(all(_is_mask(index) or index.dim() <= 1 for index, _ in parts), "indices of rank 1")
    most = functools.reduce(torch.sym_max, (math.prod(index.shape) for index, _ in parts))
    entry = indices(most, parts[0][0])
    listed, unused = [], torch.zeros_like(entry, dtype=torch.bool)
    all_single = ~unused
    for index, size in parts:
        if _is_mask(index):
            flags = flat(cast(index, torch.bool))
            positions, count = true_positions_first(flags, most), total(flags)
        else:
            positions, count = padded(flat(index), 0, after=1), like(math.prod(index.shape), entry)
        # A single position is broadcast against the others.
        listed.append((positions.gather(0, select(entry >= count, 0, entry)), size))
        unused, all_single = unused | ((entry >= count) & (count != 1)), all_single & (count == 1)
    return select(unused | (all_single & (entry > 0)), spare, _targets(listed))
