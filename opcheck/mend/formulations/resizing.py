"""Resizing, one axis at a time, with PyTorch's own positions and weights."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from opcheck.mend.formulations.basics import (
    Size,
    cast,
    constant,
    indices,
    like,
    require,
    select,
    take,
    total,
    widened,
)
from opcheck.mend.formulations.registry import formulates


@dataclass(frozen=True)
class _Axis:
    """How one axis is resized."""

    size: Size
    count: Size
    factor: float | None
    aligns_corners: bool
    ratio: Tensor
    """Inputs for each output, rounded as PyTorch rounds it."""

    def outputs(self) -> Tensor:
        """Their numbers, as a column."""
        return indices(self.count, self.ratio).unsqueeze(1).to(self.ratio.dtype)

    def centres(self) -> Tensor:
        if self.aligns_corners:
            return self.outputs() * self.ratio
        # PyTorch's kernels fuse the product and the sum, and so round once.
        return cast((self.outputs() + 0.5).double() * self.ratio.double() - 0.5, self.ratio.dtype)

    def within(self, positions: Tensor) -> Tensor:
        return torch.minimum(positions.clamp(min=0), like(self.size - 1, positions))

    def is_kept(self) -> Tensor:
        return like(self.size, self.ratio) == like(self.count, self.ratio)


_Taps = tuple[Tensor, Tensor | None]
"""For each output, the inputs that it reads and their weights."""


def _axis(x: Tensor, size: Size, count: Size, factor: float | None, aligned: bool) -> _Axis:
    if aligned:
        ratio = like(size - 1, x) / like(torch.sym_max(count - 1, 1), x)
    else:
        ratio = like(1 / factor, x) if factor else like(size, x) / like(count, x)
    return _Axis(size, count, factor, aligned, ratio)


def _nearest(axis: _Axis) -> _Taps:
    return axis.within((axis.outputs() * axis.ratio).floor().long()), None


def _nearest_exact(axis: _Axis) -> _Taps:
    return axis.within(((axis.outputs() + 0.5) * axis.ratio).floor().long()), None


def _linear(axis: _Axis) -> _Taps:
    centres = torch.where(axis.is_kept(), axis.outputs(), axis.centres().clamp(min=0))
    first = axis.within(centres.long())
    part = (centres - first.to(centres.dtype)).clamp(max=1)
    return axis.within(first + indices(2, first)), torch.cat([1 - part, part], 1)


def _cubic(axis: _Axis) -> _Taps:
    centres = axis.centres()
    first = torch.minimum(centres.floor(), like(axis.size - 1, centres))
    offsets = indices(4, first) - 1
    distances = ((centres - first).clamp(max=1) - offsets.to(first.dtype)).abs()
    return axis.within(first.long() + offsets), _keys(distances, -0.75)


def _keys(distance: Tensor, slope: float = -0.5) -> Tensor:
    """The cubic convolution kernel."""
    near = (distance * (slope + 2) - (slope + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * slope
    return torch.where(distance < 1, near, select(distance >= 2, 0, far))


def _triangle(distance: Tensor) -> Tensor:
    return (1 - distance).clamp(min=0)


def _lanczos(distance: Tensor) -> Tensor:
    angle = distance * like(math.pi, distance)
    lobes = angle.sin() * (angle / 3).sin() * 3 / (angle * angle)
    return select(distance == 0, 1, select(distance >= 3, 0, lobes))


def _antialiased(kernel: Callable[[Tensor], Tensor], radius: int) -> Callable[[_Axis], _Taps]:
    def taps(axis: _Axis) -> _Taps:
        stretch = axis.ratio.clamp(min=1)
        centres = (axis.outputs() + 0.5) * axis.ratio
        first = (centres - stretch * radius + 0.5).long().clamp(min=0)
        end = torch.minimum((centres + stretch * radius + 0.5).long(), like(axis.size, first))
        if axis.factor and not axis.aligns_corners:
            width = 2 * math.ceil(radius * max(1 / axis.factor, 1)) + 1
        else:
            steps = torch.sym_max(axis.count - axis.aligns_corners, 1)
            width = 2 * radius * axis.size // steps + 2 * radius + 1
        wanted = first + indices(width, first)
        weights = kernel(((wanted.to(centres.dtype) - centres + 0.5) / stretch).abs())
        weights = select(wanted >= end, 0, weights)
        whole = total(weights, keepdim=True)
        weights = weights / select(whole == 0, 1, whole)
        # An axis that keeps its size is not filtered.
        own, only = axis.outputs().long(), (wanted == first).to(weights.dtype)
        positions = torch.where(axis.is_kept(), own, torch.minimum(wanted, end - 1))
        return axis.within(positions), torch.where(axis.is_kept(), only, weights)

    return taps


def _scaled(size: Size, factor: float) -> Size:
    if isinstance(size, int):
        return int(size * factor)
    exact = Fraction(factor)
    if exact.denominator <= 2**20:
        return size * exact.numerator // exact.denominator
    # Arithmetic on sizes is exported in float32, which would round this product differently.
    count = (constant(size, torch.float64) * constant(factor, torch.float64)).long().item()
    torch._check(count >= 1)
    return count


def resize(x: Tensor, counts: Sequence[Size] | None, *rest: Any, taps: Any, aligns: bool) -> Tensor:
    require(x.is_floating_point() or not aligns, "floating point")
    aligned, factors = (rest[0], rest[1:]) if aligns else (False, rest)
    sizes = x.shape[2:]
    if len(factors) == 1 and not isinstance(factors[0], float):  # The overload with a list.
        factors = tuple(factors[0] or [None] * len(sizes))
    counts = counts or [_scaled(size, factor) for size, factor in zip(sizes, factors, strict=True)]
    result = widened(x)
    precision = result if x.is_floating_point() else constant(0, torch.float32, x.device)
    for dim in reversed(range(len(sizes))):
        positions, weights = taps(_axis(precision, sizes[dim], counts[dim], factors[dim], aligned))
        if weights is None:
            result = result.index_select(dim + 2, positions.squeeze(1))
            continue
        weights = weights.reshape(*weights.shape, *[1] * (len(sizes) - 1 - dim))
        result = total(take(result, dim + 2, positions) * weights, dim + 3)
    return cast(result, x.dtype)


for _name, _taps, _ops in (
    ("nearest", _nearest, [f"upsample_nearest{rank}d" for rank in (1, 2, 3)]),
    ("nearest", _nearest_exact, [f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3)]),
    ("linear", _linear, ["upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"]),
    ("cubic", _cubic, ["upsample_bicubic2d"]),
    ("antialiased linear", _antialiased(_triangle, 1), ["_upsample_bilinear2d_aa"]),
    ("antialiased cubic", _antialiased(_keys, 2), ["_upsample_bicubic2d_aa"]),
    ("Lanczos", _antialiased(_lanczos, 3), ["_upsample_lanczos2d_aa"]),
):
    formulates(
        f"{_name} resizing from PyTorch's positions",
        *(op + overload for op in _ops for overload in ("", ".vec")),
        taps=_taps,
        aligns=_name != "nearest",
    )(resize)
