"""Elementwise functions of complex tensors, on their real and imaginary parts in float64."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from opcheck.mend.formulations import elementary
from opcheck.mend.formulations.basics import (
    Operand,
    Size,
    as_tensor,
    cast,
    common_dtype,
    is_negative,
    like,
    select,
)
from opcheck.mend.formulations.registry import formulates


class _Parts(NamedTuple):
    real: Tensor
    imaginary: Tensor


_Body = TypeVar("_Body", bound=Callable[..., _Parts | Tensor])


def _parts(z: Operand) -> _Parts:
    if isinstance(z, Tensor) and z.is_complex():
        pairs = cast(torch.view_as_real(z.resolve_conj()), torch.float64)
        return _Parts(pairs[..., 0], pairs[..., 1])
    if isinstance(z, complex):
        return _Parts(as_tensor(z.real, torch.float64), as_tensor(z.imag, torch.float64))
    real = as_tensor(z, torch.float64)
    return _Parts(real, torch.zeros_like(real))


def _joined(parts: _Parts, dtype: torch.dtype) -> Tensor:
    pairs = torch.stack(torch.broadcast_tensors(*parts), -1)
    return torch.view_as_complex(cast(pairs, dtype.to_real()))


def _elementwise(*ops: str, operands: int = 1) -> Callable[[_Body], _Body]:
    """Register a function of parts, which returns parts or one real tensor."""

    def register(body: _Body) -> _Body:
        @formulates("the function of the real and imaginary parts", *ops, on_complex=True)
        def on_parts(*args: Any) -> Tensor:
            dtype = common_dtype(args[0], args[operands - 1])
            result = body(*map(_parts, args[:operands]), *args[operands:])
            if isinstance(result, _Parts):
                return _joined(result, dtype)
            return result if result.dtype == torch.bool else cast(result, dtype.to_real())

        return body

    return register


@_elementwise("abs")
def _size(z: _Parts) -> Tensor:
    return elementary.hypot(*z)


@_elementwise("angle")
def _angle(z: _Parts) -> Tensor:
    return elementary.atan2(z.imaginary, z.real)


@_elementwise("_conj_physical", "conj_physical")
def _conjugate(z: _Parts) -> _Parts:
    return _Parts(z.real, -z.imaginary)


@_elementwise("add.Tensor", "add.Scalar", operands=2)
def _sum(a: _Parts, b: _Parts, alpha: Operand) -> _Parts:
    b = b if alpha == 1 else _product(b, _parts(alpha))
    return _Parts(a.real + b.real, a.imaginary + b.imaginary)


@_elementwise("sub.Tensor", "sub.Scalar", operands=2)
def _difference(a: _Parts, b: _Parts, alpha: Operand) -> _Parts:
    return _sum(a, _Parts(-b.real, -b.imaginary), alpha)


@_elementwise("mul.Tensor", "mul.Scalar", operands=2)
def _product(a: _Parts, b: _Parts) -> _Parts:
    return _Parts(a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0])


@_elementwise("div.Tensor", "div.Scalar", "true_divide.Tensor", "divide.Tensor", operands=2)
def _quotient(a: _Parts, b: _Parts) -> _Parts:
    """Smith's method, in which nothing is squared."""
    (x, y), (c, d) = a, b
    flat = c.abs() >= d.abs()
    ratio = torch.where(flat, d / c, c / d)
    scale = torch.where(flat, c + d * ratio, d + c * ratio)
    real = torch.where(flat, x + y * ratio, x * ratio + y) / scale
    imaginary = torch.where(flat, y - x * ratio, y * ratio - x) / scale
    zero = (c == 0) & (d == 0)
    return _Parts(torch.where(zero, x / c.abs(), real), torch.where(zero, y / c.abs(), imaginary))


@_elementwise("reciprocal")
def _reciprocal(z: _Parts) -> _Parts:
    return _quotient(_parts(1), z)


@_elementwise("sgn")
def _direction(z: _Parts) -> _Parts:
    size = _size(z)
    return _Parts(*(select(size == 0, 0, part / size) for part in z))


@_elementwise("exp")
def _exp(z: _Parts) -> _Parts:
    size = z.real.exp()
    return _Parts(size * z.imaginary.cos(), select(z.imaginary == 0, 0, size * z.imaginary.sin()))


@_elementwise("expm1")
def _expm1(z: _Parts) -> _Parts:
    real = elementary.expm1(z.real) * z.imaginary.cos() - (z.imaginary / 2).sin().square() * 2
    return _Parts(real, _exp(z).imaginary)


