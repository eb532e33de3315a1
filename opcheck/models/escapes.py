"""Values that leave PyTorch for Python during a run, and that a traced file keeps as constants."""

import contextlib
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from opcheck.fx import source, tensors
from opcheck.judge.case import Origin
from opcheck.models.module_reference import ModuleReference
from opcheck.models.module_runs import Conditions, ModuleRunner
from opcheck.results.base import Location

Escapes = list[tuple[Location | None, str]]
"""In order, the line of each such value, and the value as text."""

_VALUES = ("item", "tolist", "numpy", "__array__", "__int__", "__float__", "__bool__", "__index__")
_LENGTHS = ("__len__", "unbind", "split")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_MOST_CASES = 3
_STEPPED_RANGE = re.compile(r"\brange\(.+,.+,")
_LONG_STEP = 1024

ADVICE = (
    "Keep that value in a tensor: choose with torch.where, and use x.shape[0] for len(x). With"
    " dynamo=True, torch.cond can hold both sides of a branch."
)


def inputs_that_move_them(
    reference: ModuleReference, seed: int, sizes_follow_data: bool
) -> Iterator[list[Any]]:
    """Inputs on which some branch or number in Python comes out otherwise than on the example.

    Only the tracer shows what Python does with a size, and that costs more than a plain run.
    """

    def escapes_on(inputs: Sequence[Any], most: int | None, origin: Origin = "real") -> Any:
        if sizes_follow_data:
            with contextlib.suppress(Exception):  # Not every module can be traced.
                return reference.call(_traced_escapes, inputs, origin=origin)[1]
        return reference.call(_eager_escapes, inputs, most, origin=origin)

    seen = [first := escapes_on(reference.example, None)]
    for inputs in _varied(reference.example, seed) if first else ():
        with contextlib.suppress(Exception):  # The model does not accept them.
            escapes = escapes_on(inputs, len(first), origin="made up")
            if escapes not in seen and len(seen) <= _MOST_CASES:
                seen.append(escapes)
                yield inputs
    for at, (line, value) in enumerate(first):
        is_branch = line and value in ("True", "False") and not source.is_installed(line)
        if is_branch and all(other[at : at + 1] in ([], [(line, value)]) for other in seen):
            reference.caveats.append(
                f"No input that was tried takes the other side of the branch at {line}, which a"
                " traced file lacks. Give one with --inputs to get it checked."
            )
            return


def baked_lines(reference: ModuleReference, failing: Sequence[Any]) -> list[Location]:
    """The lines that the tracer warns of, and that give another value on the failing inputs."""
    try:
        warned, before, _ = reference.call(_traced_escapes, reference.example)
        _, after, _ = reference.call(_traced_escapes, failing, origin="made up")
    except Exception:  # Then the tracer did not make the file.
        return []

    def values_at(line: Location, escapes: Escapes) -> list[str]:
        return [value for location, value in escapes if location == line]

    # The tracer unrolls a loop over a size without a word.
    lines = dict.fromkeys(at for at, _ in before if at and (at in warned or "range(" in at.code))
    return [line for line in lines if values_at(line, after) not in ([], values_at(line, before))]


def size_thresholds(reference: ModuleReference) -> list[tuple[int, int]]:
    """Where Python compares a size with a number: that size in the example, and the number."""
    try:
        _, escapes, compared = reference.call(_traced_escapes, reference.example)
    except Exception:
        return []
    # A loop in steps makes one turn for every size up to its step.
    stepped = [
        (int(value), _LONG_STEP)
        for line, value in escapes
        if line and value.isdecimal() and _STEPPED_RANGE.search(line.code)
    ]
    return list(dict.fromkeys([*compared, *stepped]))


def lines_calling(reference: ModuleReference, function: str) -> list[Location]:
    calls = reference.call(_eager_escapes, reference.example, None, [function])
    return list(dict.fromkeys(line for line, _ in calls if line))


