"""Taking the tensors out of any object, such as a cache, and building it again round others."""

import contextlib
import copy
import dataclasses
import enum
import types
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from opcheck.exporter.private import forget_container, pytree

_KEPT_WHOLE = (type, types.ModuleType, enum.Enum, torch.Tensor, torch.ScriptObject)


@dataclass(frozen=True)
class Layout:
    """All of a value but its tensors. Values that differ only in those have equal layouts."""

    structure: pytree.TreeSpec
    parts: tuple[Any, ...]
    """For each leaf: ``torch.Tensor``, the ``Layout`` of an object's state, or the leaf itself."""

    def rebuild(self, tensors: Iterable[Any]) -> Any:
        """A fresh value, so that a model may write to it."""
        remaining = iter(tensors)

        def build(part: Any) -> Any:
            if isinstance(part, Layout):
                return copy.copy(_Reduced(part.rebuild(remaining)))
            return next(remaining) if part is torch.Tensor else part

        return pytree.tree_unflatten([build(part) for part in self.parts], self.structure)


@dataclass(frozen=True)
class _Reduced:
    """``copy.copy`` makes from this the object whose ``__reduce_ex__`` gave the state."""

    state: list[Any]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return tuple(self.state)


def flatten(value: Any) -> tuple[list[torch.Tensor], Layout]:
    found: list[torch.Tensor] = []
    return found, _layout(value, found, frozenset())


def unknown_types(value: Any) -> list[type]:
    """The types in a model's arguments or outputs that ``torch.export`` cannot look into."""
    leaves = pytree.tree_leaves(value)
    return list(dict.fromkeys(type(v) for v in leaves if _state(v) or isinstance(v, np.ndarray)))


def register(kind: type) -> None:
    """Have torch treat a dataclass as its fields, and any other object as a list of its tensors."""

    def take_apart(value: Any) -> tuple[list[Any], Layout]:
        found: list[Any] = []
        return found, _layout(_state(value), found, frozenset([id(value)]))

    def with_keys(value: Any) -> tuple[list[Any], Layout]:
        found, layout = take_apart(value)
        return [(pytree.SequenceKey(index), item) for index, item in enumerate(found)], layout

    if kind in pytree.SUPPORTED_NODES:
        return
    if dataclasses.is_dataclass(kind):
        torch.export.register_dataclass(kind, serialized_type_name=qualified_name(kind))
    else:
        pytree.register_pytree_node(
            kind,
            take_apart,
            lambda found, layout: copy.copy(_Reduced(layout.rebuild(found))),
            serialized_type_name=qualified_name(kind),
            flatten_with_keys_fn=with_keys,
        )


@contextlib.contextmanager
def registered(value: Any) -> Iterator[list[type]]:
    """Registers the unknown types in a value for the length of the block, and gives them."""
    new: list[type] = []
    try:
        # A dataclass may hold another.
        while kinds := [kind for kind in unknown_types(value) if kind is not np.ndarray]:
            register(kinds[0])
            new.append(kinds[0])
        yield new
    finally:
        for kind in new:
            forget_container(kind)


def qualified_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _layout(value: Any, found: list[Any], enclosing: frozenset[int]) -> Layout:
    leaves, structure = pytree.tree_flatten(value)
    parts: list[Any] = []
    for leaf in leaves:
        if isinstance(leaf, torch.Tensor):
            found.append(leaf)
            parts.append(torch.Tensor)
        elif id(leaf) not in enclosing and (state := _state(leaf)):
            parts.append(_layout(state, found, enclosing | {id(leaf)}))
        else:
            parts.append(leaf)
    return Layout(structure, tuple(parts))


def _state(value: Any) -> list[Any] | None:
    """What pickle would store, for an object that may hold tensors."""
    has_fields = hasattr(value, "__dict__") or getattr(value, "__slots__", None)
    is_symbolic = isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)
    if not has_fields or is_symbolic or callable(value) or isinstance(value, _KEPT_WHOLE):
        return None
    try:
        reduced = value.__reduce_ex__(4)
    except TypeError:
        return None
    if isinstance(reduced, str):
        return None
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]
