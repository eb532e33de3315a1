"""Classes of unusual values, written over ordinary ones."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opcheck.fx import tensors
from opcheck.isolation.forking import can_fork
from opcheck.judge import limits

Fill = Callable[[Tensor], Tensor]
"""Gives unusual values in the shape of a real-valued tensor."""


@dataclass(frozen=True)
class EdgeClass:
    """One kind of unusual value, for each kind of dtype that has it."""

    name: str
    floats: Fill | None = None
    integers: Fill | None = None
    booleans: Fill | None = None
    may_overflow: bool = False
    """Whether an infinite or NaN answer from PyTorch means only that the values were too much."""
    needs_integers: bool = False

    def applies_to(self, values: Sequence[Any]) -> bool:
        if self.needs_integers:
            return any(map(tensors.is_integer, values))
        return any(self._fill(value) for value in values)

    def overwrite(self, values: Sequence[Any], free: Collection[int], draw: int) -> list[Any]:
        """Draws take turns: all free inputs at once, then each alone."""
        chosen = [index for index in free if self._fill(values[index])]
        if draw % 2 and chosen:
            chosen = [chosen[draw // 2 % len(chosen)]]
        return [self._apply(value) if i in chosen else value for i, value in enumerate(values)]

    def _fill(self, value: Any) -> Fill | None:
        if not isinstance(value, Tensor) or value.numel() == 0:
            return None
        if value.dtype == torch.bool:
            return self.booleans
        return self.floats if tensors.is_inexact(value) else self.integers

    def _apply(self, value: Tensor) -> Tensor:
        fill = self._fill(value)
        assert fill is not None
        real = tensors.as_real(value)
        filled = fill(real).to(real.dtype).contiguous()
        filled = torch.view_as_complex(filled) if value.is_complex() else filled
        return tensors.with_strides(filled, value.stride()).to(value.device)


def draws_for(values: Sequence[Any], most: int = limits.NODE_EDGE_DRAWS) -> int:
    """A small tensor needs several draws to meet each pair of unusual values."""
    largest = max((tensor.numel() for tensor in tensors.tensors_in(values)), default=1)
    return max(1, min(most, math.ceil(limits.VALUES_PER_EDGE / max(largest, 1))))


def _pick(like: Tensor, pool: Sequence[float], dtype: torch.dtype) -> Tensor:
    return torch.tensor(pool, dtype=dtype)[torch.randint(len(pool), like.shape)]


def _sprinkle(values: Tensor, unusual: Tensor, share: float) -> Tensor:
    chosen = torch.rand(values.shape) < share
    chosen.view(-1)[torch.randint(values.numel(), ())] = True
    return torch.where(chosen, unusual, values.to(unusual.dtype))


def _floats(pool: Sequence[float], share: float, *, signed: bool = True) -> Fill:
    def fill(values: Tensor) -> Tensor:
        info = torch.finfo(values.dtype)
        held = [x for x in pool if not 0 < abs(x) < math.inf or info.tiny <= abs(x) <= info.max]
        held = held or [info.max / 4]
        both = [*held, *(-x for x in held)] if signed else held
        return _sprinkle(values, _pick(values, both, torch.float64), share)

    return fill


def _integers(pool: Callable[[torch.iinfo], Sequence[int]], share: float) -> Fill:
    def fill(values: Tensor) -> Tensor:
        info = torch.iinfo(values.dtype)
        held = [x for x in pool(info) if info.min <= x <= min(info.max, 2**63 - 1)]
        return _sprinkle(values, _pick(values, held, torch.int64), share)

    return fill


def _rows(value: float) -> Fill:
    def fill(values: Tensor) -> Tensor:
        rows = values.reshape(-1, values.shape[-1] if values.ndim else 1).clone()
        chosen = _sprinkle(torch.zeros(len(rows), dtype=torch.bool), torch.tensor(True), 0.25)
        rows[chosen] = value
        return rows.reshape(values.shape)

    return fill


def _magnified(factors: Sequence[float]) -> Fill:
    def fill(values: Tensor) -> Tensor:
        info = torch.finfo(values.dtype)
        held = [x for x in factors if info.tiny * 16 <= x <= info.max / 16]
        return values.double() * held[int(torch.randint(len(held), ()))]

    return fill


def _sparse_or_dense(values: Tensor) -> Tensor:
    count = (1, values.numel(), values.numel() - 1)[int(torch.randint(3, ()))]
    return (torch.randperm(values.numel()) < count).reshape(values.shape)


_LARGE_INTEGERS = _integers(
    lambda _: [s * x for x in (100, 130, 300, 70_001, 2**24 + 1, 123_456_789_012) for s in (1, -1)],
    0.6,
)

_CLASSES: tuple[EdgeClass, ...] = (
    EdgeClass("all zeros", torch.zeros_like, torch.zeros_like, torch.zeros_like),
    EdgeClass("rows of zeros", _rows(0.0), _rows(0)),
    EdgeClass("signed zeros", _floats([0.0], 0.4), _integers(lambda _: [0], 0.4)),
    EdgeClass("NaN", _floats([math.nan], 0.2, signed=False)),
    EdgeClass("infinities", _floats([math.inf], 0.25)),
    EdgeClass("masked rows", _rows(-math.inf), booleans=_rows(False)),
    EdgeClass("nearly empty or full masks", booleans=_sparse_or_dense),
    EdgeClass("ties", _floats([0.5, 1, 1.5, 2, 2.5], 1), _integers(lambda _: [-2, -1, 1, 2], 1)),
    EdgeClass("exact multiples", _floats([0.1, 0.2, 0.3, 0.5, 1, 3, 6], 1)),
    EdgeClass("tails", _floats([12, 20, 30, 50, 90, 110], 0.5), may_overflow=True),
    EdgeClass("large values", _magnified([1e3, 1e9, 1e20]), may_overflow=True),
    EdgeClass("tiny values", _magnified([1e-3, 1e-8, 1e-25]), may_overflow=True),
    EdgeClass(
        "large integers",
        _floats([0.0, 1e-30], 0.5),
        _LARGE_INTEGERS,
        may_overflow=True,
        needs_integers=True,
    ),
)
_LIMITS = _integers(lambda info: [info.min, info.min, info.max, -1, -1], 1)


def edge_classes() -> tuple[EdgeClass, ...]:
    """The smallest integer over -1 can kill eager PyTorch, which only a fork survives."""
    extremes = EdgeClass("integer limits", integers=_LIMITS, may_overflow=True)
    return (*_CLASSES, extremes) if can_fork() else _CLASSES
