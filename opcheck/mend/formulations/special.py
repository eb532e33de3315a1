"""Special functions, from series and quadratures that hold to twelve digits or more."""

import math

import torch
from torch import Tensor

from opcheck.mend.formulations.basics import cast, floating, indices, like, select, total
from opcheck.mend.formulations.elementary import in_float64, with_sign
from opcheck.mend.formulations.registry import formulates

# The Bernoulli numbers B2 to B10, for asymptotic series at arguments moved up by _SHIFT.
_BERNOULLI = ((1, 6), (-1, 30), (1, 42), (-1, 30), (5, 66))
_SHIFT = 12
_ROOT_PI = math.sqrt(math.pi)


def _steps(count: int, near: Tensor) -> Tensor:
    return indices(count, near).to(near.dtype)


def _asymptotic(z: Tensor, divisors: list[int]) -> Tensor:
    """The sum of B(2k) / (divisors[k - 1] * z ** 2k)."""
    square, result = z * z, like(0, z)
    for (above, below), divisor in reversed(list(zip(_BERNOULLI, divisors, strict=True))):
        result = (result + like(above, z) / (below * divisor)) / square
    return result


def _angle_past_integer(x: Tensor) -> Tensor:
    return (x - x.round()) * like(math.pi, x)


@in_float64("lgamma from Stirling's series", "lgamma", "special_gammaln", "prims::lgamma")
def lgamma(x: Tensor) -> Tensor:
    positive = torch.where(x < 0, 1 - x, x)
    z = positive + _SHIFT
    series = z * _asymptotic(z, [2, 12, 30, 56, 90]) + like(math.log(2 * math.pi) / 2, x)
    skipped = total((positive.unsqueeze(-1) + _steps(_SHIFT, x)).log())
    direct = (z - 0.5) * z.log() - z + series - skipped
    reflected = (like(math.pi, x) / _angle_past_integer(x).sin().abs()).log() - direct
    result = select((x == 1) | (x == 2), 0, torch.where(x < 0, reflected, direct))
    return select(x.abs() == math.inf, math.inf, result)


@in_float64(
    "digamma from its series", "digamma", "special_digamma", "special_psi", "prims::digamma"
)
def digamma(x: Tensor) -> Tensor:
    positive = torch.where(x < 0, 1 - x, x)
    z = positive + _SHIFT
    skipped = total((positive.unsqueeze(-1) + _steps(_SHIFT, x)).reciprocal())
    direct = z.log() - (z * 2).reciprocal() - _asymptotic(z, [2, 4, 6, 8, 10]) - skipped
    angle = _angle_past_integer(x)
    reflected = select(angle == 0, math.nan, direct - like(math.pi, x) * angle.cos() / angle.sin())
    return torch.where(x == 0, -x.reciprocal(), torch.where(x < 0, reflected, direct))


def _hurwitz(s: Tensor, q: Tensor) -> Tensor:
    """The sum of (q + k) ** -s over k from 0, by the Euler-Maclaurin formula, for positive q."""
    z = q + _SHIFT
    term, tail = s / z, z / (s - 1) + 0.5
    for k, (above, below) in enumerate(_BERNOULLI, 1):
        tail = tail + term * above / (like(below, z) * math.factorial(2 * k))
        term = term * (s + (2 * k - 1)) * (s + 2 * k) / (z * z)
    head = total((q.unsqueeze(-1) + _steps(_SHIFT, q)).pow(-s.unsqueeze(-1)))
    return select(q == math.inf, 0, head + tail * z.pow(-s))


@formulates("polygamma from the zeta series", "polygamma", "special_polygamma")
def polygamma(order: int, source: Tensor) -> Tensor:
    x, dtype = cast(source, torch.float64), floating(source.dtype)
    if order == 0:
        return cast(digamma(x), dtype)
    s = like(order + 1, x)
    # Left of zero, the terms up to zero are those of two more series.
    part = x - x.floor()
    left = (_hurwitz(s, 1 - part) - _hurwitz(s, 1 - x)) * (-1) ** (order + 1) + _hurwitz(s, part)
    series = torch.where(x < 0, left, _hurwitz(s, x))
    return cast(series * like(float((-1) ** (order + 1) * math.factorial(order)), x), dtype)


