"""Tensors made from Python numbers, which the exporter rounds to float32."""

import math
from typing import Any

import torch
from torch import Tensor

from opcheck.mend.formulations.basics import (
    Operand,
    Size,
    cast,
    constant,
    like,
    loses_digits,
    require,
)
from opcheck.mend.formulations.registry import formulates

DType = torch.dtype | None


def _default_dtype(*numbers: Operand) -> torch.dtype:
    if any(isinstance(number, float | torch.SymFloat) for number in numbers):
        return torch.get_default_dtype()
    return torch.bool if all(isinstance(number, bool) for number in numbers) else torch.int64


def _steps(count: Size, device: Any) -> Tensor:
    return torch.ones(count, dtype=torch.float64, device=device).cumsum(0) - 1


@formulates("a number with all its digits", "scalar_tensor")
def scalar(value: Operand, dtype: DType, _layout: Any, device: Any, _pinned: Any) -> Tensor:
    require(dtype == torch.float64 and loses_digits(value), "a number that float32 cannot hold")
    return constant(value, torch.float64, device)


@formulates("a range with PyTorch's length", "arange.start_step")
def arange(start: Operand, end: Operand, step: Operand, dtype: DType, *placement: Any) -> Tensor:
    dtype, device = dtype or _default_dtype(start, end, step), placement[1]
    require(_default_dtype(start, end, step).is_floating_point, "a bound or step that is a float")
    require(dtype.is_floating_point, "a floating dtype")
    steps = _steps(math.ceil((end - start) / step), device)
    return cast(steps * like(step, steps) + like(start, steps), dtype)


@formulates("a range with PyTorch's length", "arange.start")
def arange_by_one(start: Operand, end: Operand, *rest: Any) -> Tensor:
    return arange(start, end, 1, *rest)


@formulates("a range with PyTorch's length", "arange")
def arange_from_zero(end: Operand, *rest: Any) -> Tensor:
    return arange(0, end, 1, *rest)


@formulates("even steps in float64", "linspace")
def linspace(start: Operand, end: Operand, count: Size, dtype: DType, *placement: Any) -> Tensor:
    steps = _steps(count, placement[1])
    # PyTorch rounds the step, which shows where the values pass zero.
    is_single = (dtype or torch.get_default_dtype()) == torch.float32
    first, last = (
        constant(each, torch.float32 if is_single else steps.dtype) for each in (start, end)
    )
    step = (last - first) / like(torch.sym_max(count - 1, 1), first)
    first, last, step = (cast(each, steps.dtype) for each in (first, last, step))
    # Each half is counted from its own end, which is therefore exact.
    early = steps < like(torch.sym_max(count // 2, 1), steps)
    result = torch.where(
        early, first + step * steps, last - step * (like(count - 1, steps) - steps)
    )
    return cast(result, dtype or torch.get_default_dtype())
