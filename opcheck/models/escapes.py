"""Values that leave PyTorch for Python during a run, and that a traced file keeps as constants."""

import re
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from opcheck.exporter.private import jit_trace
from opcheck.fx import source, tensors
from opcheck.models.module_reference import ModuleReference
from opcheck.models.module_runs import Conditions, ModuleRunner
from opcheck.results.base import Location

Escapes = list[tuple[Location | None, str]]
"""In order, the line of each such value, and the value as text."""

TO_PYTHON = "item", "tolist", "numpy", "__array__", "__int__", "__float__", "__bool__", "__index__"
_LENGTHS = ("__len__", "unbind", "split")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_STEPPED_RANGE = re.compile(r"\brange\(.+,.+,")
_LONG_STEP = 1024

ADVICE = (
    "Keep that value in a tensor: choose with torch.where, and use x.shape[0] for len(x). With"
    " dynamo=True, torch.cond can hold both sides of a branch."
)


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


def traced_outputs(reference: ModuleReference, inputs: Sequence[Any]) -> list[Any] | None:
    """What a trace of the example gives on other inputs. None if it does not run on them."""
    try:
        outputs: list[Any] = reference.call(_replayed, reference.example, inputs, origin="made up")
    except Exception:
        return None
    return outputs


def _replayed(
    runner: ModuleRunner, conditions: Conditions, example: Sequence[Any], inputs: Sequence[Any]
) -> list[Any]:
    def run(*traced: Tensor) -> tuple[Tensor, ...]:
        given = iter(traced)
        mixed = [next(given) if isinstance(value, Tensor) else value for value in example]
        return tuple(tensors.tensors_in(runner.run(conditions, mixed)))

    for weight in runner.model.parameters():
        weight.requires_grad_(False)  # The trace of a function keeps them as constants.
    with warnings.catch_warnings(action="ignore"):
        own = tuple(tensors.tensors_in(list(example)))
        trace = jit_trace(run, own)
    return tensors.tensors_in(trace(*tensors.tensors_in(list(inputs))))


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
    calls = reference.call(_eager_escapes, reference.example, [function])
    return list(dict.fromkeys(line for line, _ in calls if line))


class _EscapeWatch(TorchFunctionMode):
    def __init__(self, names: Sequence[str]) -> None:
        super().__init__()
        self._names = names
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
    names: Sequence[str],
) -> Escapes:
    watching = _EscapeWatch(names)
    with watching:
        runner.run(conditions, inputs)
    return watching.escapes


def _traced_escapes(
    runner: ModuleRunner, conditions: Conditions, inputs: Sequence[Any]
) -> tuple[set[Location | None], Escapes, list[tuple[int, int]]]:
    """Under the tracer, sizes are tensors too."""
    warned: set[Location | None] = set()
    watching = _EscapeWatch((*TO_PYTHON, *_LENGTHS))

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
        jit_trace(run, tuple(tensors.tensors_in(list(inputs))))
    return warned, watching.escapes, watching.thresholds
