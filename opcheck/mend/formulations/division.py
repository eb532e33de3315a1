"""Rounded division and remainders, by PyTorch's own steps."""

import torch
from torch import Tensor

from opcheck.mend.formulations.basics import (
    Operand,
    as_tensor,
    cast,
    common_dtype,
    floating,
    operands,
    require,
    select,
    working_dtype,
)
from opcheck.mend.formulations.registry import formulates


def _truncated(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The quotient of integers, rounded towards zero, and what is left."""
    # The processor traps on the smallest integer over -1, and on 0.
    safe = select((b == -1) | (b == 0), 1, b)
    quotient = torch.ops.prims.div(*torch.broadcast_tensors(a, safe))
    quotient = torch.where(b == -1, -quotient, quotient)
    return quotient, a - quotient * b


def _overshoots(left: Tensor, b: Tensor) -> Tensor:
    return (left != 0) & ((left < 0) ^ (b < 0))


@formulates("floor division from the exact remainder", "floor_divide", "floor_divide.Scalar")
def floor_divide(first: Operand, second: Operand) -> Tensor:
    a, b, dtype = operands(first, second)
    if not dtype.is_floating_point:
        quotient, left = _truncated(a, b)
        return cast(quotient - _overshoots(left, b).long(), dtype)
    left = torch.fmod(a, b)
    quotient = (a - left) / b - _overshoots(left, b).to(a.dtype)
    floor = quotient.floor()
    floor = torch.where(quotient - floor > 0.5, floor + 1, floor)
    return cast(torch.where(b == 0, a / b, floor), dtype)


@formulates("rounded division that keeps every digit", "div.Tensor_mode", "div.Scalar_mode")
def divide_rounding(first: Operand, second: Operand, mode: str | None) -> Tensor:
    if mode is None:
        return divide(first, second)
    if mode == "floor":
        return floor_divide(first, second)
    a, b, dtype = operands(first, second)
    if not dtype.is_floating_point:
        return cast(_truncated(a, b)[0], dtype)
    quotient = cast(cast(a / b, dtype), a.dtype)
    return cast(torch.where(quotient < 0, quotient.ceil(), quotient.floor()), dtype)


@formulates(
    "division of operands cast to one wide dtype",
    *(f"{op}.{kind}" for op in ("div", "divide", "true_divide") for kind in ("Tensor", "Scalar")),
)
def divide(first: Operand, second: Operand) -> Tensor:
    dtype = floating(common_dtype(first, second))
    a, b = (as_tensor(each, working_dtype(dtype)) for each in (first, second))
    return cast(torch.ops.prims.div(*torch.broadcast_tensors(a, b)), dtype)


@formulates(
    "the exact remainder, moved to the divisor's sign",
    *("remainder.Tensor", "remainder.Scalar", "remainder.Scalar_Tensor"),
)
def remainder(first: Operand, second: Operand) -> Tensor:
    a, b, dtype = operands(first, second)
    left = torch.fmod(a, b) if dtype.is_floating_point else _truncated(a, b)[1]
    return cast(torch.where(_overshoots(left, b), left + b, left), dtype)


@formulates("the remainder from integer division", "fmod.Tensor", "fmod.Scalar")
def fmod(first: Operand, second: Operand) -> Tensor:
    a, b, dtype = operands(first, second)
    require(not dtype.is_floating_point, "integers")
    return cast(_truncated(a, b)[1], dtype)


@formulates("Euclid's algorithm", "gcd")
def gcd(first: Tensor, second: Tensor) -> Tensor:
    a, b, dtype = operands(first, second)
    a, b = a.abs(), b.abs()
    # The nearer remainder is at most half the divisor, so a step for each bit is enough.
    for _ in range(torch.iinfo(dtype).bits):
        is_done = b == 0
        left = a % select(is_done, 1, b)
        rest = b - left
        a, b = torch.where(is_done, a, b), torch.where(rest < left, rest, left)
    return cast(a, dtype)


@formulates("Euclid's algorithm", "lcm")
def lcm(first: Tensor, second: Tensor) -> Tensor:
    a, b, dtype = operands(first, second)
    return cast((_truncated(a, cast(gcd(first, second), a.dtype))[0] * b).abs(), dtype)
