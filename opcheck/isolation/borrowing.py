"""Swapping copies in for a module's state, so that a forward pass writes to those.

``deepcopy`` would double the weights, and many modules do not survive it.
"""

import collections
import contextlib
import copy
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from opcheck.fx import tensors

Convert = Callable[[torch.Tensor], torch.Tensor]


@contextlib.contextmanager
def borrowed(model: torch.nn.Module, convert: Convert, copy_parameters: bool) -> Iterator[None]:
    """Covers the attributes of each submodule, and those of the objects that they hold."""
    stand_ins: dict[int, torch.Tensor] = {}

    def stand_in(tensor: torch.Tensor) -> torch.Tensor:
        if copy_parameters or not isinstance(tensor, torch.nn.Parameter):
            return tensor.detach().clone()
        # The same memory in another object, which takes any assignment to ``.data``.
        return copy.copy(tensor) if type(tensor) is torch.nn.Parameter else tensor

    def replacement(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if id(value) not in stand_ins:
                stand_ins[id(value)] = convert(stand_in(value))
            return stand_ins[id(value)]
        if type(value) in (list, tuple, set):
            return type(value)(map(replacement, value))
        if type(value) is collections.deque:
            return collections.deque(map(replacement, value), value.maxlen)
        if isinstance(value, torch.Generator):
            return value.clone_state()
        if isinstance(value, dict) and (type(value) is dict or _holds_tensors(value)):
            value = copy.copy(value)
            for key in value:
                value[key] = replacement(value[key])
        return value

    modules = list(model.modules())
    held = {id(v): v for module in modules for v in vars(module).values() if _is_record(v)}
    saved = [(vars(owner), dict(vars(owner))) for owner in (*modules, *held.values())]
    try:
        for attributes, original in saved:
            attributes.update({name: replacement(value) for name, value in original.items()})
        yield
    finally:
        for attributes, original in saved:
            attributes.clear()
            attributes.update(original)


def _holds_tensors(mapping: dict[Any, Any]) -> bool:
    return bool(mapping) and bool(tensors.tensors_in(mapping))


def _is_record(value: Any) -> bool:
    """An object of the user's in which a module may keep state, such as a cache."""
    if isinstance(value, torch.Tensor | torch.nn.Module | type) or not hasattr(value, "__dict__"):
        return False
    package = type(value).__module__.partition(".")[0]
    return isinstance(value, types.SimpleNamespace) or package not in sys.stdlib_module_names
