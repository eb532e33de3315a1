"""Signs, extremes and tests of values that are right on NaN, infinities and in every dtype."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from opcheck.fx import tensors
from opcheck.mend.formulations.basics import (
    Operand,
    as_tensor,
    cast,
    common_dtype,
    is_infinite,
    is_negative,
    like,
    operands,
    require,
    widened,
)
from opcheck.mend.formulations.registry import formulates

COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


@formulates("the sign bit, of negative zero too", "signbit", "prims::signbit")
def signbit(x: Tensor) -> Tensor:
    return is_negative(widened(x)) if x.is_floating_point() else widened(x) < 0


@formulates("the sign by comparison", "sign", "sgn")
def sign(x: Tensor) -> Tensor:
    wide = widened(x)
    return cast((wide > 0).long() - (wide < 0).long(), x.dtype)


@formulates("a comparison with infinity", "isinf")
def isinf(x: Tensor) -> Tensor:
    return is_infinite(cast(x, torch.float64))


@formulates("a comparison with infinity", "isfinite")
def isfinite(x: Tensor) -> Tensor:
    return cast(x, torch.float64).abs() < math.inf


@formulates("a comparison that skips NaN", "fmax", "prims::fmax", larger=True, skips_nan=True)
@formulates("a comparison that skips NaN", "fmin", "prims::fmin", larger=False, skips_nan=True)
@formulates("a comparison that keeps NaN", "maximum", "max.other", larger=True, skips_nan=False)
@formulates("a comparison that keeps NaN", "minimum", "min.other", larger=False, skips_nan=False)
def extreme(first: Operand, second: Operand, *, larger: bool, skips_nan: bool) -> Tensor:
    a, b, dtype = operands(first, second)
    wins = a > b if larger else a < b
    if dtype.is_floating_point:
        wins = wins | (b if skips_nan else a).isnan()
    return cast(torch.where(wins, a, b), dtype)


@formulates("clamping by comparisons that keep NaN", "clamp", "clamp.Tensor")
def clamp(x: Tensor, low: Operand, high: Operand) -> Tensor:
    x = x if low is None else extreme(x, low, larger=True, skips_nan=False)
    return x if high is None else extreme(x, high, larger=False, skips_nan=False)


@formulates("integers left as they are", "floor", "ceil", "round", "trunc")
def already_whole(x: Tensor) -> Tensor:
    require(not x.is_floating_point(), "integers")
    return x.clone()


@formulates("subtraction in one wide dtype", "rsub.Scalar", "rsub.Tensor")
def rsub(first: Tensor, second: Operand, alpha: Operand) -> Tensor:
    a, b, dtype = operands(first, second)
    return cast(b - a * like(alpha, a), dtype)


def compare(first: Tensor, second: Operand, *, test: Callable[..., Tensor]) -> Tensor:
    dtype = common_dtype(first, second)
    require(dtype in tensors.HALVES, "16-bit floats")
    return test(*(widened(as_tensor(each, dtype)) for each in (first, second)))


for _op in COMPARISONS:
    _name = "a comparison of operands that are rounded to one dtype"
    formulates(_name, f"{_op}.Tensor", f"{_op}.Scalar", test=getattr(torch, _op))(compare)
