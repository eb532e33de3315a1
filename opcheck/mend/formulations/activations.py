"""Activations in float64: right in their tails, and with constants that keep all their digits."""

import math

import torch
from torch import Tensor

from opcheck.mend.formulations.basics import like, select
from opcheck.mend.formulations.elementary import in_float64, log1p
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


@in_float64("GELU from its definition", "gelu")
def gelu(x: Tensor, approximate: str) -> Tensor:
    if approximate == "none":
        return x * erfc(x * like(-math.sqrt(0.5), x)) / 2
    inner = (x + x * x * x * like(0.044715, x)) * like(math.sqrt(8 / math.pi), x)
    return x / ((-inner).exp() + 1)
