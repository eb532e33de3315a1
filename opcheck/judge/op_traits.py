"""What PyTorch promises about an op's answer, where that is less than one exact value."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opcheck.fx import tensors
from opcheck.fx.call import Call
from opcheck.fx.graph import run_call, subgraphs_of
from opcheck.judge.compare import distance

_ACCUMULATING = re.compile(
    r"mm$|mv$|matmul|linear|conv\d|convolution|dot$|einsum|sum|mean|var|std|norm|softmax"
    r"|attention|avg_pool|fft|stft|lstm|gru|rnn|upsample|grid_sampler|loss|det$|prod|cross"
    r"|scatter_add|scatter_reduce|embedding_bag|col2im",
    re.IGNORECASE,
)
_SUMS_OF_PRODUCTS = re.compile(
    r"\.(\w*mm|\w*mv|matmul|linear|conv\dd|convolution|dot|einsum|sum|cumsum|mean|avg_pool\dd)$"
)
_APPROXIMATED = re.compile(r"\.(exp|log\w*|tanh|sigmoid|gelu|silu|erf|sin|cos|pow|rsqrt|softplus)$")
_SHIFTS = re.compile(r"shift")


def is_random(call: Call) -> bool:
    if call.is_control_flow:
        return any(is_random(s.call) for graph in subgraphs_of(call) for s in graph.sites.values())
    if torch.Tag.nondeterministic_seeded not in getattr(call.target, "tags", ()):
        return False
    # Attention and recurrent ops carry the tag even when they drop nothing.
    arguments = call.named()
    rate = arguments.get("p") if "dropout" in call.op else None
    rate = arguments.get("dropout_p", arguments.get("dropout", rate))
    return rate != 0 and arguments.get("train", arguments.get("training")) is not False


def is_uninitialised(call: Call) -> bool:
    return call.family.startswith(("aten.empty", "aten.new_empty", "prims.empty"))


def is_opaque(call: Call) -> bool:
    """``torch.onnx.ops.symbolic`` stands for an ONNX op and computes nothing in PyTorch."""
    if call.is_control_flow:
        return any(is_opaque(s.call) for graph in subgraphs_of(call) for s in graph.sites.values())
    return call.op.startswith("onnx_symbolic.")


def accumulates(call: Call) -> bool:
    """Whether the op adds many terms, in an order that each runtime is free to choose."""
    return bool(_ACCUMULATING.search(call.family))


def summation_errors(call: Call, values: Sequence[Any]) -> Tensor | None:
    """For a plain sum, how far adding its terms one by one may be off: eps times their sizes."""
    output = call.output
    if not (_SUMS_OF_PRODUCTS.search(call.family) and getattr(output, "is_floating_point", bool)()):
        return None
    sizes = [value.abs() if tensors.is_inexact(value) else value for value in values]
    # Narrow floats are summed in float32.
    eps = torch.finfo(torch.promote_types(output.dtype, torch.float32)).eps
    total: Tensor = run_call(call, sizes)
    return total.double().abs().nan_to_num_(nan=0, posinf=0) * eps


def rounds_freely(call: Call) -> bool:
    """Whether two right implementations may differ in their last digits."""
    return accumulates(call) or bool(_APPROXIMATED.search(call.family))


def is_undefined(call: Call, values: Sequence[Any]) -> bool:
    """Whether these are inputs that PyTorch accepts, but promises nothing about."""
    arguments = call.named(values)
    if call.family in ("aten.index_put", "aten._unsafe_index_put") and not arguments["accumulate"]:
        counts = torch.zeros(arguments["self"].shape)
        counts = torch.ops.aten.index_put(counts, arguments["indices"], torch.ones(()), True)
        return bool((counts > 1).any()) and arguments["values"].numel() > 1
    if call.op == "aten.scatter.src":
        index = arguments["index"]
        counts = torch.zeros(arguments["self"].shape)
        return bool(
            (counts.scatter_add(arguments["dim"], index, torch.ones(index.shape)) > 1).any()
        )
    if _SHIFTS.search(call.family) and isinstance(call.output, Tensor):
        shift = torch.as_tensor(arguments["other"])
        return bool(((shift < 0) | (shift >= 8 * call.output.element_size())).any())
    if call.family in ("aten._to_copy", "prims.convert_element_type", "aten.copy", "aten.type_as"):
        source = arguments.get("src", values[0])
        if source.is_floating_point() and tensors.is_integer(call.output):
            limits, whole = torch.iinfo(call.output.dtype), source.double().trunc()
            return not bool(((whole >= limits.min) & (whole < limits.max + 1.0)).all())
    return False


def settle_ties(
    call: Call, values: Sequence[Any], actual: Sequence[Tensor], output: Any
) -> Sequence[Tensor]:
    """The runtime's outputs, with PyTorch's in place of those that are another right answer."""
    pooling = call.family.startswith("aten.max_pool") and call.family.endswith("with_indices")
    if call.used is None or not (pooling or call.family in ("aten.topk", "aten.sort")):
        return actual
    arguments = call.named(values)
    source = arguments["self"]
    if arguments.get("stable") or source.ndim == 0:
        return actual
    dim = -int(call.family[len("aten.max_pool")]) if pooling else arguments["dim"]

    def is_right(picked: Tensor) -> bool:
        wanted = output[0]
        if arguments.get("sorted") is False:
            picked, wanted = picked.sort(dim).values, wanted.sort(dim).values
        return not distance(picked, wanted).any()

    def points_right(indices: Tensor) -> bool:
        flat, at = (source.flatten(dim), indices.flatten(dim)) if pooling else (source, indices)
        axis = -1 if pooling else dim
        if ((at < 0) | (at >= flat.shape[axis])).any():
            return False
        distinct = pooling or bool(at.sort(axis).values.diff(dim=axis).all())
        return distinct and is_right(flat.gather(axis, at).reshape(indices.shape))

    return [
        output[position] if (points_right if position else is_right)(got) else got
        for position, got in zip(call.used, actual, strict=True)
    ]
