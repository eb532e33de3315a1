"""Subtly wrong translations of ops that real models use."""

import torch
from onnxscript import opset18 as op
from onnxscript import opset20
from onnxscript.function_libs.torch_lib.ops import core, nn

aten = torch.ops.aten


def _constant(value, like):
    return op.CastLike(op.Constant(value_float=value), like)


def _scaled(translation, factor=1.001):
    def mutant(*args, **kwargs):
        output = translation(*args, **kwargs)
        return op.Mul(output, _constant(factor, output))

    return mutant


def _changed(translation, position, change):
    """The right translation, with one argument changed on the way in."""

    def mutant(*args, **kwargs):
        return translation(
            *args[:position], change(args[position]), *args[position + 1 :], **kwargs
        )

    return mutant


def _first(translation, count):
    """The right translation, with all arguments but the first few dropped."""
    return lambda *args, **kwargs: translation(*args[:count])


def _attention(**changes):
    def mutant(query, key, value, *args, **kwargs):
        names = ("attn_mask", "dropout_p", "is_causal")
        given = {**dict(zip(names, args, strict=False)), **kwargs, **changes}
        return nn.aten_scaled_dot_product_attention(query, key, value, **given)

    return mutant


def _batch_norm(change):
    return _changed(core.aten__native_batch_norm_no_training, 6, change)


def _resize(mode, coordinates):
    def mutant(x, size, *args):
        sizes = op.Concat(op.Shape(x, end=2), op.Constant(value_ints=size), axis=0)
        return op.Resize(
            x, None, None, sizes, mode=mode, coordinate_transformation_mode=coordinates
        )

    return mutant


def _pad_wrong_side(x, pad, mode="constant", value=None):
    return nn.aten_pad(x, [pad[1], pad[0], *pad[2:]], mode, value)


def _round_half_up(x):
    return op.Floor(op.Add(x, _constant(0.4, x)))


MUTANTS = {
    # A scale of 1.001
    "linear scaled": (aten.linear.default, _scaled(nn.aten_linear)),
    "conv2d scaled": (aten.conv2d.default, _scaled(core.aten_conv2d)),
    "matmul scaled": (aten.matmul.default, _scaled(core.aten_matmul)),
    "add scaled": (aten.add.Tensor, _scaled(core.aten_add)),
    "softmax scaled": (aten.softmax.int, _scaled(core.aten_softmax)),
    "silu scaled": (aten.silu.default, _scaled(nn.aten_silu)),
    "rsqrt scaled": (aten.rsqrt.default, _scaled(core.aten_rsqrt)),
    "mean scaled": (aten.mean.dim, _scaled(core.aten_mean_dim)),
    "embedding scaled": (aten.embedding.default, _scaled(core.aten_embedding)),
    "tanh scaled": (aten.tanh.default, _scaled(core.aten_tanh)),
    "sigmoid scaled": (aten.sigmoid.default, _scaled(core.aten_sigmoid)),
    "cos scaled": (aten.cos.default, _scaled(core.aten_cos)),
    "attention scaled": (aten.scaled_dot_product_attention.default, _scaled(_attention())),
    # A wrong epsilon or constant
    "layer norm with eps 1e-5": (aten.layer_norm.default, _first(core.aten_layer_norm, 4)),
    "batch norm with eps 1e-6": (
        aten._native_batch_norm_legit_no_training.default,
        _batch_norm(lambda eps: 1e-6),
    ),
    "batch norm with eps doubled": (
        aten._native_batch_norm_legit_no_training.default,
        _batch_norm(lambda eps: 2 * eps),
    ),
    "group norm with eps 1e-5": (aten.group_norm.default, _first(nn.aten_group_norm, 4)),
    "leaky relu with slope 0.101": (
        aten.leaky_relu.default,
        _changed(nn.aten_leaky_relu, 1, lambda slope: slope * 1.01),
    ),
    "hardsigmoid with ONNX's alpha": (aten.hardsigmoid.default, lambda x: op.HardSigmoid(x)),
    "relu6 without its ceiling": (aten.hardtanh.default, lambda x, *bounds: op.Relu(x)),
    "pow with exponent 2.001": (
        aten.pow.Tensor_Scalar,
        lambda x, power: op.Pow(op.Abs(x), _constant(power + 0.001, x)),
    ),
    "attention with 1/sqrt(d+1)": (
        aten.scaled_dot_product_attention.default,
        _attention(scale=1 / 3),
    ),
    # An approximation
    "tanh gelu": (
        aten.gelu.default,
        lambda x, approximate="none": opset20.Gelu(x, approximate="tanh"),
    ),
    "silu with slope 1.002": (
        aten.silu.default,
        lambda x: op.Mul(x, op.Sigmoid(op.Mul(x, _constant(1.002, x)))),
    ),
    "exp through float16": (
        aten.exp.default,
        lambda x: op.CastLike(op.Cast(op.Exp(x), to=10), x),
    ),
    # A wrong axis
    "softmax over another axis": (aten.softmax.int, _changed(core.aten_softmax, 1, lambda d: -2)),
    "cumsum over another axis": (aten.cumsum.default, _changed(core.aten_cumsum, 1, lambda d: -2)),
    "flip of another axis": (aten.flip.default, _changed(core.aten_flip, 1, lambda dims: [-2])),
    "roll the other way": (
        aten.roll.default,
        _changed(core.aten_roll, 1, lambda shifts: [-shift for shift in shifts]),
    ),
    "cat in reverse": (aten.cat.default, _changed(core.aten_cat, 0, lambda parts: parts[::-1])),
    "gather along another axis": (aten.gather.default, _changed(core.aten_gather, 1, lambda d: -2)),
    # A wrong rounding mode
    "floor division truncates": (aten.floor_divide.default, lambda x, y: op.Div(x, y)),
    "remainder keeps the sign": (aten.remainder.Scalar, lambda x, y: op.Mod(x, y, fmod=1)),
    "round at 0.6": (aten.round.default, _round_half_up),
    "nearest rounds instead of flooring": (
        aten.upsample_nearest2d.vec,
        _resize("nearest", "asymmetric"),
    ),
    "bilinear aligns corners": (aten.upsample_bilinear2d.vec, _resize("linear", "align_corners")),
    # Wrong padding
    "pad on the wrong side": (aten.pad.default, _pad_wrong_side),
    "pad by edge instead of reflection": (
        aten.pad.default,
        _changed(nn.aten_pad, 2, lambda mode: "replicate"),
    ),
    "avg pool counts its padding": (aten.avg_pool2d.default, _first(nn.aten_avg_pool2d, 5)),
    "max pool pads one side": (
        aten.max_pool2d.default,
        lambda x, kernel, stride, padding: op.MaxPool(
            x, kernel_shape=kernel, strides=stride, pads=[0, 0, 2, 2]
        )[0],
    ),
    # A dropped attribute
    "linear without bias": (aten.linear.default, _first(nn.aten_linear, 2)),
    "conv2d without bias": (aten.conv2d.default, _changed(core.aten_conv2d, 2, lambda bias: None)),
    "attention not causal": (
        aten.scaled_dot_product_attention.default,
        _attention(is_causal=False),
    ),
    "sub without alpha": (aten.sub.Tensor, _first(core.aten_sub, 2)),
    "triu without its diagonal": (aten.triu.default, _first(core.aten_triu, 1)),
    "clamp without its maximum": (aten.clamp.Tensor, _first(core.aten_clamp_tensor, 2)),
    "topk takes the smallest": (
        aten.topk.default,
        lambda x, k, dim=-1: core.aten_topk(x, k, dim, False),
    ),
}
