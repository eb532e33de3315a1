"""One eager run, module by module: what each was given, and which ones only repeat another."""

import contextlib
import functools
import inspect
import sys
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from types import FrameType
from typing import Any
from unittest import mock

import torch

from opcheck.exporter.private import DisableTorchFunction
from opcheck.fx import containers, source, tensors
from opcheck.results.base import Location

_PLAIN = (bool, int, float, str, type(None), torch.dtype)


@dataclass(eq=False)
class ModuleCall:
    """One call of a module, with what it takes to capture it alone."""

    name: str
    module: torch.nn.Module
    inputs: list[torch.Tensor]
    layout: containers.Layout
    """Makes ``(args, kwargs)`` of the inputs."""
    children: list["ModuleCall"] = field(default_factory=list)
    own_ops: int = 0
    """How many torch calls that gave a tensor it made, those of its children aside."""
    behaviour: int = 0
    """A hash of its class and of every torch call under it, with shapes and plain arguments."""
    repeats: "ModuleCall | None" = None
    """An earlier call that behaved the same."""
    follows: "ModuleCall | None" = None
    """In a stack of layers: the one before, whose output it takes and whose shapes it returns."""

    @property
    def ops(self) -> int:
        return sum(call.own_ops for call in self.walk())

    def walk(self) -> Iterator["ModuleCall"]:
        yield self
        for child in self.children:
            yield from child.walk()

    def arguments(self) -> Any:
        """A fresh ``(args, kwargs)``."""
        return self.layout.rebuild(tensor.clone() for tensor in self.inputs)


@dataclass(frozen=True)
class EagerRun:
    """The model's calls on the example."""

    root: ModuleCall
    returned: Any
    return_line: Location | None

    @functools.cached_property
    def repeated_layers(self) -> list[ModuleCall]:
        """The layers without which the model still runs, and still does all that it did."""
        calls = [call.module for call in self.root.walk()]
        layers = [call for call in _outermost_layers(self.root) if calls.count(call.module) == 1]
        if not layers:
            return []
        args, kwargs = self.root.arguments()
        try:
            with skipped(layers), torch.no_grad():
                self.root.module(*args, **kwargs)
        except Exception:
            return []
        return layers


def run_eagerly(model: torch.nn.Module, arguments: Any) -> EagerRun:
    """Raises whatever the model raises. The arguments are left as they are."""
    inputs, layout = containers.flatten(arguments)
    root = ModuleCall("", model, [tensor.detach() for tensor in inputs], layout)
    args, kwargs = root.arguments()
    recorder = _Recorder(root)
    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            if name and not isinstance(module, torch.jit.ScriptModule):
                enter = functools.partial(recorder.enter, name)
                hooks.enter_context(
                    module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True)
                )
                hooks.enter_context(module.register_forward_hook(recorder.leave, always_call=True))
        with recorder:
            returned = model(*args, **kwargs)
    frame = recorder.forward_frame
    line = source.own_line([source.location_at(frame, frame.f_lineno)]) if frame else None
    return EagerRun(root, returned, line)


@contextlib.contextmanager
def skipped(layers: list[ModuleCall]) -> Iterator[None]:
    """Each of these layers hands on what the one before it returned."""
    latest: dict[ModuleCall, Any] = {}

    def keep(call: ModuleCall, module: Any, args: Any, output: Any) -> None:
        latest[call] = output

    def hand_on(call: ModuleCall, /, *args: Any, **kwargs: Any) -> Any:
        return latest.pop(call)

    with contextlib.ExitStack() as stack:
        for layer in layers:
            assert layer.follows is not None
            hook = functools.partial(keep, layer.follows)
            stack.enter_context(layer.follows.module.register_forward_hook(hook))
            stand_in = functools.partial(hand_on, layer.follows)
            stack.enter_context(mock.patch.object(layer.module, "forward", stand_in))
        yield


def _outermost_layers(call: ModuleCall) -> Iterator[ModuleCall]:
    for child in call.children:
        if child.repeats and child.follows:
            yield child
        else:
            yield from _outermost_layers(child)


class _Recorder(torch.overrides.TorchFunctionMode):
    def __init__(self, root: ModuleCall) -> None:
        super().__init__()
        self._open = [root]
        self._first: dict[int, ModuleCall] = {}
        self._latest: dict[ModuleCall, tuple[ModuleCall, list[torch.Tensor]]] = {}
        """By parent: its latest child, and what that returned."""
        self._forward = getattr(inspect.unwrap(root.module.forward), "__code__", None)
        self.forward_frame: FrameType | None = None
        """Once it has returned, a frame still knows on which line it did."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.compiler.is_dynamo_compiling():
            return result
        if self.forward_frame is None:
            frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
            self.forward_frame = next((f for f in frames[::-1] if f.f_code is self._forward), None)
        call = self._open[-1]
        name = getattr(func, "__name__", "")
        call.own_ops += bool(tensors.tensors_in(result))
        call.behaviour = hash((call.behaviour, name, _outline((args, kwargs))))
        return result

    def enter(self, name: str, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            return
        given, layout = containers.flatten((args, kwargs))
        with DisableTorchFunction():
            call = ModuleCall(name, module, [t.detach().clone() for t in given], layout)
        call.behaviour = hash(type(module))
        parent = self._open[-1]
        before, outputs = self._latest.get(parent, (None, []))
        is_sibling = before and before.name.rpartition(".")[0] == name.rpartition(".")[0]
        if is_sibling and outputs and any(tensor is outputs[0] for tensor in given):
            call.follows = before
        parent.children.append(call)
        self._open.append(call)

    def leave(self, module: torch.nn.Module, args: Any, output: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            return
        call, parent = self._open.pop(), self._open[-1]
        outputs = tensors.tensors_in(output)
        if call.follows and _outline(outputs) != _outline(self._latest[parent][1]):
            call.follows = None
        self._latest[parent] = call, outputs
        self._latest.pop(call, None)
        parent.behaviour = hash((parent.behaviour, call.behaviour))
        if (first := self._first.setdefault(call.behaviour, call)) is not call:
            call.repeats, call.inputs = first, []


def _outline(values: Any) -> str:
    """As text, which tells True from 1 and takes NaN for NaN."""
    with DisableTorchFunction():
        return str(
            [
                (leaf.dtype, leaf.is_nested or leaf.shape)
                if isinstance(leaf, torch.Tensor)
                else leaf
                for leaf in tensors.leaves(values)
                if isinstance(leaf, (torch.Tensor, slice, *_PLAIN))
            ]
        )