def _scaled_tail(x: Tensor) -> Tensor:
    """exp(x * x) * erfc(x) for x from 0: the midpoint rule, and the residue of its pole."""
    squares = ((_steps(13, x) + 0.5) / 2).square()
    column = x.unsqueeze(-1)
    terms = (-squares).exp() / (squares / column + column)
    pole = (x * x).exp() * 2 / ((x * like(4 * math.pi, x)).exp() + 1)
    return total(terms) / like(math.pi, x) + select(x > 6.25, 0, pole)


@in_float64("erfc by quadrature", "erfc", "special_erfc", "prims::erfc")
def erfc(x: Tensor) -> Tensor:
    tail = _scaled_tail(x.abs()) * (-x * x).exp()
    return torch.where(x < 0, 2 - tail, tail)


@in_float64("erfcx by quadrature", "special_erfcx", "prims::erfcx")
def erfcx(x: Tensor) -> Tensor:
    tail = _scaled_tail(x.abs())
    return torch.where(x < 0, (x * x).exp() * 2 - tail, tail)


@in_float64("erf by quadrature", "erf", "special_erf")
def erf(x: Tensor) -> Tensor:
    series = like(0, x)
    for k in reversed(range(6)):
        series = like(1, x) / (math.factorial(k) * (2 * k + 1)) - series * x * x
    return torch.where(x.abs() < 0.125, x * series * like(2 / _ROOT_PI, x), 1 - erfc(x))


def _inverse_erfc(tail: Tensor) -> Tensor:
    """For a tail of at most 1: a first guess to three digits, then Newton's method on logs."""
    log = (tail * (2 - tail)).log()
    middle = log / 2 + 4.33
    y = ((middle * middle - log / 0.147).sqrt() - middle).abs().sqrt()
    for _ in range(3):
        scaled = _scaled_tail(y.abs())
        y = y + (scaled.log() - y * y - tail.log()) * scaled * like(_ROOT_PI / 2, y)
    return select(tail == 0, math.inf, y)


@in_float64("erfinv by Newton's method", "erfinv", "special_erfinv", "prims::erf_inv")
def erfinv(x: Tensor) -> Tensor:
    near_zero = x * (x * x * (math.pi / 12) + 1) * like(_ROOT_PI / 2, x)
    return torch.where(x.abs() < 2.0**-11, near_zero, with_sign(_inverse_erfc(1 - x.abs()), x))


@in_float64("the normal quantile by Newton's method", "special_ndtri", "prims::ndtri")
def ndtri(p: Tensor) -> Tensor:
    size = _inverse_erfc(torch.where(p < 0.5, p, 1 - p) * 2) * like(math.sqrt(2), p)
    return select(p == 0.5, 0, with_sign(size, p - 0.5))


@in_float64("I0 by quadrature", "special_i0e", "prims::bessel_i0e")
def i0e(x: Tensor) -> Tensor:
    return _scaled_bessel(x, order=0)


@in_float64("I1 by quadrature", "special_i1e", "prims::bessel_i1e")
def i1e(x: Tensor) -> Tensor:
    return _scaled_bessel(x, order=1)


@in_float64(
    "I0 by quadrature", "i0", "special_i0", "special_modified_bessel_i0", "prims::bessel_i0"
)
def i0(x: Tensor) -> Tensor:
    return i0e(x) * x.abs().exp()


@in_float64("I1 by quadrature", "special_i1", "special_modified_bessel_i1", "prims::bessel_i1")
def i1(x: Tensor) -> Tensor:
    return i1e(x) * x.abs().exp()


def _scaled_bessel(x: Tensor, order: int) -> Tensor:
    """The midpoint rule over the angles at which the integrand has not yet died away."""
    count, size = 32, x.abs().unsqueeze(-1)
    reach = size.sqrt().reciprocal() * 13
    reach = select(reach > like(math.pi, x), math.pi, reach)
    angles = reach * (_steps(count, x) + 0.5) / count
    terms = ((angles / 2).sin().square() * size * -2).exp() * reach
    if order:
        terms = terms * angles.sin().square() * x.unsqueeze(-1)
    return select(x.abs() == math.inf, 0, total(terms) / like(math.pi * count, x))
