"""Convolution as a gather of patches and one matrix product, which runs in any dtype."""

import math
from collections.abc import Sequence

from torch import Tensor

from opcheck.mend.formulations.basics import (
    Size,
    cast,
    indices,
    padded,
    per_axis,
    select,
    take,
    widened,
)
from opcheck.mend.formulations.registry import formulates

Sizes = Sequence[Size]


def _patches(
    x: Tensor, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, extra: Sizes | None
) -> Tensor:
    """By batch, channel, place in the kernel and output. ``extra`` pads a transposed output."""
    rank = len(kernel)
    settings = (per_axis(each, rank) for each in (stride, padding, dilation, extra or [0]))
    for axis, (width, step, pad, gap, more) in enumerate(zip(kernel, *settings, strict=True)):
        dim, span = 2 + 2 * axis, (width - 1) * gap + 1
        size, taps = x.shape[dim], indices(width, x).unsqueeze(1) * gap
        if extra is None:
            sources = indices((size + 2 * pad - span + step) // step, x) * step - pad + taps
        else:
            spread = indices((size - 1) * step - 2 * pad + span + more, x) + pad - taps
            sources = select(spread % step != 0, -1, spread // step)
        sources = select((sources < 0) | (sources >= size), size, sources)
        x = take(padded(x, dim, after=1), dim, sources)
    return x.permute(0, 1, *range(2, x.dim(), 2), *range(3, x.dim(), 2))


@formulates("convolution as a matrix product of patches", "convolution")
def convolution(
    source: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    extra: Sizes,
    groups: Size,
) -> Tensor:
    kernel, batched = weight.shape[2:], source.dim() == weight.dim()
    x = widened(source if batched else source.unsqueeze(0))
    patches = _patches(x, kernel, stride, padding, dilation, extra if transposed else None)
    matrix = widened(weight).reshape(groups, weight.shape[0] // groups, *weight.shape[1:])
    matrix = matrix.transpose(1, 2) if transposed else matrix
    depth, channels = math.prod(matrix.shape[2:]), groups * matrix.shape[1]
    batch, outputs = x.shape[0], patches.shape[-len(kernel) :]
    columns = patches.movedim(0, len(kernel) + 1).reshape(groups, depth, batch * math.prod(outputs))
    result = matrix.reshape(groups, matrix.shape[1], depth) @ columns
    result = result.reshape(channels, batch, *outputs).transpose(0, 1)
    if bias is not None:
        result = result + widened(bias).reshape(channels, *[1] * len(kernel))
    return cast(result if batched else result.squeeze(0), source.dtype)


@formulates("convolution as a matrix product of patches", "conv1d", "conv2d", "conv3d")
def plain(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    groups: Size,
) -> Tensor:
    return convolution(x, weight, bias, stride, padding, dilation, False, [0], groups)


@formulates(
    "convolution as a matrix product of patches",
    *("conv_transpose1d", "conv_transpose2d.input", "conv_transpose3d.input"),
)
def transposed(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    extra: Sizes,
    groups: Size,
    dilation: Sizes,
) -> Tensor:
    return convolution(x, weight, bias, stride, padding, dilation, True, extra, groups)
