"""Normalizations from their definitions, with the statistics that PyTorch returns beside them."""

import math
from collections.abc import Sequence

from torch import Tensor

from opcheck.mend.formulations.basics import Size, cast, like, require, total, widened
from opcheck.mend.formulations.registry import formulates


def _moments(x: Tensor, dims: Sequence[int]) -> tuple[Tensor, Tensor]:
    count = like(math.prod(x.shape[dim] for dim in dims), x)
    mean = total(x, dims, keepdim=True) / count
    return mean, total((x - mean) * (x - mean), dims, keepdim=True) / count


def _inverse_deviation(variance: Tensor, eps: float) -> Tensor:
    return (variance + like(eps, variance)).sqrt().reciprocal()


def _by_channel(values: Tensor, x: Tensor) -> Tensor:
    return widened(values).reshape(x.shape[1], *[1] * (x.dim() - 2))


def _scaled_by_channel(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * _by_channel(weight, x)
    return x if bias is None else x + _by_channel(bias, x)


@formulates("batch norm from its definition", "_native_batch_norm_legit_functional")
def batch_norm(
    source: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    x, channels = widened(source), source.shape[1]
    running = [each for each in (running_mean, running_variance) if each is not None]
    if not training:
        mean, variance = (_by_channel(each, x) for each in running)
        result = _scaled_by_channel((x - mean) * _inverse_deviation(variance, eps), weight, bias)
        saved = (running[0].new_zeros(0), running[0].new_zeros(0))
        return cast(result, source.dtype), *saved, *(each.clone() for each in running)
    dims = [0, *range(2, x.dim())]
    mean, variance = _moments(x, dims)
    inverse = _inverse_deviation(variance, eps)
    result = _scaled_by_channel((x - mean) * inverse, weight, bias)
    count = like(math.prod(x.shape[dim] for dim in dims), x)
    updated = [
        cast(old * like(1 - momentum, x) + new.reshape(channels) * like(momentum, x), old.dtype)
        for old, new in zip(running, (mean, variance * count / (count - 1)), strict=False)
    ]
    dtype = source.dtype if weight is None else weight.dtype
    statistics = (cast(each.reshape(channels), dtype) for each in (mean, inverse))
    return cast(result, source.dtype), *statistics, *updated


@formulates("batch norm from its definition", "_native_batch_norm_legit_no_training")
def batch_norm_frozen(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    return batch_norm(x, weight, bias, mean, variance, False, momentum, eps)[:3]


@formulates("batch norm from its definition", "_native_batch_norm_legit.no_stats")
def batch_norm_untracked(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    require(training, "statistics")
    return batch_norm(x, weight, bias, None, None, True, momentum, eps)


@formulates("group norm from its definition", "native_group_norm")
def group_norm_and_statistics(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    batch: Size,
    channels: Size,
    area: Size,
    groups: int,
    eps: float,
) -> tuple[Tensor, ...]:
    grouped = widened(x).reshape(batch, groups, channels // groups * area)
    mean, variance = _moments(grouped, [2])
    inverse = _inverse_deviation(variance, eps)
    result = _scaled_by_channel(((grouped - mean) * inverse).reshape(x.shape), weight, bias)
    return tuple(cast(each, x.dtype) for each in (result, mean.squeeze(2), inverse.squeeze(2)))


@formulates("group norm from its definition", "group_norm")
def group_norm(
    x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, _cudnn: bool
) -> Tensor:
    sizes = x.shape[0], x.shape[1], math.prod(x.shape[2:])
    return group_norm_and_statistics(x, weight, bias, *sizes, groups, eps)[0]


@formulates("instance norm from its definition", "instance_norm")
def instance_norm(
    source: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    own_statistics: bool,
    momentum: float,
    eps: float,
    _cudnn: bool,
) -> Tensor:
    if not own_statistics:
        return batch_norm(source, weight, bias, mean, variance, False, momentum, eps)[0]
    require(mean is None, "no running statistics to update")
    x = widened(source)
    mean, variance = _moments(x, range(2, x.dim()))
    result = _scaled_by_channel((x - mean) * _inverse_deviation(variance, eps), weight, bias)
    return cast(result, source.dtype)


@formulates("layer norm from its definition", "native_layer_norm")
def layer_norm_and_statistics(
    source: Tensor, shape: Sequence[Size], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, ...]:
    x = widened(source)
    mean, variance = _moments(x, range(x.dim() - len(shape), x.dim()))
    inverse = _inverse_deviation(variance, eps)
    result = (x - mean) * inverse
    result = result if weight is None else result * widened(weight)
    result = result if bias is None else result + widened(bias)
    return tuple(cast(each, source.dtype) for each in (result, mean, inverse))


@formulates("layer norm from its definition", "layer_norm")
def layer_norm(
    x: Tensor,
    shape: Sequence[Size],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    _cudnn: bool,
) -> Tensor:
    return layer_norm_and_statistics(x, shape, weight, bias, eps)[0]
