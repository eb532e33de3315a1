"""Elementwise functions whose plain formulas overflow, cancel or lose a special value."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opcheck.mend.formulations.basics import (
    as_tensor,
    cast,
    common_dtype,
    floating,
    is_infinite,
    is_negative,
    like,
    select,
    widened,
)
from opcheck.mend.formulations.registry import formulates

_Body = Callable[..., Tensor]


def in_float64(name: str, *ops: str, tensors: int = 1) -> Callable[[_Body], _Body]:
    """Register a function of float64 tensors for ops whose first arguments are of any dtype."""

    def register(body: _Body) -> _Body:
        @formulates(name, *ops)
        def between_casts(*args: Any) -> Tensor:
            dtype = floating(common_dtype(args[0], args[tensors - 1]))
            wide = [as_tensor(each, torch.float64) for each in args[:tensors]]
            return cast(body(*wide, *args[tensors:]), dtype)

        return body

    return register


def with_sign(size: Tensor, source: Tensor) -> Tensor:
    return torch.where(source < 0, -size, size)


@in_float64("log1p that keeps small values", "log1p", "special_log1p", "prims::log1p")
def log1p(x: Tensor) -> Tensor:
    # The rounding of 1 + x cancels in the ratio.
    rounded = x + 1
    corrected = rounded.log() * (x / (rounded - 1))
    return torch.where((rounded == 1) | (x == math.inf), x, corrected)


@in_float64("expm1 that keeps small values", "expm1", "special_expm1", "prims::expm1")
def expm1(x: Tensor) -> Tensor:
    power = x.exp()
    small = torch.where(power == 1, x, (power - 1) * (x / power.log()))
    return torch.where(x.abs() < 1, small, power - 1)


@in_float64("log2 from log", "log2")
def log2(x: Tensor) -> Tensor:
    return x.log() / like(math.log(2), x)


@in_float64("log10 from log", "log10")
def log10(x: Tensor) -> Tensor:
    return x.log() / like(math.log(10), x)


@in_float64("tanh from exp", "tanh")
def tanh(x: Tensor) -> Tensor:
    decay = expm1(x.abs() * -2)
    return with_sign(-decay / (decay + 2), x)


@in_float64("sinh from exp", "sinh")
def sinh(x: Tensor) -> Tensor:
    half = x.abs() / 2
    return with_sign((expm1(half) - expm1(-half)) * cosh(half), x)


@in_float64("cosh from exp", "cosh")
def cosh(x: Tensor) -> Tensor:
    root = (x.abs() / 2).exp()
    return root / 2 * root + (-x.abs()).exp() / 2


@in_float64("asinh from log", "asinh")
def asinh(x: Tensor) -> Tensor:
    size = x.abs()
    near = log1p(size + size * size / ((size * size + 1).sqrt() + 1))
    return with_sign(torch.where(size > 2.0**30, size.log() + like(math.log(2), x), near), x)


@in_float64("acosh from log", "acosh")
def acosh(x: Tensor) -> Tensor:
    near = log1p(x - 1 + (x - 1).sqrt() * (x + 1).sqrt())
    return torch.where(x > 2.0**30, x.log() + like(math.log(2), x), near)


@in_float64("atanh from log", "atanh")
def atanh(x: Tensor) -> Tensor:
    return (log1p(x) - log1p(-x)) / 2


@in_float64("tan from sin and cos", "tan")
def tan(x: Tensor) -> Tensor:
    return x.sin() / x.cos()


@in_float64("atan2 by octant, with zeros and infinities", "atan2", "arctan2", tensors=2)
def atan2(y: Tensor, x: Tensor) -> Tensor:
    rise, run = y.abs(), x.abs()
    steep = rise > run
    ratio = torch.where(steep, run / rise, rise / run)
    ratio = torch.where(rise == run, (rise != 0).to(x.dtype), ratio)
    # Runtimes have atan in float32 only. One Newton step gives the other digits.
    angle = ratio.float().atan().to(x.dtype)
    angle = angle + (ratio * angle.cos() - angle.sin()) * angle.cos()
    angle = torch.where(steep, like(math.pi / 2, x) - angle, angle)
    angle = torch.where(is_negative(x), like(math.pi, x) - angle, angle)
    return torch.where(is_negative(y), -angle, angle)


@in_float64("atan with a Newton step", "atan")
def atan(x: Tensor) -> Tensor:
    return atan2(x, like(1, x))


@in_float64("asin from atan", "asin")
def asin(x: Tensor) -> Tensor:
    return atan2(x, ((1 - x) * (1 + x)).sqrt())


@in_float64("acos from atan", "acos")
def acos(x: Tensor) -> Tensor:
    return atan2(((1 - x) * (1 + x)).sqrt(), x)


@in_float64("hypot, scaled against overflow", "hypot", "prims::hypot", tensors=2)
def hypot(a: Tensor, b: Tensor) -> Tensor:
    a, b = a.abs(), b.abs()
    larger, smaller = torch.where(a > b, a, b), torch.where(a > b, b, a)
    ratio = smaller / select(larger == 0, 1, larger)
    return select(is_infinite(a) | is_infinite(b), math.inf, larger * (ratio * ratio + 1).sqrt())


@in_float64("logaddexp without overflow", "logaddexp", tensors=2)
def logaddexp(a: Tensor, b: Tensor) -> Tensor:
    gap = select(a == b, 0, (a - b).abs())
    return torch.where(a > b, a, b) + log1p((-gap).exp())


@formulates("ldexp in steps that do not overflow", "ldexp.Tensor")
def ldexp(source: Tensor, power: Tensor) -> Tensor:
    dtype = floating(common_dtype(source, power))
    if power.is_floating_point() or not source.is_floating_point():
        # Here PyTorch too makes the power of two first.
        x, exponent = (widened(cast(each, dtype)) for each in (source, power))
        return cast(x * exponent.exp2(), dtype)
    # PyTorch hands C's ldexp the low 32 bits.
    x, exponent = cast(source, torch.float64), power.int().double().clamp(-3000, 3000)
    third = (exponent / 3).round()
    step = third.exp2()
    return cast(x * step * step * (exponent - third * 2).exp2(), dtype)


@formulates("the exponent from a logarithm, then corrected", "frexp.Tensor")
def frexp(source: Tensor) -> tuple[Tensor, Tensor]:
    x = cast(source, torch.float64)
    is_ordinary = (x != 0) & (x.abs() < math.inf)
    guess = (select(~is_ordinary, 1, x.abs()).log() / like(math.log(2), x)).round().long()
    exponent = select(~is_ordinary, 0, guess + (ldexp(x, -guess).abs() >= 1).long())
    return cast(ldexp(x, -exponent), source.dtype), exponent.int()
