"""Factorizations, inverses and solves of small matrices, in float64, one column at a time.

The matrices have a fixed size, and the batch need not. Where PyTorch raises on a singular matrix,
these give infinities or NaN.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from opcheck.mend.formulations.basics import (
    cast,
    first_true,
    fixed,
    indices,
    require,
    select,
    total,
)
from opcheck.mend.formulations.registry import formulates

LARGEST_MATRIX = 32
_TAYLOR_TERMS = 14
_MOST_SQUARINGS = 32


def _wide(x: Tensor) -> Tensor:
    return cast(x, torch.float64)


def _transposed(x: Tensor) -> Tensor:
    return x.transpose(-1, -2)


def _order(matrix: Tensor) -> int:
    order = min(fixed(size, LARGEST_MATRIX) for size in matrix.shape[-2:])
    require(order > 0, "a matrix that is not empty")
    return order


def _rows(matrix: Tensor) -> Tensor:
    return indices(matrix.shape[-2], matrix).unsqueeze(1)


def _identity(matrix: Tensor) -> Tensor:
    return (_rows(matrix) == indices(matrix.shape[-2], matrix)).double()


def _diagonal(matrix: Tensor) -> Tensor:
    square = matrix[..., : _order(matrix), : _order(matrix)]
    return total(select(_identity(square) == 0, 0, square))


def _first_fault(faulty: Tensor) -> Tensor:
    """LAPACK's ``info``: the first bad step, counted from 1, or 0."""
    step = first_true(faulty).squeeze(faulty.dim() - 1)
    return select(step == faulty.shape[-1], 0, step + 1).int()


def _reordered(matrix: Tensor, rows: Tensor) -> Tensor:
    shape = (*torch.broadcast_shapes(matrix.shape[:-2], rows.shape[:-2]), *matrix.shape[-2:])
    return matrix.expand(shape).gather(-2, rows.expand(shape))


def _swap(matrix: Tensor, step: int, pivot: Tensor) -> Tensor:
    rows = _rows(matrix)
    return _reordered(matrix, torch.where(rows == step, pivot, select(rows == pivot, step, rows)))


def _substitute(triangle: Tensor, x: Tensor, upper: bool, unit: bool = False) -> Tensor:
    """Solves with one triangle of the matrix. The other is not read."""
    rows, steps = _rows(triangle), range(_order(triangle))
    for step in reversed(steps) if upper else steps:
        column, solved = triangle[..., step : step + 1], x[..., step : step + 1, :]
        solved = solved if unit else solved / column[..., step : step + 1, :]
        x = torch.where(rows < step if upper else rows > step, x - column * solved, x)
        x = torch.where(rows == step, solved, x)
    return x