class _Enough(BaseException):
    """The rest of the run is of no interest. No handler in the model may catch this."""


class _Watching(TorchFunctionMode):
    def __init__(self, names: Sequence[str], most: int | None = None) -> None:
        super().__init__()
        self._names, self._most = names, most
        self.escapes: Escapes = []
        self.thresholds: list[tuple[int, int]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if name.strip("_") in _COMPARISONS and len(args) == 2:
            self._note_threshold(*args)
        if name in self._names:
            value = len(result) if isinstance(result, tuple) else result
            text = str(hash(value.tobytes())) if hasattr(value, "tobytes") else repr(value)
            self.escapes.append((source.running_location(sys._getframe()), text))
            if len(self.escapes) == self._most:
                raise _Enough
        return result

    def _note_threshold(self, one: Any, other: Any) -> None:
        """The tracer makes a tensor of every size, a weight's too, so either may be the limit."""
        if torch.jit.is_tracing() and _is_size(one) and (type(other) is int or _is_size(other)):
            with warnings.catch_warnings(action="ignore"):
                pair = int(one), int(other)
            if type(other) is int:
                self.thresholds.append(pair)
            elif pair[0] != pair[1]:
                self.thresholds += [pair, (pair[1], pair[0])]


def _is_size(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.int64 and value.dim() == 0


def _eager_escapes(
    runner: ModuleRunner,
    conditions: Conditions,
    inputs: Sequence[Any],
    most: int | None,
    names: Sequence[str] = _VALUES,
) -> Escapes:
    watching = _Watching(names, most)
    with watching, contextlib.suppress(_Enough):
        runner.run(conditions, inputs)
    return watching.escapes


def _traced_escapes(
    runner: ModuleRunner, conditions: Conditions, inputs: Sequence[Any]
) -> tuple[set[Location | None], Escapes, list[tuple[int, int]]]:
    """Under the tracer, sizes are tensors too."""
    warned: set[Location | None] = set()
    watching = _Watching((*_VALUES, *_LENGTHS))

    def run(*traced: Tensor) -> Tensor:
        given = iter(traced)
        with watching:
            runner.run(
                conditions,
                [next(given) if isinstance(value, Tensor) else value for value in inputs],
            )
        return traced[0] + 0

    with warnings.catch_warnings(action="ignore"):
        warnings.simplefilter("always", torch.jit.TracerWarning)
        warnings.showwarning = lambda *_, **__: warned.add(source.running_location(sys._getframe()))
        # torch 2.16 keeps the tracer for its exporter, but under no public name.
        torch.jit._trace.trace(run, tuple(tensors.tensors_in(list(inputs))), check_trace=False)
    return warned, watching.escapes, watching.thresholds


def _varied(example: Sequence[Any], seed: int) -> Iterator[list[Any]]:
    """Whole numbers stay within the example's range, or next to it, so as to stay valid."""
    generator = torch.Generator().manual_seed(seed % 2**63)

    def drawn(value: Tensor) -> Tensor:
        low, high = int(value.min()), int(value.max())
        return torch.randint(low, high + 1, value.shape, generator=generator).to(value.dtype)

    changes = [
        (lambda x: x * 0.5, drawn),
        (lambda x: -x, lambda x: torch.full_like(x, int(x.max()))),
        (lambda x: x * 4, lambda x: x - (x > 1).to(x.dtype) if tensors.is_integer(x) else ~x),
        (lambda x: x.abs(), lambda x: x + (x > 1) if tensors.is_integer(x) else x),
        (lambda x: -x.abs(), lambda x: torch.full_like(x, int(x.min()))),
        (lambda x: x * 0.01, drawn),
        (lambda x: x * 100, drawn),
    ]
    for of_floats, of_whole_numbers in changes:
        yield [
            (of_floats if tensors.is_inexact(value) else of_whole_numbers)(value)
            if isinstance(value, Tensor) and value.numel()
            else value
            for value in example
        ]
