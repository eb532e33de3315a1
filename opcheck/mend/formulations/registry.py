"""Which formulations stand for which op."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from opcheck.exporter.private import OpOverload, pytree, schema_of

_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Formulation:
    """Another way to compute one op, in PyTorch ops that export well."""

    name: str
    """What was done, for users."""
    function: Callable[..., Any]
    """Takes and returns what the op does. Raises NotImplementedError for what it does not serve."""


@dataclass(frozen=True)
class _Entry:
    name: str
    body: Callable[..., Any]
    on_complex: bool


# By name, since not every torch has every op.
ENTRIES: dict[str, list[_Entry]] = defaultdict(list)


def formulates(
    name: str, *ops: str, on_complex: bool = False, **fixed: Any
) -> Callable[[_Function], _Function]:
    """Register a function for ops named like ``cumprod``, ``div.Tensor`` or ``prims::var``.

    It is given every argument of the op's schema by position, and ``fixed`` by keyword. It serves
    either calls with a complex argument, or calls with none.
    """

    def register(body: _Function) -> _Function:
        for op in ops:
            entry = _Entry(name, functools.partial(body, **fixed), on_complex)
            ENTRIES[op if "::" in op else f"aten::{op}"].append(entry)
        return body

    return register


def formulations_for(op: Any) -> Sequence[Formulation]:
    """The formulations of a node's target, the cheapest first."""
    if not isinstance(op, OpOverload):
        return ()
    return [Formulation(entry.name, _bound(entry, op)) for entry in ENTRIES.get(op.name(), ())]


def _bound(entry: _Entry, op: Any) -> Callable[..., Any]:
    def function(*args: Any, **kwargs: Any) -> Any:
        rest = schema_of(op).arguments[len(args) :]
        values = [*args, *(kwargs.get(each.name, each.default_value) for each in rest)]
        if any(map(_is_complex, pytree.tree_leaves(values))) != entry.on_complex:
            raise NotImplementedError(f"serves {'complex' if entry.on_complex else 'real'} numbers")
        # A view that follows the op was traced for a result that is laid out plainly.
        return pytree.tree_map_only(torch.Tensor, torch.Tensor.contiguous, entry.body(*values))

    return function


def _is_complex(value: Any) -> bool:
    return value.is_complex() if isinstance(value, torch.Tensor) else isinstance(value, complex)
