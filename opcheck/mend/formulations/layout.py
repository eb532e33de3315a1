"""Ops that only move values, as gathers and reshapes that need no fixed size."""

from collections.abc import Sequence

import torch
from torch import Tensor

from opcheck.mend.formulations.basics import (
    Size,
    cast,
    flat,
    indices,
    is_size,
    like,
    require,
    select,
    take,
    widened,
)
from opcheck.mend.formulations.registry import formulates


@formulates("padding as a gather", "pad")
def pad(x: Tensor, widths: Sequence[Size], mode: str, _value: float | None = None) -> Tensor:
    require(mode != "constant", "a mode that copies values")
    for pair in range(len(widths) // 2):
        dim, (before, after) = x.dim() - 1 - pair, widths[2 * pair : 2 * pair + 2]
        size = x.shape[dim]
        sources = indices(size + before + after, x) - before
        if mode == "circular":  # What is cropped does not come round again.
            start = torch.sym_max(-before, 0)
            period = like(size - start - torch.sym_max(-after, 0), sources)
            sources = (sources - start) % period + start
        elif mode == "reflect":
            sources = size - 1 - (size - 1 - sources.abs()).abs()
        else:
            sources = torch.minimum(sources.clamp(min=0), like(size - 1, sources))
        x = x.index_select(dim, sources)
    return x


@formulates("padding as a gather", *(f"reflection_pad{n}d" for n in (1, 2, 3)), mode="reflect")
@formulates("padding as a gather", *(f"replication_pad{n}d" for n in (1, 2, 3)), mode="replicate")
def pad_by_mode(x: Tensor, widths: Sequence[Size], *, mode: str) -> Tensor:
    return pad(x, widths, mode)


@formulates("a reshape that drops only axes of size 1", "squeeze.dim", "squeeze.dims")
def squeeze(x: Tensor, dims: int | Sequence[int]) -> Tensor:
    named = {dim % max(x.dim(), 1) for dim in ([dims] if isinstance(dims, int) else dims)}
    kept = [size for dim, size in enumerate(x.shape) if dim not in named or not is_size(size, 1)]
    return x.reshape(kept)


@formulates("a plain copy", "prims::view_of")
def view_of(x: Tensor) -> Tensor:
    return x.clone()


def _in_storage_order(x: Tensor) -> Tensor:
    order = x.dim_order()
    stored = x.permute(order) if order else x
    require(stored.is_contiguous(), "a tensor with no gaps in memory")
    return flat(stored)


@formulates("a gather in the order of the storage", "as_strided", "as_strided_copy")
def as_strided(
    x: Tensor, sizes: Sequence[Size], strides: Sequence[Size], offset: Size | None
) -> Tensor:
    start = 0 if offset is None else offset - x.storage_offset()
    last = start + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    if all(isinstance(each, int) for each in (start, last, x.numel())):
        require(start >= 0 and last < x.numel(), "a view that stays inside its input")
    positions = torch.scalar_tensor(start, dtype=torch.int64, device=x.device)
    for size, stride in zip(sizes, strides, strict=True):
        positions = positions.unsqueeze(-1) + indices(size, x) * stride
    return take(_in_storage_order(x), 0, positions)


@formulates("a choice between the tensor and its new diagonal", "diagonal_scatter")
def diagonal_scatter(x: Tensor, source: Tensor, offset: int, first: int, second: int) -> Tensor:
    matrices = widened(x).movedim((first, second), (-2, -1))
    rows, columns = indices(x.shape[first], x).unsqueeze(1), indices(x.shape[second], x)
    elsewhere = columns - rows != offset
    places = select(elsewhere, source.shape[-1], torch.minimum(rows, columns))
    diagonal = torch.constant_pad_nd(widened(cast(source, x.dtype)), [0, 1])
    result = torch.where(elsewhere, matrices, take(diagonal, -1, places))
    return cast(result.movedim((-2, -1), (first, second)), x.dtype)


@formulates("dropout that is switched off, as a copy", "native_dropout")
def idle_dropout(x: Tensor, chance: float, training: bool | None) -> tuple[Tensor, Tensor]:
    require(training is False or chance == 0, "nothing to drop")
    return x.clone(), torch.ones_like(x, dtype=torch.bool)
