"""Other sizes for the dynamic dimensions of a model's inputs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import sympy
import torch

from opcheck.exporter.declared_dims import DeclaredDim
from opcheck.inputs.symbols import Sizes
from opcheck.judge.padding import is_padding_mask

_IMAGE_STRIDE = 32


@dataclass(frozen=True)
class Axis:
    leaf: int
    axis: int | None
    """None where the input is itself an integer."""
    label: str
    size: Any
    """A sympy expression."""
    declared: DeclaredDim

    @property
    def name(self) -> str:
        return self.declared.name or self.label


class Axes:
    """The dynamic dimensions of a model's inputs."""

    def __init__(self, axes: list[Axis], example: Sizes, followers: Mapping[Any, Any]) -> None:
        """``followers`` are sizes that others decide, in the order in which to work them out."""
        self.axes, self.example, self._followers = axes, example, followers
        symbols = (s for axis in axes for s in sorted(axis.size.free_symbols, key=str))
        self._symbols = [s for s in dict.fromkeys(symbols) if s not in followers]

    def is_affordable(self, sizes: Sizes) -> bool:
        """Whether the values inside the model stay small, as far as that is known beforehand."""
        return True

    def other_sizes(self) -> list[list[Sizes]]:
        """Lists of candidates. From each list, try the first that the module accepts."""
        example = self.example.values
        smallest = {symbol: self._smallest(symbol) for symbol in self._symbols}
        odd = {symbol: example[symbol] + 1 + example[symbol] % 2 for symbol in self._symbols}
        distinct = {
            symbol: odd[symbol] + 2 * (rank % 4) for rank, symbol in enumerate(self._symbols)
        }
        doubled = {symbol: 2 * example[symbol] for symbol in self._symbols}
        strided = {s: min(size, example[s] + _IMAGE_STRIDE) for s, size in doubled.items()}
        aims = [
            [distinct, odd, self._shifted(1), strided, doubled],
            [self._shifted(-1), {symbol: example[symbol] // 2 for symbol in self._symbols}],
            # Late, since a fault that is reported at size 1 is easily dismissed.
            [smallest, {symbol: size + 1 for symbol, size in smallest.items()}],
        ]
        return [list(self._candidates(changes, least=1)) for changes in aims]

    def empty_sizes(self) -> list[list[Sizes]]:
        """Each dynamic dimension at 0 in turn."""
        return [list(self._candidates([{symbol: 0}], least=0)) for symbol in self._symbols]

    @cached_property
    def dimensions(self) -> list[Axis]:
        """One axis for each size that can be set on its own."""
        plain_first = sorted(self.axes, key=lambda axis: not axis.size.is_Symbol)
        firsts = (
            next((axis for axis in plain_first if depends_linearly(axis.size, symbol)), None)
            for symbol in self._symbols
        )
        return list(filter(None, firsts))

    def size_of(self, axis: Axis, sizes: Sizes) -> int:
        return int(axis.size.xreplace(sizes.values))

    def with_size(self, dimension: Axis, size: int) -> list[Sizes]:
        """Candidates that differ from the example in this dimension, if its bounds allow that."""
        return self.with_sizes({dimension: size})

    def with_sizes(self, wanted: Mapping[Axis, int]) -> list[Sizes]:
        change = {
            next(iter(dimension.size.free_symbols)): solved(dimension.size, sympy.Integer(size))
            for dimension, size in wanted.items()
        }
        if not all(value.is_Integer for value in change.values()):
            return []
        return list(self._candidates([{s: int(value) for s, value in change.items()}], least=0))

    def describe(self, sizes: Sizes, symbols: set[sympy.Symbol] | None = None) -> str:
        """The sizes in the user's words, each once, for those symbols that a node depends on."""
        labels: dict[Any, str] = {}
        for axis in self.axes:
            if symbols is None or axis.size.free_symbols & symbols:
                labels.setdefault(axis.size, axis.name)
        described = (f"{label}={size.xreplace(sizes.values)}" for size, label in labels.items())
        return ", ".join(dict.fromkeys(described))

    def resize(self, inputs: Sequence[Any], sizes: Sizes) -> list[Any]:
        """The example inputs, cut or repeated, so that token ids and masks stay valid."""
        resized = list(inputs)
        for axis in self.axes:
            size = int(axis.size.xreplace(sizes.values))
            value = resized[axis.leaf]
            resized[axis.leaf] = (
                size if axis.axis is None else resized_along(value, axis.axis, size)
            )
        return resized

    def _shifted(self, step: int) -> dict[sympy.Symbol, int]:
        return {symbol: self.example.values[symbol] + step for symbol in self._symbols}

    def _smallest(self, symbol: sympy.Symbol) -> int:
        return max([1, *(axis.declared.lower for axis in self.axes if axis.size == symbol)])

    def _candidates(self, changes: list[dict[sympy.Symbol, int]], least: int) -> Iterator[Sizes]:
        example = self.example.values
        seen = [dict(example)]
        for change in changes:
            # Dimensions of equal size may have to stay equal, and others may have to stay put.
            by_size = [
                {s: size for s in self._symbols if example[s] == example[symbol]}
                for symbol, size in change.items()
            ]
            for part in (change, *by_size):
                values = {**example, **part}
                for follower, leaders in self._followers.items():
                    values[follower] = int(leaders.xreplace(values))
                if values not in seen and self._allowed(values, least):
                    seen.append(values)
                    yield replace(self.example, values=values)

    def _allowed(self, values: Mapping[sympy.Symbol, int], least: int) -> bool:
        for axis in self.axes:
            size = axis.size.xreplace(values)
            unchanged = size == axis.size.xreplace(self.example.values)
            if not unchanged and not max(least, axis.declared.lower) <= size <= axis.declared.upper:
                return False
        return True


def equal_sizes(axes: Sequence[Axis], example: Mapping[sympy.Symbol, int]) -> dict[Any, Any]:
    """Sizes that mean the same as earlier ones.

    Modules often accept sizes that nobody would feed, such as a mask shorter than its tokens.
    """
    plain = [axis for axis in axes if axis.size.is_Symbol]
    equal: dict[sympy.Symbol, Any] = {}
    for index, axis in enumerate(plain):
        for earlier in plain[:index]:
            names = axis.declared.name, earlier.declared.name
            alike = names[0] == names[1] if all(names) else axis.axis == earlier.axis
            leader = equal.get(earlier.size, earlier.size)
            if alike and example[axis.size] == example[leader] and leader != axis.size:
                equal.setdefault(axis.size, leader)
    return equal


def depends_linearly(size: Any, symbol: sympy.Symbol) -> bool:
    is_polynomial = size.free_symbols == {symbol} and size.is_polynomial(symbol)
    return bool(is_polynomial and sympy.degree(size, symbol) == 1)


def solved(size: Any, total: Any) -> Any:
    """The value of the one symbol in a linear size, at which the size is ``total``."""
    (symbol,) = size.free_symbols
    return (total - size.xreplace({symbol: sympy.Integer(0)})) / size.coeff(symbol)


def resized_along(tensor: torch.Tensor, axis: int, size: int) -> torch.Tensor:
    length = tensor.shape[axis]
    if length == 0:
        return tensor.new_zeros([*tensor.shape[:axis], size, *tensor.shape[axis + 1 :]])
    positions = torch.arange(size, device=tensor.device)
    if axis == 1 and is_padding_mask(tensor):  # Repeating it would put padding in the middle.
        return tensor.index_select(axis, positions * length // max(size, 1))
    resized = tensor.index_select(axis, positions % length)
    if size > length and tensor.is_floating_point():
        # Exact copies would tie, and would hide a mix-up of rows. Whole numbers may be masks.
        copies = resized.narrow(axis, length, size - length)
        shares = torch.rand(copies.shape).div_(-8).add_(1).to(copies)
        copies.mul_(shares.masked_fill_(copies == copies.round(), 1))
    return resized
