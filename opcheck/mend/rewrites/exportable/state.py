"""The variables, lists and attributes that a function can reach, so that a run can be undone."""

import functools
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from . import graph
from .forms import UNSET
from .sequences import Growing, Lazy, Records, Rows, unwrapped, wrapped

Slot = tuple[int, Any]
"""The id of a cell, a list or a dict, and for a dict a key."""

_ABSENT = object()
_FOREIGN = ("torch.", "logging.")


class State:
    def __init__(self, roots: Iterable[Any]) -> None:
        self._holders = {id(holder): holder for holder in _holders(roots)}
        self._saved = {key: _contents(holder) for key, holder in self._holders.items()}

    def before(self, slot: Slot) -> Any:
        return self._saved[slot[0]].get(slot[1], _ABSENT)

    def changes(self) -> dict[Slot, Any]:
        changed = {}
        for key, holder in self._holders.items():
            old, new = self._saved[key], _contents(holder)
            for name in {**old, **new}:
                was, value = old.get(name, _ABSENT), new.get(name, _ABSENT)
                if not _is_same(was, value, isinstance(holder, list)):
                    changed[key, name] = value
        return changed

    def undo(self) -> dict[Slot, Any]:
        """Returns what it has undone."""
        changed = self.changes()
        self.write({slot: self.before(slot) for slot in changed})
        return changed

    def write(self, values: Mapping[Slot, Any]) -> None:
        for slot, value in values.items():
            self._set(slot, value)
        if any(isinstance(self._holders[key], list) for key, _ in values):
            for key, holder in self._holders.items():
                for name, value in () if isinstance(holder, list) else _contents(holder).items():
                    if isinstance(value, list | Growing):
                        self._set((key, name), wrapped(unwrapped(value)))

    def _set(self, slot: Slot, value: Any) -> None:
        holder, name = self._holders[slot[0]], slot[1]
        if isinstance(holder, list):
            holder[:] = unwrapped(value)
        elif isinstance(holder, types.CellType):
            holder.cell_contents = value
        elif value is _ABSENT:
            del holder[name]
        else:
            graph.keep_constant(holder.get(name))
            holder[name] = value


def _is_same(old: Any, new: Any, by_item: bool) -> bool:
    if by_item:
        return list(map(id, old)) == list(map(id, new))
    return unwrapped(old) is unwrapped(new)


def _contents(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, dict):
        return dict(holder)
    if isinstance(holder, list):
        return {None: list(holder)}
    try:
        return {None: holder.cell_contents}
    except ValueError:
        return {None: UNSET}


def _holders(roots: Iterable[Any]) -> Iterator[Any]:
    seen, waiting = set(), list(roots)
    while waiting:
        if id(value := unwrapped(waiting.pop())) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, torch.Tensor):
            graph.forget_value(value)
        elif isinstance(value, list | dict | types.CellType):
            yield value
            waiting += value if isinstance(value, list) else _contents(value).values()
        elif isinstance(value, tuple):
            waiting += value
        elif isinstance(value, functools.partial):
            waiting += value.args
        elif isinstance(value, types.MethodType):
            waiting.append(value.__self__)
        elif isinstance(value, types.FunctionType):
            if not str(value.__module__).startswith(_FOREIGN):
                waiting += (*(value.__closure__ or ()), *(value.__defaults__ or ()))
        elif isinstance(value, torch.nn.Module) or _is_plain_object(value):
            waiting.append(vars(value))


def _is_plain_object(value: Any) -> bool:
    is_foreign = f"{type(value).__module__}.".startswith(_FOREIGN)
    is_opaque = isinstance(value, type | types.ModuleType | Lazy | Rows | Records)
    return hasattr(value, "__dict__") and not (is_foreign or is_opaque)
