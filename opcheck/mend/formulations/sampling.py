"""Grid sampling in two and three dimensions, as one gather of every point's neighbours."""

import math

import torch
from torch import Tensor

from opcheck.mend.formulations.basics import (
    Size,
    cast,
    like,
    padded,
    require,
    select,
    total,
    widened,
)
from opcheck.mend.formulations.registry import formulates

_LINEAR, _NEAREST = 0, 1
_ZEROS, _REFLECTION = 0, 2


def _in_pixels(coordinate: Tensor, size: Size, padding: int, aligned: bool) -> Tensor:
    length = like(size, coordinate)
    last = length - 1
    pixel = (coordinate + 1) / 2 * last if aligned else ((coordinate + 1) * length - 1) / 2
    if padding == _REFLECTION:
        edge, span = (0.0, last.clamp(min=1)) if aligned else (-0.5, length)
        folded = torch.fmod((pixel - edge).abs(), span * 2)
        pixel = torch.where(folded < span, folded, span * 2 - folded) + edge
    return pixel if padding == _ZEROS else torch.minimum(pixel.clamp(min=0), last)


@formulates(
    "a gather of each point's neighbours", "grid_sampler", "grid_sampler_2d", "grid_sampler_3d"
)
def grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, aligned: bool) -> Tensor:
    require(mode in (_LINEAR, _NEAREST), "linear or nearest sampling")
    (batch, channels, *sizes), points = x.shape, math.prod(grid.shape[1:-1])
    coordinates = widened(grid).reshape(batch, points, len(sizes))
    # By batch, point and neighbour. Each axis doubles the neighbours of linear sampling.
    weights = torch.ones_like(coordinates[:, :, :1])
    positions, outside = torch.zeros_like(weights, dtype=torch.int64), weights == 0
    for axis, size in enumerate(sizes):
        column = len(sizes) - 1 - axis
        pixel = _in_pixels(coordinates[:, :, column : column + 1], size, padding, aligned)
        below = pixel.floor()
        sides = [pixel.round()] if mode == _NEAREST else [below, below + 1]
        if mode == _LINEAR:
            weights = torch.cat([weights * (below + 1 - pixel), weights * (pixel - below)], 2)
        away = [~((side >= 0) & (side < like(size, side))) for side in sides]
        steps = [select(off, 0, side).long() for off, side in zip(away, sides, strict=True)]
        positions = torch.cat([positions * size + step for step in steps], 2)
        outside = torch.cat([outside | off for off in away], 2)

    volume, neighbours = math.prod(sizes), positions.shape[2]
    cells = padded(widened(x).reshape(batch, channels, volume), 2, after=1)
    slots = select(outside, volume, positions).reshape(batch, 1, points * neighbours)
    taken = cells.gather(2, slots.expand(-1, channels, -1))
    taken = taken.reshape(batch, channels, points, neighbours)
    result = total(taken * select(outside, 0, weights).unsqueeze(1))
    return cast(result.reshape(batch, channels, *grid.shape[1:-1]), x.dtype)
