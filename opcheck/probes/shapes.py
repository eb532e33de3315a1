"""Other sizes for the dynamic dimensions: within the user's bounds, whatever torch inferred."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch

from opcheck.exporter.declared_dims import DeclaredDim
from opcheck.probes.sizes import Sizes

_MOST_GROWTH = 8
_ALWAYS_AFFORDABLE = 128


@dataclass(frozen=True)
class Axis:
    leaf: int
    axis: int | None
    """None where the input is itself an integer."""
    label: str
    size: Any
    """A sympy expression."""
    declared: DeclaredDim


class DynamicAxes:
    """The dynamic dimensions of a model's inputs."""

    def __init__(
        self,
        inputs: Sequence[torch.fx.Node],
        declared: Mapping[tuple[int, int | None], DeclaredDim],
        example: Sizes,
    ) -> None:
        self.axes: list[Axis] = []
        values = dict(example.values)
        named: dict[str, Any] = {}
        for leaf, node in enumerate(inputs):
            metadata: Any = node.meta.get("val")
            sizes = enumerate(metadata.shape) if isinstance(metadata, torch.Tensor) else None
            for axis, size in sizes or [(None, metadata)]:
                dim = declared.get((leaf, axis))
                label = node.name if axis is None else f"{node.name}.shape[{axis}]"
                if isinstance(size, torch.SymInt) and size.node.expr.free_symbols:
                    expression = size.node.expr
                    dim = dim or _inferred_bounds(example.ranges.get(expression), declared)
                elif dim and dim.required and dim.lower < dim.upper:
                    # Declared dynamic, but torch fixed it without a word.
                    expression = sympy.Symbol(dim.name or label, integer=True)
                    values[expression] = int(size)
                else:
                    continue
                if expression.free_symbols <= values.keys():
                    self.axes.append(Axis(leaf, axis, label, expression, dim))
                    named.setdefault(dim.name, []).append(expression)
        self.example = replace(example, values=values)
        self._tied = [sizes for name, sizes in named.items() if name]
        self._symbols = list(
            dict.fromkeys(s for a in self.axes for s in sorted(a.size.free_symbols, key=str))
        )

    def other_sizes(self) -> list[list[Sizes]]:
        """Lists of candidates. From each list, try the first that the module accepts."""
        example = self.example.values
        smallest = {symbol: self._smallest(symbol) for symbol in self._symbols}
        odd = {symbol: example[symbol] + 1 + example[symbol] % 2 for symbol in self._symbols}
        distinct = {symbol: odd[symbol] + 2 * rank for symbol, rank in self._ranks().items()}
        aims = [
            [smallest, {symbol: size + 1 for symbol, size in smallest.items()}],
            [distinct, odd, self._shifted(1), {s: 2 * example[s] for s in self._symbols}],
            [self._shifted(-1), {symbol: example[symbol] // 2 for symbol in self._symbols}],
            *([{symbol: size}] for symbol, size in self._past_inferred_bounds()),
        ]
        return [list(self._candidates(changes, least=1)) for changes in aims]

    def empty_sizes(self) -> list[list[Sizes]]:
        """Each dynamic dimension at 0 in turn."""
        return [list(self._candidates([{symbol: 0}], least=0)) for symbol in self._symbols]

    def describe(self, sizes: Sizes, symbols: set[sympy.Symbol] | None = None) -> str:
        """The sizes in the user's words, each once, for those symbols that a node depends on."""
        labels: dict[Any, str] = {}
        for axis in self.axes:
            if symbols is None or axis.size.free_symbols & symbols:
                labels.setdefault(axis.size, axis.declared.name or axis.label)
        described = (f"{label}={size.subs(sizes.values)}" for size, label in labels.items())
        return ", ".join(dict.fromkeys(described))

    def resize(self, inputs: Sequence[Any], sizes: Sizes) -> list[Any]:
        """The example inputs, cut or repeated, so that token ids and masks stay valid."""
        resized = list(inputs)
        for axis in self.axes:
            size = int(axis.size.subs(sizes.values))
            value = resized[axis.leaf]
            resized[axis.leaf] = size if axis.axis is None else _resize(value, axis.axis, size)
        return resized

    def _shifted(self, step: int) -> dict[sympy.Symbol, int]:
        return {symbol: self.example.values[symbol] + step for symbol in self._symbols}

    def _smallest(self, symbol: sympy.Symbol) -> int:
        return max([1, *(axis.declared.lower for axis in self.axes if axis.size == symbol)])

    def _ranks(self) -> dict[sympy.Symbol, int]:
        """Symbols that the user gave one name share a rank."""
        leaders = {s: next((t[0] for t in self._tied if s in t), s) for s in self._symbols}
        order = list(dict.fromkeys(leaders.values()))
        return {symbol: order.index(leader) % 4 for symbol, leader in leaders.items()}

    def _past_inferred_bounds(self) -> Iterator[tuple[sympy.Symbol, int]]:
        """A bound that the user did not declare marks a branch that the export left out."""
        for symbol in self._symbols:
            if (bounds := self.example.ranges.get(symbol)) is None:
                continue
            affordable = max(_ALWAYS_AFFORDABLE, _MOST_GROWTH * self.example.values[symbol])
            if bounds.lower > 2:
                yield symbol, int(bounds.lower) - 1
            if bounds.upper < affordable:
                yield symbol, int(bounds.upper) + 1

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
                if values not in seen and self._allowed(values, least):
                    seen.append(values)
                    yield replace(self.example, values=values)

    def _allowed(self, values: Mapping[sympy.Symbol, int], least: int) -> bool:
        for axis in self.axes:
            size = axis.size.subs(values)
            unchanged = size == axis.size.subs(self.example.values)
            if not unchanged and not max(least, axis.declared.lower) <= size <= axis.declared.upper:
                return False
        return all(len({size.subs(values) for size in tied}) == 1 for tied in self._tied)


def _inferred_bounds(bounds: Any, declared: Mapping[Any, DeclaredDim]) -> DeclaredDim:
    """A saved program has no declaration, so its recorded range is all there is to go by."""
    if declared or bounds is None:
        return DeclaredDim()
    # torch.export records 2 as the lower bound of a size that may be 0 or 1 too.
    lower = int(bounds.lower) if bounds.lower > 2 else 0
    return DeclaredDim(lower=lower, upper=int(min(bounds.upper, DeclaredDim.upper)))


def _resize(tensor: torch.Tensor, axis: int, size: int) -> torch.Tensor:
    length = tensor.shape[axis]
    if length == 0:
        return tensor.new_zeros([*tensor.shape[:axis], size, *tensor.shape[axis + 1 :]])
    resized = tensor.index_select(axis, torch.arange(size, device=tensor.device) % length)
    if size > length and tensor.is_floating_point():
        # Exact copies would tie, and would hide a mix-up of rows. Whole numbers may be masks.
        copies = resized.narrow(axis, length, size - length)
        shrunk = copies * (1 - torch.rand(copies.shape) / 8).to(copies)
        copies.copy_(torch.where(copies == copies.round(), copies, shrunk))
    return resized
