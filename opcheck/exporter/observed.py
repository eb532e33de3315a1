"""A capture of opcheck's own, which notes what torch forgets: whole stacks, and each guard's line.

It patches torch, so it belongs in a process of opcheck's. The stacks would also change the
exported file, which is why the user's export never runs this way.
"""

import contextlib
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import sympy
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.proxy import TracerBase

from opcheck.fx import source
from opcheck.results.base import Location

InputAxis = tuple[int, int]
"""The index of a leaf of the arguments, and one of its axes."""


@dataclass(frozen=True)
class Guard:
    """A condition on the inputs' sizes that the capture took for granted, and where it did."""

    condition: Any
    axes: Mapping[sympy.Symbol, InputAxis]
    stack: tuple[Location, ...]

    def holds(self, sizes: Mapping[InputAxis, int]) -> bool:
        """Also true where ``sizes`` lacks an axis that it needs."""
        values = {s: sympy.Integer(sizes[axis]) for s, axis in self.axes.items() if axis in sizes}
        try:
            return self.condition.xreplace(values) is not sympy.false
        except (ZeroDivisionError, AssertionError):
            return False

    @property
    def frozen_axis(self) -> InputAxis | None:
        """The axis that it allows one size only."""
        if not isinstance(self.condition, sympy.Eq) or len(self.axes) != 1:
            return None
        ((symbol, axis),) = self.axes.items()
        repeats = self.condition.count(symbol) > 1 or "Mod" in str(self.condition)
        return None if repeats else axis


@dataclass
class Observations:
    """What was seen of the captures in one ``observing`` block."""

    guards: list[Guard] = field(default_factory=list)
    symbols: dict[sympy.Symbol, InputAxis] = field(default_factory=dict)


@contextlib.contextmanager
def observing(inputs: Sequence[Any] = ()) -> Iterator[Observations]:
    """``inputs`` are the leaves of the arguments that the capture is given."""
    seen = Observations()
    leaf_of = {id(value): leaf for leaf, value in reversed(list(enumerate(inputs)))}
    make_fake, log_guard = FakeTensorMode.from_tensor, ShapeEnv._log_guard

    def from_tensor(mode: Any, tensor: torch.Tensor, **settings: Any) -> Any:
        fake = make_fake(mode, tensor, **settings)
        for axis, size in enumerate(fake.shape if id(tensor) in leaf_of else ()):
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                seen.symbols[size.node.expr] = leaf_of[id(tensor)], axis
        return fake

    def on_guard(shapes: Any, prefix: str, condition: Any, forcing_spec: bool) -> None:
        log_guard(shapes, prefix, condition, forcing_spec)
        if "suppressed" not in prefix and condition.free_symbols <= seen.symbols.keys():
            axes = {symbol: seen.symbols[symbol] for symbol in condition.free_symbols}
            seen.guards.append(Guard(condition, axes, current_stack()))

    with (
        _noting_foregone_comparisons(seen),
        mock.patch.object(TracerBase, "_filter_traceback_frames", _whole_stack, create=True),
        mock.patch.object(FakeTensorMode, "from_tensor", from_tensor),
        mock.patch.object(ShapeEnv, "_log_guard", on_guard),
    ):
        yield seen


@contextlib.contextmanager
def _noting_foregone_comparisons(seen: Observations) -> Iterator[None]:
    """torch takes every size to be above 0, and so makes no guard for ``size == 0``."""

    def noting(compare: Any, relation: Any) -> Any:
        def compared(size: torch.SymInt, other: Any) -> Any:
            result, known = compare(size, other), size.node.expr.free_symbols
            is_settled = isinstance(result, torch.SymBool) and not result.node.expr.free_symbols
            if is_settled and isinstance(other, int) and known and known <= seen.symbols.keys():
                frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
                caller = next(f for f in frames if f.f_code.co_filename != torch.__file__)
                if source.own_line([source.location_at(caller, caller.f_lineno)]):
                    plain = {symbol: sympy.Symbol(symbol.name, integer=True) for symbol in known}
                    asked = relation(size.node.expr.xreplace(plain), other)
                    axes = {plain[symbol]: seen.symbols[symbol] for symbol in known}
                    taken = asked if result.node.expr else ~asked
                    seen.guards.append(Guard(taken, axes, source.live_stack()))
            return result

        return compared

    with contextlib.ExitStack() as patches:
        for name in ("Eq", "Ne", "Gt", "Ge", "Lt", "Le"):
            method = f"__{name.lower()}__"
            compared = noting(getattr(torch.SymInt, method), getattr(sympy, name))
            patches.enter_context(mock.patch.object(torch.SymInt, method, compared))
        yield


def current_stack() -> tuple[Location, ...]:
    """Under strict capture and in decomposition, the model's code is not what is running."""
    compiled = torch._guards.TracingContext.extract_stack()
    replayed = torch.fx.traceback.get_current_meta().get("stack_trace") or ""
    recorded = source.parse("".join(compiled.format()) or replayed)
    return recorded if source.own_line(recorded) else source.live_stack()


def _whole_stack(tracer: Any, frames: Any) -> traceback.StackSummary:
    stack = reversed(source.live_stack())
    return traceback.StackSummary.from_list([(f.path, f.line, f.function, f.code) for f in stack])
