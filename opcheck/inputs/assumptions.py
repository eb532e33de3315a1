"""Sizes at which something that torch assumed of the example is false.

The exporter drops these guards without a word, and the file may be right without them, so only a
run can tell. Some hold for every size near the example: a pool's window grows only in big steps.
"""

import math
from collections.abc import Callable, Iterator

import sympy
import torch

from opcheck.exporter.private import Mod, PythonMod, PythonPrinter
from opcheck.fx.program import Program
from opcheck.inputs.program_axes import DynamicAxes
from opcheck.inputs.symbols import Sizes, symbolic_parts

_STEPS = (1, 2, 3, 4, 5, 6, 7, 8)
_FACTORS = (1.125, 1.25, 1.5, 1.75, 2, 2.5, 3, 4)
_ALWAYS_TRIED = (16, 32, 64, 128)


class Assumptions:
    """Those of a program that no run has broken yet."""

    def __init__(self, program: Program, axes: DynamicAxes) -> None:
        self._axes = axes
        tests = map(_compiled, _guards(program, axes.example))
        self._unbroken = [holds for holds in tests if holds(axes.example)]

    def note_run(self, sizes: Sizes) -> None:
        self._unbroken = [holds for holds in self._unbroken if holds(sizes)]

    def breaking(self) -> Iterator[Sizes]:
        """Nearest to the example first. It follows what is noted between its steps."""
        axes = self._axes
        aims = [
            (abs(math.log(size / example)), number, size)
            for number, dimension in enumerate(axes.dimensions if self._unbroken else ())
            if (example := axes.size_of(dimension, axes.example)) > 0
            for size in _ladder(example)
        ]
        for _, number, size in sorted(aims):
            for sizes in axes.with_size(axes.dimensions[number], size)[:1]:
                if not all(holds(sizes) for holds in self._unbroken):
                    yield sizes


def divide_evenly(program: Program, example: Sizes, sizes: Sizes) -> bool:
    """Whether the remainders are those that torch assumed when it worked out the nodes' sizes."""
    remainders = (each for each in _guards(program, example) if each.has(Mod, PythonMod, sympy.Mod))
    return all(_compiled(each)(sizes) for each in remainders)


def _guards(program: Program, example: Sizes) -> list[sympy.Basic]:
    parts = symbolic_parts([node.meta.get("val") for node in program.inputs])
    if not parts:
        return []
    shapes = parts[0].node.shape_env
    guards = (*shapes.guards, *shapes.deferred_runtime_asserts.get(None, ()))
    conditions = dict.fromkeys(guard.expr for guard in guards)
    return [each for each in conditions if each.free_symbols <= example.values.keys()]


def _compiled(condition: sympy.Basic) -> Callable[[Sizes], bool]:
    """As Python, in the way torch evaluates its guards. sympy takes a thousand times as long."""
    code = compile(PythonPrinter().doprint(condition), "<guard>", "eval")
    symbols = condition.free_symbols

    def holds(sizes: Sizes) -> bool:
        values = {symbol.name: sizes.values[symbol] for symbol in symbols}
        try:
            return bool(eval(code, {"math": math, "torch": torch}, values))
        except (ArithmeticError, NameError):
            return False

    return holds


def _ladder(example: int) -> set[int]:
    near = {example + sign * step for step in _STEPS for sign in (1, -1)}
    far = {round(example * factor**sign) for factor in _FACTORS for sign in (1, -1)}
    large = {size for size in _ALWAYS_TRIED if size > example}
    return {size for size in near | far | large if size > 0}
