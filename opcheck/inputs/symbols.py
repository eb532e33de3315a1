"""Numbers for the symbols in a graph's metadata."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import sympy
import torch

from opcheck.fx import tensors

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_PYTHON_TYPES: dict[type, Any] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


@dataclass(frozen=True)
class Sizes:
    values: Mapping[sympy.Symbol, int]
    ranges: Mapping[sympy.Symbol, Any] = field(default_factory=dict)
    data_dependent: int = 3
    """For symbols without a value, as near as their range allows."""
    _known: dict[Any, Any] = field(default_factory=dict, init=False, compare=False, repr=False)

    def evaluate(self, value: Any) -> Any:
        if not isinstance(value, _SYMBOLIC):
            return value
        if (expression := value.node.expr) not in self._known:
            chosen = {symbol: self._value(symbol) for symbol in expression.free_symbols}
            self._known[expression] = expression.xreplace(chosen)
        return _PYTHON_TYPES[type(value)](self._known[expression])

    def defines(self, metadata: Any) -> bool:
        """At some sizes, an expression that torch derived from the example has no value."""
        try:
            for part in symbolic_parts(metadata):
                self.evaluate(part)
        except (ZeroDivisionError, AssertionError):  # The second is for a negative remainder.
            return False
        return True

    def byte_size(self, metadata: Any) -> int:
        return sum(
            math.prod(map(self.evaluate, tensor.shape)) * tensor.element_size()
            for tensor in tensors.tensors_in(metadata)
        )

    def with_data_dependent(self, size: int) -> "Sizes":
        return replace(self, data_dependent=size)

    def doubled(self) -> "Sizes":
        return replace(self, values={symbol: 2 * size for symbol, size in self.values.items()})

    def _value(self, symbol: sympy.Symbol) -> Any:
        if symbol in self.values:
            return sympy.Integer(self.values[symbol])
        if not symbol.is_integer:
            return sympy.Float(0.75)
        size = sympy.Integer(self.data_dependent)
        bounds = self.ranges.get(symbol)
        return size if bounds is None else max(bounds.lower, min(bounds.upper, size))


def symbolic_parts(metadata: Any) -> list[Any]:
    """The symbolic sizes and scalars in some metadata."""
    parts = [
        part
        for leaf in tensors.leaves(metadata)
        for part in (leaf.shape if isinstance(leaf, torch.Tensor) else [leaf])
    ]
    return [part for part in parts if isinstance(part, _SYMBOLIC)]


def symbols_in(metadata: Any) -> set[sympy.Symbol]:
    return {symbol for part in symbolic_parts(metadata) for symbol in part.node.expr.free_symbols}


def example_sizes(inputs: Any, ranges: Mapping[sympy.Symbol, Any]) -> Sizes:
    """The sizes that the export was traced with, from the metadata of its inputs."""
    values: dict[sympy.Symbol, int] = {}
    parts = sorted(symbolic_parts(inputs), key=lambda part: len(part.node.expr.free_symbols))
    for part in parts:
        expression, hint = part.node.expr, part.node.hint
        unknown = expression.free_symbols - values.keys()
        if len(unknown) == 1 and isinstance(hint, int):
            (symbol,) = unknown
            roots = (
                [hint] if expression == symbol else _solve(expression.subs(values), symbol, hint)
            )
            if roots:
                values[symbol] = int(roots[0])
    return Sizes(values, ranges)


def _solve(expression: Any, symbol: sympy.Symbol, total: int) -> list[Any]:
    return list(sympy.solve(expression - total, symbol)) if expression.is_polynomial() else []
