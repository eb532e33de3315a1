"""Pooling, one axis at a time, over windows whose positions are computed from the sizes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from opcheck.mend.formulations.basics import (
    Size,
    cast,
    first_true,
    indices,
    like,
    per_axis,
    select,
    take,
    total,
    widened,
)
from opcheck.mend.formulations.registry import formulates


@dataclass(frozen=True)
class _Windows:
    """Along one axis: each output's first and last input, and the most inputs that one has."""

    first: Tensor
    last: Tensor
    width: Size
    step: int = 1

    def positions(self) -> tuple[Tensor, Tensor]:
        """By output and place in the window, and which of them only repeat the last input."""
        wanted = self.first.unsqueeze(1) + indices(self.width, self.first) * self.step
        beyond = wanted > self.last.unsqueeze(1)
        return torch.where(beyond, self.last.unsqueeze(1), wanted), beyond


def _adaptive(x: Tensor, outputs: Sequence[Size]) -> list[_Windows]:
    windows = []
    for size, count in zip(x.shape[-len(outputs) :], outputs, strict=True):
        output = indices(count, x)
        first, last = output * size // count, ((output + 1) * size - 1) // count
        windows.append(_Windows(first, last, size // torch.sym_max(count, 1) + 2))
    return windows


def _starts(x: Tensor, size: Size, span: int, stride: int, padding: int, ceil_mode: bool) -> Tensor:
    count = (size + 2 * padding - span + stride + (stride - 1 if ceil_mode else 0)) // stride
    if ceil_mode:  # No window starts in the padding at the end.
        count = torch.sym_min(count, (size + padding + stride - 1) // stride)
    return indices(count, x) * stride - padding


def _averages(x: Tensor, windows: Sequence[_Windows], divisors: Sequence[Tensor]) -> Tensor:
    result = widened(x)
    for dim, (window, divisor) in enumerate(zip(windows, divisors, strict=True), -len(windows)):
        positions, beyond = window.positions()
        trailing = [1] * (-1 - dim)
        taken = select(beyond.reshape(*beyond.shape, *trailing), 0, take(result, dim, positions))
        result = total(taken, dim) / divisor.reshape(*divisor.shape, *trailing).to(result.dtype)
    return cast(result, x.dtype)


def _best(windows: Tensor) -> Tensor:
    """Along the last axis. As in PyTorch, the last NaN wins, or else the first maximum."""
    last = windows.dim() - 1
    best = first_true(windows == windows.amax(last, keepdim=True))
    if not windows.is_floating_point():
        return best
    last_nan = (windows.isnan().long() * (indices(windows.shape[-1], best) + 1)).amax(last, True)
    return torch.where(last_nan > 0, last_nan - 1, best)


def _maxima(x: Tensor, windows: Sequence[_Windows]) -> tuple[Tensor, Tensor]:
    """With their flat indices."""
    plane = x.shape[-len(windows) :]
    values, origins = widened(x), indices(math.prod(plane), x).reshape(plane).expand(x.shape)
    for dim, window in zip(range(-1, -len(windows) - 1, -1), reversed(windows), strict=True):
        positions, _ = window.positions()
        values, origins = (
            take(each, dim, positions).movedim(dim, -1) for each in (values, origins)
        )
        best, last = _best(values), values.dim() - 1
        values, origins = (each.gather(last, best).squeeze(last) for each in (values, origins))
    return cast(values, x.dtype), origins


def _ranks(pattern: str) -> list[str]:
    return [pattern.format(rank) for rank in (1, 2, 3)]


@formulates(
    "averages over windows computed from the sizes",
    *_ranks("adaptive_avg_pool{}d"),
    *("_adaptive_avg_pool2d", "_adaptive_avg_pool3d"),
)
def adaptive_average(x: Tensor, outputs: Sequence[Size]) -> Tensor:
    windows = _adaptive(x, outputs)
    return _averages(x, windows, [window.last - window.first + 1 for window in windows])


@formulates("maxima over windows computed from the sizes", *_ranks("adaptive_max_pool{}d"))
def adaptive_maximum(x: Tensor, outputs: Sequence[Size]) -> tuple[Tensor, Tensor]:
    return _maxima(x, _adaptive(x, outputs))


@formulates("maxima over the drawn windows", "fractional_max_pool2d", "fractional_max_pool3d")
def fractional_maximum(
    source: Tensor, kernel: Sequence[int], outputs: Sequence[int], samples: Tensor
) -> tuple[Tensor, Tensor]:
    """Each plane has windows of its own, so they are gathered from the flattened plane."""
    rank = len(outputs)
    x = widened(source if source.dim() == rank + 2 else source.unsqueeze(0))
    draws = widened(samples.flip(2) if rank == 2 else samples)[: x.shape[0]]
    positions = like(0, indices(0, x))
    for axis, (size, width, count) in enumerate(zip(x.shape[2:], kernel, outputs, strict=True)):
        draw, output = draws[:, :, axis : axis + 1], indices(count, x)
        spacing = like(size - width, x) / max(count - 1, 1)
        starts = ((output.to(x.dtype) + draw) * spacing).long() - (draw * spacing).long()
        own = select(output == count - 1, size - width, starts).unsqueeze(3) + indices(width, x)
        shape = [1] * 2 * rank
        shape[axis], shape[rank + axis] = count, width
        positions = positions * size + own.reshape(*x.shape[:2], *shape)
    planes = x.reshape(*x.shape[:2], math.prod(x.shape[2:]))
    positions = positions.reshape(*x.shape[:2], math.prod(outputs), math.prod(kernel))
    values = planes.gather(2, positions.flatten(2)).reshape(positions.shape)
    best, shape = _best(values), [*source.shape[:-rank], *outputs]
    maxima = cast(values.gather(3, best), source.dtype)
    return maxima.reshape(shape), positions.gather(3, best).reshape(shape)


@formulates("window sums over PyTorch's divisor", "avg_pool1d", rank=1)
@formulates("window sums over PyTorch's divisor", "avg_pool2d", rank=2)
@formulates("window sums over PyTorch's divisor", "avg_pool3d", rank=3)
def average(
    x: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    counts_padding: bool,
    override: int | None = None,
    *,
    rank: int,
) -> Tensor:
    windows: list[_Windows] = []
    divisors = []
    settings = (per_axis(each, rank) for each in (kernel, stride or kernel, padding))
    for size, width, step, pad in zip(x.shape[-rank:], *settings, strict=True):
        start = _starts(x, size, width, step, pad, ceil_mode)
        end = torch.minimum(start + width, like(size + pad, start))
        window = _Windows(start.clamp(min=0), torch.minimum(end, like(size, end)) - 1, width)
        if override is not None:
            divisors.append(torch.full_like(start, 1 if windows else override))
        else:
            divisors.append(end - start if counts_padding else window.last - window.first + 1)
        windows.append(window)
    return _averages(x, windows, divisors)


@formulates("a pool over one row", "max_pool1d")
def maximum_in_a_row(
    x: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
) -> Tensor:
    settings = (per_axis(each, 1)[0] for each in (kernel, stride or kernel, padding, dilation))
    width, step, pad, gap = settings
    window = (1, width), (1, step), (0, pad), (1, gap)
    return torch.max_pool2d(x.unsqueeze(-2), *window, ceil_mode).squeeze(-2)


def maximum(
    x: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
    *,
    rank: int,
    with_indices: bool,
) -> Tensor | tuple[Tensor, Tensor]:
    windows = []
    settings = (per_axis(each, rank) for each in (kernel, stride or kernel, padding, dilation))
    for size, width, step, pad, gap in zip(x.shape[-rank:], *settings, strict=True):
        start = _starts(x, size, (width - 1) * gap + 1, step, pad, ceil_mode)
        first = torch.where(start < 0, start % gap, start)
        last = start + ((size - 1 - start) // gap).clamp(max=width - 1) * gap
        windows.append(_Windows(first, last, width, gap))
    values, origins = _maxima(x, windows)
    return (values, origins) if with_indices else values


for _rank in (1, 2, 3):
    for _suffix in ("", "_with_indices"):
        _op = f"max_pool{_rank}d{_suffix}"
        formulates("window maxima that keep NaN", _op, rank=_rank, with_indices=bool(_suffix))(
            maximum
        )
