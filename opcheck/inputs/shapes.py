"""Other sizes for the dynamic dimensions: within the user's bounds, whatever torch inferred."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import sympy
import torch

from opcheck.exporter.declared_dims import DeclaredDim
from opcheck.fx import tensors
from opcheck.fx.program import Program
from opcheck.inputs.symbols import Sizes, example_sizes, symbolic_parts

_MOST_GROWTH = 8
_ALWAYS_AFFORDABLE = 128
_AFFORDABLE_BYTES = 1_000_000_000
# Bounds above this come from the width of an index, not from the model.
_LARGEST_BOUND = 2**31 - 2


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


class DynamicAxes:
    """The dynamic dimensions of a model's inputs."""

    def __init__(
        self, program: Program, declared: Mapping[tuple[int, int | None], DeclaredDim]
    ) -> None:
        metadata: list[Any] = [node.meta.get("val") for node in program.inputs]
        example = example_sizes(metadata, program.exported.range_constraints)
        values = dict(example.values)
        self.axes: list[Axis] = []
        narrowed: dict[Any, sympy.Symbol] = {}
        for leaf, (node, value) in enumerate(zip(program.inputs, metadata, strict=True)):
            sizes = enumerate(value.shape) if isinstance(value, torch.Tensor) else None
            for axis, size in sizes or [(None, value)]:
                dim = declared.get((leaf, axis))
                label = node.name if axis is None else f"{node.name}.shape[{axis}]"
                if isinstance(size, torch.SymInt) and size.node.expr.free_symbols:
                    expression = size.node.expr
                    if dim and not dim.is_derived and _is_multiple(expression):
                        # Declared free, but torch allowed only every n-th size without a word.
                        free = sympy.Symbol(dim.name or label, integer=True)
                        expression = narrowed.setdefault(expression, free)
                        values[expression] = size.node.hint
                    dim = dim or _inferred_bounds(example.ranges.get(expression), declared)
                elif dim and dim.required and dim.lower < dim.upper:
                    # Declared dynamic, but torch fixed it without a word.
                    expression = sympy.Symbol(dim.name or label, integer=True)
                    values[expression] = int(size)
                else:
                    continue
                if expression.free_symbols <= values.keys():
                    self.axes.append(Axis(leaf, axis, label, expression, dim))
        self.example = replace(example, values=values)
        self._program = program
        self._followers = _followers(self.axes, values, program)
        for multiple, free in narrowed.items():
            (root,) = multiple.free_symbols
            # Rounding must not give the nodes empty tensors, where the input is not empty.
            nearest = sympy.floor(_solved(multiple, free))
            self._followers[root] = sympy.Max(nearest, sympy.Min(free, 1))
        symbols = (s for axis in self.axes for s in sorted(axis.size.free_symbols, key=str))
        self._symbols = [s for s in dict.fromkeys(symbols) if s not in self._followers]

    def other_sizes(self) -> list[list[Sizes]]:
        """Lists of candidates. From each list, try the first that the module accepts."""
        example = self.example.values
        smallest = {symbol: self._smallest(symbol) for symbol in self._symbols}
        odd = {symbol: example[symbol] + 1 + example[symbol] % 2 for symbol in self._symbols}
        distinct = {
            symbol: odd[symbol] + 2 * (rank % 4) for rank, symbol in enumerate(self._symbols)
        }
        aims = [
            [distinct, odd, self._shifted(1), {s: 2 * example[s] for s in self._symbols}],
            [self._shifted(-1), {symbol: example[symbol] // 2 for symbol in self._symbols}],
            # Late, since a fault that is reported at size 1 is easily dismissed.
            [smallest, {symbol: size + 1 for symbol, size in smallest.items()}],
            *([{symbol: size}] for symbol, size in self._past_inferred_bounds()),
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
            next((axis for axis in plain_first if _depends_linearly(axis.size, symbol)), None)
            for symbol in self._symbols
        )
        return list(filter(None, firsts))

    def size_of(self, axis: Axis, sizes: Sizes) -> int:
        return int(axis.size.xreplace(sizes.values))

    def with_size(self, dimension: Axis, size: int) -> list[Sizes]:
        """Candidates that differ from the example in this dimension, if its bounds allow that."""
        (symbol,) = dimension.size.free_symbols
        value = _solved(dimension.size, sympy.Integer(size))
        return list(self._candidates([{symbol: int(value)}], least=0)) if value.is_Integer else []

    def is_affordable(self, sizes: Sizes) -> bool:
        """Whether the activations stay small, or grow little."""
        growth = sum(
            sizes.byte_size(site.call.output) - self.example.byte_size(site.call.output)
            for site in self._program.sites
        )
        return growth <= _AFFORDABLE_BYTES

    def is_joined(self, dimension: Axis) -> bool:
        """Whether the graph adds to it, as new tokens to the past."""
        parts = symbolic_parts([site.call.output for site in self._program.sites])
        return any(
            part.node.expr.is_Add and dimension.size in part.node.expr.args for part in parts
        )

    def untried_bounds(self) -> str:
        """The upper bounds that torch inferred, and that ``other_sizes`` does not go past."""
        return ", ".join(
            self.describe(replace(self.example, values={**self.example.values, s: top}), {s})
            for s, top, affordable in self._tops
            if not affordable
        ).replace("=", "<=")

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

    def _past_inferred_bounds(self) -> Iterator[tuple[sympy.Symbol, int]]:
        """A bound that the user did not declare marks a branch that the export left out."""
        for symbol in self._symbols:
            if (bounds := self.example.ranges.get(symbol)) is None:
                continue
            if bounds.lower > 2:
                yield symbol, int(bounds.lower) - 1
        yield from ((symbol, top + 1) for symbol, top, affordable in self._tops if affordable)

    @cached_property
    def _tops(self) -> list[tuple[sympy.Symbol, int, bool]]:
        """Upper bounds that only torch set, and whether a run just past them is affordable."""
        return [
            (symbol, int(bounds.upper), self._is_affordable(symbol, int(bounds.upper) + 1))
            for symbol in self._symbols
            if (bounds := self.example.ranges.get(symbol)) is not None
            and bounds.upper < _LARGEST_BOUND
            and any(self._candidates([{symbol: int(bounds.upper) + 1}], least=1))
        ]

    def _is_affordable(self, symbol: sympy.Symbol, size: int) -> bool:
        if size <= max(_ALWAYS_AFFORDABLE, _MOST_GROWTH * self.example.values[symbol]):
            return True
        sizes = next(self._candidates([{symbol: size}], least=1))
        outputs = (site.call.output for site in self._program.sites)
        totals = itertools.accumulate(map(sizes.byte_size, outputs))
        return all(total <= _AFFORDABLE_BYTES for total in totals)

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


def _followers(
    axes: Sequence[Axis], example: Mapping[sympy.Symbol, int], program: Program
) -> dict[sympy.Symbol, Any]:
    """Sizes that mean the same as others, in the order in which they can be worked out.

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

    # A sum that the graph computes, and that an input has too: past tokens plus new ones.
    outputs = [site.call.output for site in program.graph.sites.values()] if len(plain) > 1 else []
    computed = dict.fromkeys(part.node.expr for part in symbolic_parts(outputs))
    totals: dict[sympy.Symbol, Any] = {}
    for total in (
        e.xreplace(equal) for e in computed if e.is_Add and e.free_symbols <= example.keys()
    ):
        size = total.xreplace(example)
        for symbol in (axis.size for axis in plain if axis.size not in equal):
            if size == example[symbol] and all(example[s] < size for s in total.free_symbols):
                totals.setdefault(symbol, total)
    return {**dict(sorted(totals.items(), key=lambda item: example[item[0]])), **equal}


def _depends_linearly(size: Any, symbol: sympy.Symbol) -> bool:
    is_polynomial = size.free_symbols == {symbol} and size.is_polynomial(symbol)
    return bool(is_polynomial and sympy.degree(size, symbol) == 1)


def _is_multiple(size: Any) -> bool:
    symbol = next(iter(size.free_symbols))
    return _depends_linearly(size, symbol) and size.coeff(symbol) > 1


def _solved(size: Any, total: Any) -> Any:
    """The value of the one symbol in a linear size, at which the size is ``total``."""
    (symbol,) = size.free_symbols
    return (total - size.xreplace({symbol: sympy.Integer(0)})) / size.coeff(symbol)


def _inferred_bounds(bounds: Any, declared: Mapping[Any, DeclaredDim]) -> DeclaredDim:
    """A saved program has no declaration, so its recorded range is all there is to go by."""
    if declared or bounds is None:
        return DeclaredDim()
    # torch.export records 2 as the lower bound of a size that may be 0 or 1 too.
    lower = int(bounds.lower) if bounds.lower > 2 else 0
    upper = int(bounds.upper) if bounds.upper < _LARGEST_BOUND else DeclaredDim.upper
    return DeclaredDim(lower=lower, upper=upper)


def resized_along(tensor: torch.Tensor, axis: int, size: int) -> torch.Tensor:
    length = tensor.shape[axis]
    if length == 0:
        return tensor.new_zeros([*tensor.shape[:axis], size, *tensor.shape[axis + 1 :]])
    positions = torch.arange(size, device=tensor.device)
    if _is_padding_mask(tensor, axis):  # Repeating it would put padding in the middle.
        return tensor.index_select(axis, positions * length // max(size, 1))
    resized = tensor.index_select(axis, positions % length)
    if size > length and tensor.is_floating_point():
        # Exact copies would tie, and would hide a mix-up of rows. Whole numbers may be masks.
        copies = resized.narrow(axis, length, size - length)
        shrunk = copies * (1 - torch.rand(copies.shape) / 8).to(copies)
        copies.copy_(torch.where(copies == copies.round(), copies, shrunk))
    return resized


def _is_padding_mask(tensor: torch.Tensor, axis: int) -> bool:
    """Rows of zeros and ones, each of which changes at most once."""
    if tensor.ndim != 2 or axis != 1 or tensor.is_complex() or not tensors.has_data(tensor):
        return False
    is_binary = ((tensor == 0) | (tensor == 1)).all()
    return bool(is_binary and ((tensor[:, 1:] != tensor[:, :-1]).sum(1) <= 1).all())