@dataclass(frozen=True)
class _Factors:
    """L and U in one matrix, and the row that each step swapped with, counted from 0."""

    packed: Tensor
    pivots: Tensor

    def swapped(self, x: Tensor) -> Tensor:
        for step in range(self.pivots.shape[-1]):
            x = _swap(x, step, self.pivots[..., step : step + 1].unsqueeze(-1))
        return x

    def solve(self, x: Tensor) -> Tensor:
        lower_solved = _substitute(self.packed, self.swapped(x), upper=False, unit=True)
        return _substitute(self.packed, lower_solved, upper=True)

    def parity(self) -> Tensor:
        return (
            1 - total(self.pivots != indices(self.pivots.shape[-1], self.pivots)) % 2 * 2
        ).double()

    def info(self) -> Tensor:
        return _first_fault(_diagonal(self.packed) == 0)

    def as_lapack(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        return cast(self.packed, dtype), (self.pivots + 1).int()


def _factor(source: Tensor) -> _Factors:
    matrix, pivots = _wide(source), []
    rows, columns = _rows(matrix), indices(matrix.shape[-1], matrix)
    for step in range(_order(matrix)):
        pivot = matrix[..., step:, step : step + 1].abs().argmax(matrix.dim() - 2, True) + step
        matrix = _swap(matrix, step, pivot)
        top = matrix[..., step : step + 1, :]
        corner = top[..., step : step + 1]
        factors = matrix[..., step : step + 1] / select(corner == 0, 1, corner)
        below = torch.where(columns > step, matrix - factors * top, matrix)
        matrix = torch.where(rows > step, torch.where(columns == step, factors, below), matrix)
        pivots.append(pivot[..., 0])
    return _Factors(matrix, torch.cat(pivots, -1))


@formulates("Gaussian elimination", "linalg_lu_factor_ex", outputs=3)
@formulates("Gaussian elimination", "linalg_lu_factor", outputs=2)
def lu_factor(a: Tensor, pivoting: bool, *_: bool, outputs: int) -> tuple[Tensor, ...]:
    require(pivoting, "pivoting")
    factors = _factor(a)
    return (*factors.as_lapack(a.dtype), factors.info())[:outputs]


@formulates("the factors taken apart", "lu_unpack")
def lu_unpack(packed: Tensor, pivots: Tensor, data: bool, permutation: bool) -> tuple[Tensor, ...]:
    require(data and permutation, "all three factors")
    order, rows, columns = _order(packed), _rows(packed), indices(packed.shape[-1], packed)
    swaps = _Factors(packed, pivots.long() - 1).swapped(_identity(packed))
    lower = select(rows == columns, 1, select(rows < columns, 0, packed))[..., :order]
    upper = select(rows > columns, 0, packed)[..., :order, :]
    return cast(_transposed(swaps), packed.dtype), lower, upper


@formulates("Gaussian elimination", "linalg_lu")
def lu(a: Tensor, pivoting: bool) -> tuple[Tensor, ...]:
    packed, pivots = lu_factor(a, pivoting, outputs=2)
    return lu_unpack(packed, pivots, True, True)


@formulates("Gaussian elimination", "linalg_lu_solve")
def lu_solve(packed: Tensor, pivots: Tensor, b: Tensor, left: bool, adjoint: bool) -> Tensor:
    factors, x = _Factors(_wide(packed), pivots.long() - 1), _wide(b)
    if left and not adjoint:
        return cast(factors.solve(x), b.dtype)
    inverse = factors.solve(_identity(packed))
    inverse = _transposed(inverse) if adjoint else inverse
    return cast(inverse @ x if left else x @ inverse, b.dtype)


@formulates("Gaussian elimination", "linalg_inv_ex")
def inverse_and_info(a: Tensor, _checks: bool = False) -> tuple[Tensor, Tensor]:
    factors = _factor(a)
    return cast(factors.solve(_identity(a)), a.dtype), factors.info()


@formulates("Gaussian elimination", "linalg_inv", "inverse")
def inverse(a: Tensor) -> Tensor:
    return inverse_and_info(a)[0]


@formulates("Gaussian elimination", "_linalg_solve_ex")
def solve_with_factors(
    a: Tensor, b: Tensor, left: bool, _checks: bool = False
) -> tuple[Tensor, ...]:
    is_vector = b.dim() == 1 or (b.dim() == a.dim() - 1 and b.shape == a.shape[:-1])
    factors, x = _factor(a), _wide(b.unsqueeze(-1) if is_vector else b)
    x = factors.solve(x) if left else x @ factors.solve(_identity(a))
    return cast(x[..., 0] if is_vector else x, a.dtype), *factors.as_lapack(a.dtype), factors.info()


@formulates("Gaussian elimination", "linalg_solve_ex")
def solve_and_info(a: Tensor, b: Tensor, left: bool, _checks: bool) -> tuple[Tensor, Tensor]:
    solution, *_, info = solve_with_factors(a, b, left)
    return solution, info


@formulates("Gaussian elimination", "linalg_solve")
def solve(a: Tensor, b: Tensor, left: bool) -> Tensor:
    return solve_with_factors(a, b, left)[0]


@formulates("Gaussian elimination", "_linalg_det")
def determinant_with_factors(a: Tensor) -> tuple[Tensor, ...]:
    factors = _factor(_transposed(a))  # As PyTorch does, which shows in the factors.
    result = _diagonal(factors.packed).prod(a.dim() - 2) * factors.parity()
    return cast(result, a.dtype), *factors.as_lapack(a.dtype)


@formulates("Gaussian elimination", "linalg_det", "det")
def determinant(a: Tensor) -> Tensor:
    return determinant_with_factors(a)[0]


@formulates("Gaussian elimination", "_linalg_slogdet", outputs=4)
@formulates("Gaussian elimination", "linalg_slogdet", "slogdet", outputs=2)
def signed_log_determinant(a: Tensor, *, outputs: int) -> tuple[Tensor, ...]:
    factors = _factor(_transposed(a))  # As PyTorch does, which shows in the factors.
    diagonal = _diagonal(factors.packed)
    sign, log = diagonal.sign().prod(a.dim() - 2) * factors.parity(), total(diagonal.abs().log())
    return (cast(sign, a.dtype), cast(log, a.dtype), *factors.as_lapack(a.dtype))[:outputs]


@formulates("Gaussian elimination", "logdet")
def log_determinant(a: Tensor) -> Tensor:
    sign, log = signed_log_determinant(a, outputs=2)
    return select(sign < 0, torch.nan, log)


@formulates("substitution", "linalg_solve_triangular")
def solve_triangular(a: Tensor, b: Tensor, upper: bool, left: bool, unit: bool) -> Tensor:
    if left:
        return cast(_substitute(_wide(a), _wide(b), upper, unit), b.dtype)
    return _transposed(solve_triangular(_transposed(a), _transposed(b), not upper, True, unit))


@formulates("substitution", "triangular_solve")
def solve_triangular_and_copy(
    b: Tensor, a: Tensor, upper: bool, transposes: bool, unit: bool
) -> tuple[Tensor, Tensor]:
    x = solve_triangular(_transposed(a) if transposes else a, b, upper != transposes, True, unit)
    return x, a.expand(*x.shape[:-2], *a.shape[-2:]).clone()


@formulates("Cholesky's steps", "linalg_cholesky_ex")
def cholesky_and_info(a: Tensor, upper: bool, _checks: bool = False) -> tuple[Tensor, Tensor]:
    rest, rows, columns = _wide(_transposed(a) if upper else a), _rows(a), []
    for step in range(_order(a)):
        column = rest[..., step : step + 1]
        columns.append(select(rows < step, 0, column / column[..., step : step + 1, :].sqrt()))
        rest = rest - columns[-1] * _transposed(columns[-1])
    lower = torch.cat(columns, -1)
    info = _first_fault(~(_diagonal(lower) > 0))
    return cast(_transposed(lower) if upper else lower, a.dtype), info


@formulates("Cholesky's steps", "linalg_cholesky", "cholesky")
def cholesky(a: Tensor, upper: bool) -> Tensor:
    return cholesky_and_info(a, upper)[0]


@formulates("substitution", "cholesky_solve")
def cholesky_solve(b: Tensor, factor: Tensor, upper: bool) -> Tensor:
    lower = _wide(_transposed(factor) if upper else factor)
    halfway = _substitute(lower, _wide(b), upper=False)
    return cast(_substitute(_transposed(lower), halfway, upper=True), factor.dtype)


@formulates("substitution", "cholesky_inverse")
def cholesky_inverse(factor: Tensor, upper: bool) -> Tensor:
    return cholesky_solve(_identity(factor), factor, upper)


@formulates("a Taylor series with scaling and squaring", "linalg_matrix_exp", "matrix_exp")
def matrix_exp(a: Tensor) -> Tensor:
    """Right up to a norm of 2**31."""
    x, identity = _wide(a), _identity(a)
    norm = total(x.abs(), (-2, -1), keepdim=True)
    squarings = ((norm + 1).log2().ceil() + 1).clamp(max=_MOST_SQUARINGS)
    x, result = x / squarings.exp2(), identity
    for term in range(_TAYLOR_TERMS, 0, -1):
        result = identity + x @ result / term
    for step in range(_MOST_SQUARINGS):
        result = torch.where(squarings > step, result @ result, result)
    return cast(result, a.dtype)


@formulates("Householder reflections", "linalg_qr")
def qr(a: Tensor, mode: str) -> tuple[Tensor, Tensor]:
    """With LAPACK's signs."""
    r, rows, order = _wide(a), _rows(a), _order(a)
    q = _identity(a)
    for step in range(order):
        corner = r[..., step : step + 1, step : step + 1]
        below = select(rows <= step, 0, r[..., step : step + 1])
        squares = total(below * below, -2, keepdim=True)
        length = (squares + corner * corner).sqrt()
        head = corner + torch.where(corner < 0, -length, length)
        normal = torch.where(rows == step, head, below)
        scaled = select(squares == 0, 0, normal * 2 / (squares + head * head))
        r = r - scaled * total(normal * r, -2, keepdim=True)
        q = q - total(q * _transposed(normal), keepdim=True) * _transposed(scaled)
    r = select(rows > indices(r.shape[-1], r), 0, r)
    if mode != "complete":
        q, r = q[..., :order], r[..., :order, :]
    return a.new_zeros(0) if mode == "r" else cast(q, a.dtype), cast(r, a.dtype)
