"""Activations in float64: right in their tails, and with constants that keep all their digits."""

import math

import torch
from torch import Tensor

from opcheck.mend.formulations.basics import like, select
from opcheck.mend.formulations.elementary import expm1, in_float64, log1p, tanh
from opcheck.mend.formulations.special import erfc


def _softplus(x: Tensor) -> Tensor:
    return select(x < 0, 0, x) + log1p((-x.abs()).exp())


@in_float64("softplus without overflow", "softplus")
def softplus(x: Tensor, beta: float, threshold: float) -> Tensor:
    scaled = x * like(beta, x)
    return torch.where(scaled > threshold, x, _softplus(scaled) / like(beta, x))


@in_float64("log-sigmoid without underflow", "log_sigmoid")
def log_sigmoid(x: Tensor) -> Tensor:
    return -_softplus(-x)


@in_float64("sigmoid from exp", "sigmoid", "special_expit")
def sigmoid(x: Tensor) -> Tensor:
    return ((-x).exp() + 1).reciprocal()


@in_float64("SiLU from exp", "silu")
def silu(x: Tensor) -> Tensor:
    return x / ((-x).exp() + 1)


@in_float64("Mish from exp", "mish")
def mish(x: Tensor) -> Tensor:
    return x * tanh(_softplus(x))


@in_float64("ELU with all its scales", "elu")
def elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    below = expm1(x * like(input_scale, x)) * like(alpha, x)
    return torch.where(x > 0, x, below) * like(scale, x)


@in_float64("GELU from its definition", "gelu")
def gelu(x: Tensor, approximate: str) -> Tensor:
    if approximate == "none":
        return x * erfc(x * like(-math.sqrt(0.5), x)) / 2
    inner = (x + x * x * x * like(0.044715, x)) * like(math.sqrt(8 / math.pi), x)
    return x / ((-inner).exp() + 1)


@in_float64("CELU from exp", "celu")
def celu(x: Tensor, alpha: float) -> Tensor:
    return elu(x, alpha, 1, 1 / alpha)


@in_float64("SELU from exp", "selu")
def selu(x: Tensor) -> Tensor:
    return elu(x, 1.6732632423543772, 1.0507009873554805, 1)


@in_float64("leaky ReLU by comparison", "leaky_relu")
def leaky_relu(x: Tensor, slope: float) -> Tensor:
    return torch.where(x > 0, x, x * like(slope, x))


@in_float64("the hard sigmoid by comparison", "hardsigmoid")
def hardsigmoid(x: Tensor) -> Tensor:
    return select(x > 3, 1, select(x < -3, 0, (x + 3) / 6))


@in_float64("hard swish by comparison", "hardswish")
def hardswish(x: Tensor) -> Tensor:
    return x * hardsigmoid(x)
