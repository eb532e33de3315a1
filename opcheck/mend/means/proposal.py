"""What the means take and give, and what they share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from opcheck.exporter.private import OpOverload, PythonReferenceAnalysis, schema_of, sympy_interp
from opcheck.fx import tensors
from opcheck.fx.call import Call, Slot
from opcheck.inputs.crash_guard import survivors

_REHEARSAL_SECONDS, _REHEARSAL_GB = 10, 8


@dataclass(frozen=True)
class Proposal:
    """A PyTorch function that takes the op's own arguments, and may give its answer."""

    done: str
    """Completes "It was ...", as in "computed in float32"."""
    function: Callable[..., Any]
    decomposes: bool = False
    """Whether the exporter is to treat the op as one that has no translation."""


@dataclass(frozen=True)
class FailingCall:
    """A failing call."""

    call: Call
    example: Sequence[Any]
    """Valid inputs, of the sizes that the model was exported with."""
    failing: Sequence[Sequence[Any]]
    """The inputs that it has failed on so far."""
    run_exported: Callable[[Sequence[Any]], list[torch.Tensor] | None]
    """What its present translation gives in the runtime. None if that does not run."""

    @property
    def is_op(self) -> bool:
        return isinstance(self.call.target, OpOverload)

    @property
    def gives_tensors(self) -> bool:
        outputs = self.call.select(self.call.output)
        return self.is_op and bool(outputs) and all(map(torch.is_tensor, outputs))


def by_name(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments that were given, by their names in the op's schema."""
    names = (argument.name for argument in schema_of(op).arguments)
    return {**dict(zip(names, args, strict=False)), **kwargs}


def inputs_in(call: Call, args: Any, kwargs: Any) -> list[Any]:
    """The opposite of ``Call.bind``."""
    written = tensors.leaves((call.args, call.kwargs))
    pairs = zip(written, tensors.leaves((args, kwargs)), strict=True)
    found = {slot.index: value for slot, value in pairs if isinstance(slot, Slot)}
    return [found[index] for index in range(len(call.inputs))]


def on_inputs(call: Call, compute: Callable[[list[Any]], Sequence[Any]]) -> Callable[..., Any]:
    """A proposal's function, from one that maps the call's inputs to its used outputs."""

    def function(*args: Any, **kwargs: Any) -> Any:
        outputs = compute(inputs_in(call, args, kwargs))
        if call.used is None:
            return outputs[0]
        used = dict(zip(call.used, outputs, strict=True))
        return [used.get(index) for index in range(len(call.output))]

    return function


def apply(call: Call, inputs: Sequence[Any]) -> list[Any]:
    """The call's used outputs. Unlike ``run_call``, it can be traced."""
    on_cpu = call.map_arguments(lambda a: torch.device("cpu") if type(a) is torch.device else a)
    args, kwargs = on_cpu.bind(inputs)
    return call.select(call.target(*args, **kwargs))


def returns_soon(run: Callable[[], object]) -> bool:
    """An op may loop for ever on extreme values, as a polynomial does on a degree of 1e30."""
    return survivors([run], _REHEARSAL_SECONDS, _REHEARSAL_GB)[0]


def expression_of(size: Any) -> Any:
    """A recorded size in a form that can be compared without leaving a guard."""
    return size.node.expr if isinstance(size, torch.SymInt) else size


def is_fixed(sizes: Sequence[Any]) -> bool:
    return not any(getattr(expression_of(size), "free_symbols", None) for size in sizes)


def output_shapes(call: Call, inputs: Sequence[Any]) -> list[list[Any]]:
    """The used outputs' shapes for these inputs, with -1 for a size that they do not decide."""
    known: dict[Any, Any] = {}
    for recorded, value in zip(call.inputs, inputs, strict=True):
        if torch.is_tensor(recorded):
            known.update(zip(map(expression_of, recorded.shape), value.shape, strict=True))
        elif isinstance(recorded, torch.SymInt):
            known[expression_of(recorded)] = value

    def size_of(recorded: Any) -> Any:
        expression = expression_of(recorded)
        if is_fixed([recorded]):
            return int(expression)
        if expression in known:
            return known[expression]
        if expression.free_symbols <= known.keys():
            return sympy_interp(PythonReferenceAnalysis, known, expression)
        return -1

    return [list(map(size_of, output.shape)) for output in call.select(call.output)]


def shared_leading_axes(source: Any, outputs: Sequence[Any]) -> list[int]:
    """Each count of leading axes that all have alike, and after which every size is fixed."""
    sizes = [[expression_of(size) for size in each.shape] for each in (source, *outputs)]
    return [
        count
        for count in range(min(map(len, sizes)) + 1)
        if all(each[:count] == sizes[0][:count] and is_fixed(each[count:]) for each in sizes)
    ]
