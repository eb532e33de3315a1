"""The values that each op accepts: indices in range, variances positive, divisors non-zero.

A domain takes an argument's ordinary values and all arguments by name, and returns valid values.
It may use torch's global generator, which is seeded.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from opcheck.fx import tensors
from opcheck.fx.call import Call
from opcheck.support.errors import InputError, root_cause

Arguments = Mapping[str, Any]
Domain = Callable[[Any, Arguments], Any]


def between(low: float, high: float) -> Domain:
    """Both ends included."""

    def draw(values: Tensor, arguments: Arguments) -> Tensor:
        if values.is_complex() or values.dtype == torch.bool:
            return values
        if values.is_floating_point():
            return torch.empty(values.shape, dtype=torch.float64).uniform_(low, high)
        return torch.randint(math.ceil(low), math.floor(high) + 1, values.shape)

    return draw


def _scaled(factor: float) -> Domain:
    return lambda values, _: values * factor if values.is_floating_point() else values


def away_from_zero(values: Tensor, arguments: Arguments) -> Tensor:
    if values.is_floating_point():
        return torch.copysign(values.abs() + 0.5, values)
    return torch.where(values == 0, torch.ones_like(values), values)


def _below(bound: Callable[[Arguments], int]) -> Domain:
    return lambda values, arguments: torch.randint(max(bound(arguments), 1), values.shape)


def _length(arguments: Arguments) -> int:
    source = arguments["self"]
    return int(source.shape[arguments["dim"]]) if source.ndim else 1


def _distinct_along_dim(index: Tensor, arguments: Arguments) -> Tensor:
    """PyTorch does not say which of two writes to one place wins."""
    if index.ndim == 0:
        return torch.zeros_like(index)
    dim = arguments["dim"] if index.ndim > 1 else 0
    shape = list(index.shape)
    shape[dim] = max(_length(arguments), shape[dim])
    orders = torch.rand(shape).argsort(dim).narrow(dim, 0, index.shape[dim])
    return orders % max(_length(arguments), 1)


def _indices(indices: list[Tensor | None], arguments: Arguments) -> list[Tensor | None]:
    sizes = iter(arguments["self"].shape)
    written = arguments.get("values")
    masks = [index for index in indices if index is not None and index.dtype == torch.bool]
    count = None
    if masks and written is not None and written.ndim and written.shape[0] > 1:
        count = written.shape[0]
    elif len(masks) > 1:
        count = min(int(mask.sum()) for mask in masks)

    drawn: list[Tensor | None] = []
    for index in indices:
        size = max(next(sizes), 1)
        if index is None:
            drawn.append(None)
        elif index.dtype == torch.bool:
            for _ in range(index.ndim - 1):
                next(sizes)
            drawn.append(index if count is None else _mask_of(count, index))
        elif written is None:
            drawn.append(torch.randint(-size, size, index.shape))
        else:
            distinct = torch.randperm(max(size, index.numel()))[: index.numel()] % size
            drawn.append(distinct.reshape(index.shape))
    return drawn


def _mask_of(count: int, like: Tensor) -> Tensor:
    return (torch.randperm(like.numel()) < count).reshape(like.shape)


def _mask_within_source(mask: Tensor, arguments: Arguments) -> Tensor:
    repeats = max(arguments["self"].numel() // max(mask.numel(), 1), 1)
    return _mask_of(min(int(mask.sum()), arguments["source"].numel() // repeats), mask)


def _attention_mask(mask: Tensor, arguments: Arguments) -> Tensor:
    if mask.dtype == torch.bool and mask.ndim and mask.numel():
        mask[..., 0] = True
    return mask


def _classes(target: Tensor, arguments: Arguments) -> Tensor:
    scores = arguments["self"]
    dim = min(1, scores.ndim - 1)
    if target.is_floating_point():
        return target.softmax(dim)
    return torch.randint(scores.shape[dim], target.shape)


def _offsets(offsets: Tensor, arguments: Arguments) -> Tensor:
    total = arguments["indices"].numel()
    starts = torch.randint(total + 1, offsets.shape).sort().values
    starts[:1] = 0
    if arguments["include_last_offset"]:
        starts[-1:] = total
    return starts


def _repeats(repeats: Tensor, arguments: Arguments) -> Tensor:
    if arguments["output_size"] is None or repeats.numel() == 0:
        return torch.randint(4, repeats.shape)
    owners = torch.randint(repeats.numel(), (arguments["output_size"],))
    return owners.bincount(minlength=repeats.numel()).reshape(repeats.shape)


def _recurrent_weights(weights: list[Tensor], arguments: Arguments) -> list[Tensor]:
    # Unit weights make a recurrence chaotic.
    return [weight / math.sqrt(weight.shape[-1]) for weight in weights]


def _well_conditioned(matrix: Tensor, arguments: Arguments) -> Tensor:
    size = matrix.shape[-1]
    return matrix / (4 * math.sqrt(max(size, 1))) + torch.eye(matrix.shape[-2], size)


def _sorted(values: Tensor, arguments: Arguments) -> Tensor:
    return values.sort().values


def _exponent(values: Tensor, arguments: Arguments) -> Tensor:
    return values if values.is_floating_point() else torch.randint(4, values.shape)


def _castable(values: Tensor, arguments: Arguments) -> Tensor:
    dtype = arguments.get("dtype")
    if not values.is_floating_point() or dtype is None or dtype.is_floating_point:
        return values
    return values * 4 if dtype.is_signed or dtype == torch.bool else values.abs() * 4


_POSITIVE = between(0.25, 4)
_ROWS = _below(lambda arguments: arguments["weight"].shape[0])
# Small enough for a wrong epsilon to show, and large enough to reach the usual thresholds.
_SMALL = _scaled(0.03)
_WIDE = _scaled(4)


def _first(domain: Domain) -> dict[str, Domain]:
    return dict.fromkeys(("self", "input", "a", "A"), domain)


_TABLE: dict[str, dict[str, Domain]] = {
    "log log2 log10 log1p sqrt rsqrt lgamma digamma": _first(_POSITIVE),
    "acos asin atanh erfinv tan": _first(between(-0.9, 0.9)),
    "acosh": _first(between(1.1, 4)),
    "logit": _first(between(0.05, 0.95)),
    "bernoulli multinomial": {"self": between(0.05, 0.95)},
    "normal": {"std": _POSITIVE},
    "reciprocal": _first(away_from_zero),
    "div divide true_divide floor_divide remainder fmod": {"other": away_from_zero},
    "addcdiv": {"tensor2": away_from_zero},
    "pow float_power": {"self": _POSITIVE, "exponent": _exponent, "other": _exponent},
    "xlogy": {"other": _POSITIVE},
    "polar": {"abs": _POSITIVE},
    "prod cumprod": _first(between(0.9, 1.1)),
    "bitwise_left_shift bitwise_right_shift __lshift__ __rshift__": {"other": between(0, 3)},
    "hardtanh relu6 hardsigmoid hardswish clamp round floor ceil trunc": {"self": _WIDE},
    "_to_copy convert_element_type": _first(_castable),
    "layer_norm native_layer_norm group_norm native_group_norm rms_norm": {"input": _SMALL},
    "batch_norm native_batch_norm instance_norm _native_batch_norm_legit"
    " _native_batch_norm_legit_no_training _native_batch_norm_legit_functional": {
        "input": _SMALL,
        "running_mean": _SMALL,
        "running_var": between(0.001, 0.01),
    },
    "embedding": {"indices": _ROWS},
    "embedding_renorm": {"indices": _below(lambda arguments: arguments["self"].shape[0])},
    "embedding_bag _embedding_bag _embedding_bag_forward_only": {
        "indices": _ROWS,
        "offsets": _offsets,
    },
    "gather index_select scatter_add scatter_reduce index_add index_fill": {
        "index": _below(_length)
    },
    "scatter index_copy": {"index": _distinct_along_dim},
    "take": {"index": _below(lambda arguments: arguments["self"].numel())},
    "index _unsafe_index index_put _unsafe_index_put": {"indices": _indices},
    "masked_scatter": {"mask": _mask_within_source},
    "bincount": {"self": between(0, 9)},
    "repeat_interleave": {"repeats": _repeats},
    "searchsorted": {"sorted_sequence": _sorted},
    "bucketize": {"boundaries": _sorted},
    "nll_loss nll_loss_forward nll_loss2d_forward cross_entropy_loss": {
        "target": _classes,
        "weight": _POSITIVE,
    },
    "scaled_dot_product_attention _scaled_dot_product_flash_attention_for_cpu Attention": {
        "attn_mask": _attention_mask
    },
    "RotaryEmbedding": {"position_ids": _below(lambda arguments: arguments["cos_cache"].shape[0])},
    "lstm gru rnn_tanh rnn_relu": {"params": _recurrent_weights},
    "linalg_det _linalg_det det logdet linalg_inv_ex": _first(_well_conditioned),
    "grid_sampler grid_sampler_2d grid_sampler_3d": {"grid": between(-1.1, 1.1)},
    "fake_quantize_per_channel_affine fake_quantize_per_tensor_affine": {
        "scale": between(0.01, 0.1),
        "zero_point": between(0, 3),
    },
}
_BY_NAME = {name: domains for names, domains in _TABLE.items() for name in names.split()}


def domains_for(call: Call, extra: Mapping[str, Mapping[str, Any]]) -> dict[str, Domain]:
    """By argument name. The user's entries, domains or ``(low, high)`` pairs, come first."""
    namespace, _, name = call.family.partition(".")
    domains = dict(_BY_NAME.get(name, {})) if namespace in ("aten", "prims", "onnx") else {}
    for argument, domain in {**extra.get(call.family, {}), **extra.get(call.op, {})}.items():
        domains[argument] = _users(domain, f"The domain of {argument} of {call.family}")
    return domains


def _users(given: Any, name: str) -> Domain:
    def domain(values: Any, arguments: Arguments) -> Any:
        try:
            valid = (given if callable(given) else between(*given))(values, arguments)
        except Exception as error:
            raise InputError(f"{name} raises {root_cause(error)}") from error
        shapes = [[t.shape for t in tensors.tensors_in(each)] for each in (values, valid)]
        if shapes[0] != shapes[1]:
            raise InputError(f"{name} must return tensors of the shapes that it was given.")
        return valid

    return domain
