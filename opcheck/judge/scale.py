"""The scale on which each element of an output is judged: that of its own row and channel."""

import torch
from torch import Tensor

from opcheck.judge import limits
from opcheck.judge.compare import largest, magnitudes


def local_scale(expected: Tensor) -> tuple[Tensor, Tensor]:
    """Each element's size, and the typical size of those that it belongs with.

    That is the smallest rms among the slices that hold it. Small values may be mixed with large
    ones in every slice, so the low end of all sizes caps it.
    """
    sizes = magnitudes(expected, expected.dtype)[0]
    typical = sizes if (masked := _masked(sizes)) is None else sizes.masked_fill(masked, 0)
    sample = typical.flatten()[:: max(1, typical.numel() // limits.SAMPLE_SIZE) | 1]
    sample = sample[sample > 0]
    if not len(sample):
        return sizes, sizes.new_zeros(())
    low = sample.kthvalue(1 + int(len(sample) * limits.LOW_QUANTILE)).values
    top = largest(typical)
    rms = least_mean((typical / top).square_()).sqrt_().mul_(top)
    return sizes, rms.clamp_(max=low * limits.TIMES_LOW_QUANTILE)


def least_mean(values: Tensor) -> Tensor:
    """For each element, the least mean of the whole, its row and its channel on any axis."""
    axes = [axis for axis, size in enumerate(values.shape) if size > 1]
    least = values.mean()
    if len(axes) > 1:
        for axis in axes:
            least = least.minimum(values.mean([a for a in axes if a != axis], keepdim=True))
        least = least.minimum(values.mean(axes[-1], keepdim=True))
    return least


def _masked(sizes: Tensor) -> Tensor | None:
    """Elements at one huge value, such as -1e9, far from all others. They would swamp any mean."""
    top = largest(sizes)
    if top < limits.SMALLEST_MASK:
        return None
    masked = sizes > top * limits.MASK_SPREAD
    is_spread = bool(torch.any(sizes[masked] < top * (1 - limits.MASK_SPREAD)))
    return None if masked.all() or is_spread else masked
