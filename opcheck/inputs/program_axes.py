"""The dynamic dimensions of an exported program."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import sympy
import torch

from opcheck.exporter.declared_dims import DeclaredDim
from opcheck.fx.program import Program
from opcheck.inputs.shapes import Axes, Axis, depends_linearly, equal_sizes, solved
from opcheck.inputs.symbols import Sizes, example_sizes, symbolic_parts
from opcheck.judge import limits

# Bounds above this come from the width of an index, not from the model.
_LARGEST_BOUND = 2**31 - 2


class DynamicAxes(Axes):
    """Within the user's bounds, whatever torch inferred."""

    def __init__(
        self, program: Program, declared: Mapping[tuple[int, int | None], DeclaredDim]
    ) -> None:
        metadata: list[Any] = [node.meta.get("val") for node in program.inputs]
        example = example_sizes(metadata, program.exported.range_constraints)
        values = dict(example.values)
        axes: list[Axis] = []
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
                    axes.append(Axis(leaf, axis, label, expression, dim))
        self._program = program
        followers = _followers(axes, values, program)
        for multiple, free in narrowed.items():
            (root,) = multiple.free_symbols
            # Rounding must not give the nodes empty tensors, where the input is not empty.
            nearest = sympy.floor(solved(multiple, free))
            followers[root] = sympy.Max(nearest, sympy.Min(free, 1))
        super().__init__(axes, replace(example, values=values), followers)

    def other_sizes(self) -> list[list[Sizes]]:
        past = (
            self._candidates([{symbol: size}], 1) for symbol, size in self._past_inferred_bounds()
        )
        return [*super().other_sizes(), *map(list, past)]

    def is_affordable(self, sizes: Sizes) -> bool:
        """Whether the activations stay small, or grow little."""
        growth = sum(
            sizes.byte_size(site.call.output) - self.example.byte_size(site.call.output)
            for site in self._program.sites
            if sizes.defines(site.call.output)
        )
        return growth <= limits.AFFORDABLE_BYTES

    def untried_bounds(self) -> str:
        """The upper bounds that torch inferred, and that ``other_sizes`` does not go past."""
        return ", ".join(
            self.describe(replace(self.example, values={**self.example.values, s: top}), {s})
            for s, top, affordable in self._tops
            if not affordable
        ).replace("=", "<=")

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
        if size <= max(
            limits.AFFORDABLE_SIZE, limits.AFFORDABLE_GROWTH * self.example.values[symbol]
        ):
            return True
        sizes = next(self._candidates([{symbol: size}], least=1))
        outputs = (site.call.output for site in self._program.sites)
        totals = itertools.accumulate(map(sizes.byte_size, outputs))
        return all(total <= limits.AFFORDABLE_BYTES for total in totals)


def _followers(
    axes: Sequence[Axis], example: Mapping[sympy.Symbol, int], program: Program
) -> dict[sympy.Symbol, Any]:
    plain, equal = [axis for axis in axes if axis.size.is_Symbol], equal_sizes(axes, example)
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


def _is_multiple(size: Any) -> bool:
    symbol = next(iter(size.free_symbols))
    return depends_linearly(size, symbol) and size.coeff(symbol) > 1


def _inferred_bounds(bounds: Any, declared: Mapping[Any, DeclaredDim]) -> DeclaredDim:
    """A saved program has no declaration, so its recorded range is all there is to go by."""
    if declared or bounds is None:
        return DeclaredDim()
    # torch.export records 2 as the lower bound of a size that may be 0 or 1 too.
    lower = int(bounds.lower) if bounds.lower > 2 else 0
    upper = int(bounds.upper) if bounds.upper < _LARGEST_BOUND else DeclaredDim.upper
    return DeclaredDim(lower=lower, upper=upper)
