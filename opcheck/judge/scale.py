"""The scale on which each element of an output is judged: that of its own row and channel."""

import math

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
    sample = _nonzero_sample(typical)
    if not len(sample):
        return sizes, sizes.new_zeros(())
    low = quantile(sample, limits.LOW_QUANTILE)
    return sizes, _least_rms(typical).clamp_(max=low * limits.TIMES_LOW_QUANTILE)


def noticeable_scale(expected: Tensor) -> Tensor:
    """What an error must be a fair share of for a user to see it. Tails do not count."""
    sizes = magnitudes(expected, expected.dtype)[0]
    typical = sizes if (masked := _masked(sizes)) is None else sizes.masked_fill(masked, 0)
    least = limits.FAINTEST_SLICE * magnitudes(typical, typical.dtype)[1]
    return sizes + (_least_rms(typical).clamp_(min=least) if least else 0)


def has_faint_channels(output: Tensor) -> bool:
    """A guess, for a feature map behind a ReLU: no share of its scale will cover the rounding."""
    if output.dtype != torch.float32 or output.ndim < 3 or output.layout != torch.strided:
        return False
    return bool((_sample(output) == 0).float().mean() > limits.RECTIFIED_SHARE)


def without_outliers(expected: Tensor) -> float:
    """The most that the rms may count for, so that a few huge elements do not set the scale."""
    sample = _nonzero_sample(magnitudes(_sample(expected), expected.dtype)[0])
    bulk = float(quantile(sample, 1 - limits.JUMPING_SHARE)) if len(sample) else 0.0
    return max(limits.LEAST_CAPPED_SCALE, limits.TIMES_BULK * bulk)


def quantile(values: Tensor, share: float) -> Tensor:
    sample = _sample(values)
    return sample.kthvalue(1 + int((len(sample) - 1) * share)).values


def least_mean(values: Tensor, counted: Tensor | None = None) -> Tensor:
    """For each element, the least mean of the whole, its row and its channel on any axis.

    ``counted`` marks the elements that count, and the others must be 0. A slice in which that
    leaves only a few says nothing.
    """
    axes = [axis for axis, size in enumerate(values.shape) if size > 1]
    slices = [*([a for a in axes if a != axis] for axis in axes), axes[-1:]]
    least = values.mean() if counted is None else values.sum() / counted.sum()
    for over in slices if len(axes) > 1 else ():
        mean = values.mean(over, keepdim=True)
        if counted is not None:
            count, size = counted.sum(over, keepdim=True), values.numel() // mean.numel()
            mean = (mean * size / count).where(count >= min(size, limits.FEWEST_MOVING), math.inf)
        least = least.minimum(mean)
    return least


def _least_rms(sizes: Tensor) -> Tensor:
    top = largest(sizes)
    return least_mean((sizes / top).square_()).sqrt_().mul_(top)


def _sample(values: Tensor) -> Tensor:
    return values.flatten()[:: max(1, values.numel() // limits.SAMPLE_SIZE) | 1]


def _nonzero_sample(sizes: Tensor) -> Tensor:
    sample = _sample(sizes)
    return sample[sample > 0]


def _masked(sizes: Tensor) -> Tensor | None:
    """Elements at one huge value, such as -1e9, far from all others. They would swamp any mean."""
    top = largest(sizes)
    if top < limits.SMALLEST_MASK:
        return None
    masked = sizes > top * limits.MASK_SPREAD
    is_spread = bool(torch.any(sizes[masked] < top * (1 - limits.MASK_SPREAD)))
    return None if masked.all() or is_spread else masked