@_elementwise("log")
def _log(z: _Parts) -> _Parts:
    return _Parts(_size(z).log(), _angle(z))


@_elementwise("log1p")
def _log1p(z: _Parts) -> _Parts:
    whole = _log(_Parts(z.real + 1, z.imaginary))
    small = elementary.log1p(z.real * (z.real + 2) + z.imaginary * z.imaginary) / 2
    return _Parts(torch.where(_size(z) < 0.5, small, whole.real), whole.imaginary)


@_elementwise("log2")
def _log2(z: _Parts) -> _Parts:
    return _Parts(*(part / like(math.log(2), part) for part in _log(z)))


@_elementwise("log10")
def _log10(z: _Parts) -> _Parts:
    return _Parts(*(part / like(math.log(10), part) for part in _log(z)))


@_elementwise("sqrt")
def _sqrt(z: _Parts) -> _Parts:
    larger = (_size(z) / 2 + z.real.abs() / 2).sqrt()
    smaller = select(larger == 0, 0, z.imaginary.abs() / larger / 2)
    imaginary = torch.where(z.real < 0, larger, smaller)
    imaginary = torch.where(is_negative(z.imaginary), -imaginary, imaginary)
    return _Parts(torch.where(z.real < 0, smaller, larger), imaginary)


@_elementwise("rsqrt")
def _rsqrt(z: _Parts) -> _Parts:
    return _reciprocal(_sqrt(z))


@_elementwise("pow.Tensor_Tensor", "pow.Tensor_Scalar", "pow.Scalar", operands=2)
def _power(base: _Parts, exponent: _Parts) -> _Parts:
    result = _exp(_product(exponent, _log(base)))
    one = _equal(exponent, _parts(0))
    plain = one | (_equal(base, _parts(0)) & (exponent.real > 0))
    return _Parts(select(plain, one, result.real), select(plain, 0, result.imaginary))


@_elementwise("sinh")
def _sinh(z: _Parts) -> _Parts:
    return _Parts(elementary.sinh(z[0]) * z[1].cos(), elementary.cosh(z[0]) * z[1].sin())


@_elementwise("cosh")
def _cosh(z: _Parts) -> _Parts:
    return _Parts(elementary.cosh(z[0]) * z[1].cos(), elementary.sinh(z[0]) * z[1].sin())


@_elementwise("tanh")
def _tanh(z: _Parts) -> _Parts:
    real, imaginary = elementary.tanh(z.real), elementary.tan(z.imaginary)
    return _quotient(_Parts(real, imaginary), _Parts(like(1, real), real * imaginary))


def _times_i(z: _Parts) -> _Parts:
    return _Parts(-z.imaginary, z.real)


def _over_i(z: _Parts) -> _Parts:
    return _Parts(z.imaginary, -z.real)


@_elementwise("sin")
def _sin(z: _Parts) -> _Parts:
    return _over_i(_sinh(_times_i(z)))


@_elementwise("cos")
def _cos(z: _Parts) -> _Parts:
    return _cosh(_times_i(z))


@_elementwise("tan")
def _tan(z: _Parts) -> _Parts:
    return _over_i(_tanh(_times_i(z)))


@_elementwise("sigmoid")
def _sigmoid(z: _Parts) -> _Parts:
    decay = _exp(_Parts(-z.real, -z.imaginary))
    return _reciprocal(_Parts(decay.real + 1, decay.imaginary))


@_elementwise("eq.Tensor", "eq.Scalar", operands=2)
def _equal(a: _Parts, b: _Parts) -> Tensor:
    return (a.real == b.real) & (a.imaginary == b.imaginary)


@_elementwise("ne.Tensor", "ne.Scalar", operands=2)
def _unequal(a: _Parts, b: _Parts) -> Tensor:
    return ~_equal(a, b)


@_elementwise("isnan")
def _isnan(z: _Parts) -> Tensor:
    return z.real.isnan() | z.imaginary.isnan()


@formulates("a choice between pairs of parts", "where.self", on_complex=True)
def where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    chosen = (select(condition, *pair) for pair in zip(_parts(a), _parts(b), strict=True))
    return _joined(_Parts(*chosen), common_dtype(a, b))


@formulates("padding of the real and imaginary parts", "constant_pad_nd", on_complex=True)
def pad(z: Tensor, widths: Sequence[Size], value: complex) -> Tensor:
    fills = complex(value).real, complex(value).imag
    parts = (
        torch.constant_pad_nd(part, widths, fill)
        for part, fill in zip(_parts(z), fills, strict=True)
    )
    return _joined(_Parts(*parts), z.dtype)
