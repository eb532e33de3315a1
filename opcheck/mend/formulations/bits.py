"""A tensor's bits read as another dtype, by arithmetic. A NaN keeps neither sign nor payload."""

import math

import torch
from torch import Tensor

from opcheck.mend.formulations.basics import cast, is_negative, require, select
from opcheck.mend.formulations.elementary import frexp, ldexp
from opcheck.mend.formulations.registry import formulates


@formulates("arithmetic on the bits", "view.dtype", "view_copy.dtype")
def view_as_dtype(x: Tensor, dtype: torch.dtype) -> Tensor:
    for each in (x.dtype, dtype):
        is_small_float = each.is_floating_point and each.itemsize == 1
        require(not (each.is_complex or is_small_float), "integers or IEEE floats")
    old, new = 8 * x.dtype.itemsize, 8 * dtype.itemsize
    bits = _bits_of(x) if x.is_floating_point() else cast(x, torch.int64)
    if new < old:  # The lowest part comes first.
        parts = [(bits // 2**shift) % 2**new for shift in range(0, old, new)]
        bits = torch.stack(parts, -1).reshape(*x.shape[:-1], x.shape[-1] * (old // new))
    elif new > old:
        parts = list(bits.reshape(*x.shape[:-1], x.shape[-1] * old // new, new // old).unbind(-1))
        bits = _signed(parts.pop(), old)
        while parts:
            bits = bits * 2**old + parts.pop() % 2**old
    return cast(_float_of(_signed(bits, new), dtype) if dtype.is_floating_point else bits, dtype)


def _signed(bits: Tensor, width: int) -> Tensor:
    return bits if width == 64 else (bits + 2 ** (width - 1)) % 2**width - 2 ** (width - 1)


def _layout(dtype: torch.dtype) -> tuple[int, int, int]:
    """The fraction's bits, the exponent's bias, and the value of the sign bit."""
    info = torch.finfo(dtype)
    return round(-math.log2(info.eps)), 1 - round(math.log2(info.tiny)), -(2 ** (info.bits - 1))


def _bits_of(source: Tensor) -> Tensor:
    (digits, bias, sign), x = _layout(source.dtype), cast(source, torch.float64)
    size = select(~(x.abs() < math.inf), 0, x.abs())
    exponent = select(size == 0, 1, (frexp(size)[1].long() - 1 + bias).clamp(min=1))
    # The leading one, which is not stored, carries into the exponent.
    bits = (exponent - 1) * 2**digits + ldexp(size, digits + bias - exponent).long()
    infinity = (2 * bias + 1) * 2**digits
    bits = select(
        x.isnan(), infinity + 2 ** (digits - 1), select(x.abs() == math.inf, infinity, bits)
    )
    return torch.where(is_negative(x), bits + sign, bits)


def _float_of(signed: Tensor, dtype: torch.dtype) -> Tensor:
    digits, bias, sign = _layout(dtype)
    bits = torch.where(signed < 0, signed - sign, signed)
    exponent, fraction = bits // 2**digits, bits % 2**digits
    whole = torch.where(exponent > 0, fraction + 2**digits, fraction).double()
    size = ldexp(whole, exponent.clamp(min=1) - bias - digits)
    is_special = exponent == 2 * bias + 1
    size = select(is_special & (fraction != 0), math.nan, select(is_special, math.inf, size))
    return size * (1 - 2 * (signed < 0).double())
