"""On one side of a test of a size, tensors get other symbols for that size.

torch holds every op against the example's sizes, and what an op assumes then holds for all sides.
"""

from typing import Any

import sympy
import torch
from torch import Tensor

from . import graph
from .sequences import as_size, as_tensor


class Resized(torch.overrides.TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._sizes: dict[Any, int | None] = {}
        """By symbol: its value on this side, or None if it is only not the example's."""
        self._unknown: dict[Any, Any] = {}

    def learn(self, test: Any, answer: bool, forgets: bool) -> None:
        holds = (test if answer else ~test) if test.is_Relational else None
        if isinstance(holds, sympy.Eq) and holds.lhs.is_Symbol and holds.rhs.is_Integer:
            self._sizes[holds.lhs] = int(holds.rhs)
        elif forgets:
            self._sizes = dict.fromkeys(test.free_symbols) | self._sizes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        is_write = name.endswith("_") and not name.endswith("__")
        if self._sizes and name not in ("__get__", "size", "dim", "scalar_tensor", "__setitem__"):
            # What is written to must stay the caller's tensor.
            given, kwargs = graph.pytree.tree_map(self._resized, (args[is_write:], kwargs))
            args = *args[:is_write], *given
        return func(*args, **kwargs or {})

    def _resized(self, value: Any) -> Any:
        if isinstance(value, torch.SymInt):
            return self._size(value)
        for axis, size in enumerate(value.shape if isinstance(value, Tensor) else ()):
            if (new := self._size(size)) is not size:
                value = value.index_select(axis, torch.arange(new))
        return value

    def _size(self, size: Any) -> Any:
        own = graph.expression(size)
        if not self._sizes.keys() & getattr(own, "free_symbols", ()):
            return size
        if (known := own.subs({s: n for s, n in self._sizes.items() if n is not None})).is_Integer:
            return int(known)
        if own not in self._unknown:
            self._unknown[own] = (as_size if own.is_nonnegative else Tensor.item)(as_tensor(size))
        return self._unknown[own]
