"""What formulations are built from, each written so that its own export is right."""

import math
import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Size = Any
"""An int, or a symbolic one, on which no Python code may branch."""

Operand = Any
"""A tensor, or a number, which may be symbolic."""

LONGEST_AXIS = 2**31 - 1
"""Formulations that take a step for each bit of a dynamic size are right up to this size."""


def require(condition: bool, what: str) -> None:
    if not condition:
        raise NotImplementedError(f"needs {what}")


def fixed(size: Size, most: int = LONGEST_AXIS) -> int:
    """A size that Python may loop over."""
    require(isinstance(size, int) and size <= most, f"a fixed size of at most {most}")
    return int(size)


def is_size(size: Size, value: int) -> bool:
    """Whether a size is fixed at this value."""
    return isinstance(size, int) and size == value


def per_axis(values: int | Sequence[int], rank: int) -> list[int]:
    values = [values] if isinstance(values, int) else list(values)
    return values * rank if len(values) == 1 else values


def constant(value: Operand, dtype: torch.dtype, device: Any = None) -> Tensor:
    """A number as a tensor, with all its digits: the exporter rounds Python floats to float32."""
    if dtype != torch.float64 or not loses_digits(value):
        return torch.scalar_tensor(value, dtype=dtype, device=device)
    fraction, exponent = math.frexp(value)
    result = (torch.ones((), dtype=torch.int64, device=device) * int(fraction * 2**53)).to(dtype)
    exponent -= 53
    while exponent:
        step = max(-120, min(120, exponent))
        result, exponent = result * 2.0**step, exponent - step
    return result


def loses_digits(value: Operand) -> bool:
    """Whether it is a Python float that float32 cannot hold."""
    if not isinstance(value, float) or not math.isfinite(value):
        return False
    return abs(value) >= 2.0**127 or struct.unpack("f", struct.pack("f", value))[0] != value


def like(value: Operand, other: Tensor) -> Tensor:
    return constant(value, other.dtype, other.device)


def indices(count: Size, near: Tensor) -> Tensor:
    return torch.arange(count, device=near.device)


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """A dtype that holds every value of this one, and that runtimes have kernels for."""
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else torch.int64


def widened(x: Tensor) -> Tensor:
    return cast(x, working_dtype(x.dtype))


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)


def floating(dtype: torch.dtype) -> torch.dtype:
    """What an op such as ``exp`` returns for this dtype."""
    return dtype if dtype.is_floating_point or dtype.is_complex else torch.get_default_dtype()


def common_dtype(a: Operand, b: Operand) -> torch.dtype:
    plain: dict[type, Any] = {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}
    operands: list[Any] = [plain.get(type(each), each) for each in (a, b)]
    return torch.result_type(*operands)


def as_tensor(value: Operand, dtype: torch.dtype) -> Tensor:
    return cast(value, dtype) if isinstance(value, Tensor) else constant(value, dtype)


def operands(a: Operand, b: Operand) -> tuple[Tensor, Tensor, torch.dtype]:
    """Both in a working dtype, and the dtype that PyTorch promotes them to."""
    dtype = common_dtype(a, b)
    return as_tensor(a, working_dtype(dtype)), as_tensor(b, working_dtype(dtype)), dtype


def select(condition: Tensor, value: Operand, otherwise: Tensor) -> Tensor:
    return torch.where(condition, as_tensor(value, otherwise.dtype), otherwise)


def is_infinite(x: Tensor) -> Tensor:
    # The translation of isinf goes through float32, in which large doubles are infinite.
    return x.abs() == math.inf


def is_negative(x: Tensor) -> Tensor:
    """True for -0.0 too."""
    return (x < 0) | (x.reciprocal() < 0)


def total(x: Tensor, dim: int | Sequence[int] = -1, keepdim: bool = False) -> Tensor:
    # ONNX Runtime ignores a negative axis when the tensor is empty.
    dims = [each % x.dim() for each in ([dim] if isinstance(dim, int) else dim)]
    x = x if x.is_floating_point() else cast(x, torch.int64)
    return x.sum(dims, keepdim) if dims else x


def axes(x: Tensor, dim: int | Sequence[int] | None) -> list[int]:
    """The axes that a reduction's ``dim`` names. None and an empty list name all."""
    dims = [dim] if isinstance(dim, int) else dim
    return sorted(each % x.dim() for each in dims) if dims and x.dim() else list(range(x.dim()))


def flat(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape))


def axis_last(x: Tensor, dim: int) -> Tensor:
    """With ``dim`` as the last axis. A tensor of rank 0 gets one."""
    if x.dim() == 0:
        return x.unsqueeze(0)
    return x if dim % x.dim() == x.dim() - 1 else x.movedim(dim, -1)


def axis_back(result: Tensor, source: Tensor, dim: int, keepdim: bool = True) -> Tensor:
    """Undoes ``axis_last(source, dim)``. Without ``keepdim``, its last axis, of size 1, goes."""
    if source.dim() == 0 or not keepdim:
        return result.squeeze(result.dim() - 1)
    return result if dim % source.dim() == source.dim() - 1 else result.movedim(-1, dim)


def take(x: Tensor, dim: int, positions: Tensor) -> Tensor:
    """``index_select`` with positions of any rank, whose axes stand in for ``dim``."""
    dim %= x.dim()
    taken = x.index_select(dim, flat(positions))
    return taken.reshape(*x.shape[:dim], *positions.shape, *x.shape[dim + 1 :])


def padded(x: Tensor, dim: int, before: Size = 0, after: Size = 0, value: float = 0) -> Tensor:
    return torch.constant_pad_nd(x, [0, 0] * (x.dim() - 1 - dim % x.dim()) + [before, after], value)


def first_true(flags: Tensor) -> Tensor:
    """Along the last axis, which is kept. Its length, where nothing is true."""
    return total(flags.long().cumsum(-1) == 0, keepdim=True)
