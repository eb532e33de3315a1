"""What PyTorch promises about an op's answer, where that is less than one exact value."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opcheck.fx import tensors
from opcheck.fx.call import Call
from opcheck.fx.graph import subgraphs_of
from opcheck.fx.same_noise import draws


def _ops(names: str) -> frozenset[str]:
    """Qualified, so that another library's op never gets a trait by its name."""
    spelt = [name.replace("#", rank) for name in names.split() for rank in "123"]
    return frozenset(f"{space}.{name}" for name in spelt for space in ("aten", "prims", "onnx"))


_FOLDABLE = _ops(
    "batch_norm native_batch_norm _native_batch_norm_legit_no_training _batch_norm_no_update"
    " cudnn_batch_norm"
)
_PLAIN_SUMS = _ops(
    "mm bmm addmm baddbmm addbmm mv addmv matmul linear conv#d convolution dot einsum sum cumsum"
    " mean avg_pool#d"
)
_OTHER_SUMS = _ops(
    "vdot bilinear _trilinear conv_transpose#d _convolution conv_tbc nansum nanmean logsumexp"
    " logcumsumexp var var_mean std std_mean norm linalg_norm linalg_vector_norm"
    " linalg_matrix_norm frobenius_norm renorm layer_norm native_layer_norm group_norm"
    " native_group_norm rms_norm _fused_rms_norm instance_norm batch_norm native_batch_norm"
    " _native_batch_norm_legit _native_batch_norm_legit_no_training"
    " _native_batch_norm_legit_functional _weight_norm_interface softmax _softmax _safe_softmax"
    " log_softmax _log_softmax special_softmax special_log_softmax scaled_dot_product_attention"
    " _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu"
    " _scaled_dot_product_efficient_attention _native_multi_head_attention Attention"
    " adaptive_avg_pool#d _adaptive_avg_pool#d _fft_r2c _fft_c2r _fft_c2c stft istft lstm gru"
    " rnn_tanh rnn_relu mkldnn_rnn_layer upsample_linear1d upsample_bilinear2d upsample_bicubic2d"
    " upsample_trilinear3d _upsample_bilinear2d_aa _upsample_bicubic2d_aa grid_sampler"
    " grid_sampler_#d nll_loss nll_loss_forward nll_loss2d_forward cross_entropy_loss mse_loss"
    " l1_loss smooth_l1_loss huber_loss det logdet linalg_det _linalg_det prod cumprod cross"
    " linalg_cross scatter_add scatter_reduce index_add embedding_bag _embedding_bag"
    " _embedding_bag_forward_only col2im _cdist_forward _euclidean_dist _pdist_forward dist trace"
    " affine_grid_generator binary_cross_entropy binary_cross_entropy_with_logits _cudnn_rnn"
    " _transformer_encoder_layer_fwd"
)
_ACCUMULATING = _PLAIN_SUMS | _FOLDABLE | _OTHER_SUMS
# Runtimes compute these to some absolute error, so a tail has no relative precision.
_FLAT_TAILED = _ops(
    "sigmoid erf erfc special_erf special_erfc softplus log_sigmoid log_sigmoid_forward log log1p"
    " expm1 elu celu selu sin cos hardsigmoid logit logaddexp logaddexp2"
)
_GATED = _ops("gelu silu mish hardswish")
_OTHER_CURVES = _ops(
    "exp exp2 log2 log10 tanh pow rsqrt tan asin acos atan atan2 sinh cosh asinh acosh atanh sinc"
    " xlogy glu polar angle"
)
_APPROXIMATED = _FLAT_TAILED | _GATED | _OTHER_CURVES
_ARITHMETIC = _ops(
    "add sub rsub mul div true_divide reciprocal sqrt addcmul addcdiv lerp leaky_relu prelu"
    " _to_copy to convert_element_type type_as _prelu_kernel addr hypot"
)
_STEPS = _ops(
    "round floor ceil trunc sign frac floor_divide remainder fmod fake_quantize_per_tensor_affine"
    " fake_quantize_per_channel_affine fake_quantize_per_tensor_affine_cachemask"
    " fake_quantize_per_channel_affine_cachemask threshold hardshrink"
)
_SHIFTS = _ops("bitwise_left_shift bitwise_right_shift __lshift__ __rshift__")
_UNINITIALISED = _ops("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
_CASTS = _ops("_to_copy convert_element_type copy type_as")


def is_random(call: Call) -> bool:
    if call.is_control_flow:
        return any(is_random(s.call) for graph in subgraphs_of(call) for s in graph.sites.values())
    return draws(call)


def is_in_training(call: Call) -> bool:
    """Whether the call is one that ``model.eval()`` would change."""
    arguments = call.named() if call.family.startswith("aten.") else {}
    return arguments.get("train", arguments.get("training")) is True


def is_uninitialised(call: Call) -> bool:
    return call.family in _UNINITIALISED


def is_opaque(call: Call) -> bool:
    """``torch.onnx.ops.symbolic`` stands for an ONNX op and computes nothing in PyTorch."""
    if call.is_control_flow:
        return any(is_opaque(s.call) for graph in subgraphs_of(call) for s in graph.sites.values())
    return call.op.startswith("onnx_symbolic.")


def may_break_ties(call: Call) -> bool:
    """Whether the op may put equal elements in any order."""
    if call.family not in ("aten.topk", "aten.sort") or call.named().get("stable"):
        return False
    return call.inputs[0].ndim > 0 and call.named().get("k") != 0


def is_elementwise(call: Call) -> bool:
    """Whether each element has its own terms, so that a huge one costs the others no precision."""
    return torch.Tag.pointwise in getattr(call.target, "tags", ()) or is_plain_sum(call.family)


def accumulates(family: str) -> bool:
    """Whether the op adds many terms, in an order that each runtime is free to choose."""
    return family in _ACCUMULATING


def adds_at_indices(call: Call) -> bool:
    if call.family in ("aten.index_put", "aten._unsafe_index_put"):
        return bool(call.named()["accumulate"])
    return call.family in ("aten.index_add", "aten.scatter_add", "aten.scatter_reduce")


def is_foldable(family: str) -> bool:
    """Whether an optimizer may merge the op's parameters into the weights before it."""
    return family in _FOLDABLE


def is_plain_sum(family: str) -> bool:
    return family in _PLAIN_SUMS


def rounds_freely(family: str) -> bool:
    """Whether two right implementations may differ in their last digits."""
    return family in _ACCUMULATING or family in _APPROXIMATED


def rounds(family: str) -> bool:
    """Whether the result is rounded at all, which a runtime that fuses ops may skip."""
    is_foreign = not family.startswith(("aten.", "prims.", "higher_order.", "operator."))
    return is_foreign or rounds_freely(family) or family in _ARITHMETIC


def is_exact_copy(call: Call) -> bool:
    """Whether a cast goes to a type that holds every value of its source."""
    if call.family != "aten._to_copy" or not call.inputs[0].is_floating_point():
        return False
    source: torch.dtype = call.inputs[0].dtype
    target: torch.dtype = call.kwargs.get("dtype") or source
    return target == source or target.itemsize > source.itemsize


def tail_scale(family: str, first_input: Any) -> Any:
    """What a runtime's absolute error on this op is proportional to."""
    return first_input.abs() if family in _GATED else float(family in _FLAT_TAILED)


def decides(call: Call) -> bool:
    """Whether the op turns floats into a discrete choice, which their last digit may flip."""
    outputs = tensors.tensors_in(call.select(call.output))
    if call.is_control_flow or not any(map(tensors.is_inexact, call.inputs)):
        return False
    is_step = call.family in _STEPS or call.kwargs.get("rounding_mode") is not None
    return is_step or not all(map(tensors.is_inexact, outputs))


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
    if call.family in _SHIFTS and isinstance(call.output, Tensor):
        shift = torch.as_tensor(arguments.get("other", arguments.get("b")))
        return bool(((shift < 0) | (shift >= 8 * call.output.element_size())).any())
    if call.family in _CASTS:
        source = arguments.get("src", values[0])
        if source.is_floating_point() and tensors.is_integer(call.output):
            limits, whole = torch.iinfo(call.output.dtype), source.double().trunc()
            return not bool(((whole >= limits.min) & (whole < limits.max + 1.0)).all())
    return False
