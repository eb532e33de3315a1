"""Marks of all that a module can remember, to tell what a call changed."""

import collections
import random
import types
from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from opcheck.exporter.private import writes_to
from opcheck.fx import tensors

StateMarks = dict[str, tuple[str, Any]]
"""By name: the kind (tensor, number or generator), and something that changes with the value."""

_DEEPEST = 4
_LONGEST = 64
_LARGEST_READ = 4096
_MODULE_FIELDS = frozenset(vars(torch.nn.Module()))


def state_marks(model: torch.nn.Module, only: Collection[str] | None = None) -> StateMarks:
    marks: StateMarks = {
        "Python's random": ("generator", hash(random.getstate())),
        "numpy.random": ("generator", str(np.random.get_state(legacy=False))),
    }
    for path, module in model.named_modules():
        own = {name: value for name, value in vars(module).items() if name not in _MODULE_FIELDS}
        stored = module.named_parameters(recurse=False), module.named_buffers(recurse=False)
        for name, value in (*own.items(), *stored[0], *stored[1]):
            full = f"{path}.{name}".lstrip(".")
            if only is None or any(each.startswith(full) for each in only):
                _mark(full, value, marks, _DEEPEST)
    return marks if only is None else {name: marks[name] for name in only if name in marks}


def _mark_of(tensor: torch.Tensor) -> object:
    """A write through ``.data`` leaves the version as it is, so a small tensor is read."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    if is_plain and tensor.numel() <= _LARGEST_READ and not (tensor.is_meta or tensor.is_quantized):
        return hash(tensors.to_array(tensor).tobytes())
    return id(tensor), is_plain and tensor.data_ptr(), tensor.is_inference() or writes_to(tensor)


def _mark(name: str, value: Any, marks: StateMarks, depth: int) -> None:
    if isinstance(value, torch.Tensor):
        marks[name] = "tensor", _mark_of(value)
    elif isinstance(value, bool | int | float | np.number):
        marks[name] = "number", repr(value)
    elif isinstance(value, np.random.Generator):
        marks[name] = "generator", str(value.bit_generator.state)
    elif isinstance(value, np.random.RandomState):
        marks[name] = "generator", str(value.get_state(legacy=False))
    elif isinstance(value, random.Random):
        marks[name] = "generator", hash(value.getstate())
    elif depth and not isinstance(value, torch.nn.Module | types.ModuleType | type):
        if isinstance(value, list | tuple | collections.deque):
            parts = {f"[{index}]": item for index, item in enumerate(list(value)[-_LONGEST:])}
        elif isinstance(value, dict):
            parts = {f"[{key!r}]": item for key, item in list(value.items())[-_LONGEST:]}
        else:
            parts = {f".{key}": item for key, item in getattr(value, "__dict__", {}).items()}
        for suffix, item in parts.items():
            _mark(name + suffix, item, marks, depth - 1)
