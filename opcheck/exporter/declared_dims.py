"""The dimensions that the user declared dynamic, with the bounds that they gave."""

import inspect
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from opcheck.exporter import compat
from opcheck.exporter.steps import Arguments
from opcheck.fx import tensors

_UNBOUNDED = 2**62


@dataclass(frozen=True)
class DeclaredDim:
    """What the user said of one dynamic dimension."""

    name: str = ""
    lower: int = 0
    upper: int = _UNBOUNDED
    required: bool = True
    """False for ``Dim.AUTO``, which lets torch fix the size."""
    states_lower: bool = False
    may_state_lower: bool = False
    """``Dim(name)`` and ``Dim(name, min=0)`` cannot be told apart."""
    is_derived: bool = False
    """As in ``2 * Dim(name)``."""

    @property
    def states_upper(self) -> bool:
        return self.upper < _UNBOUNDED


def declared_dims(
    model: Any, arguments: Arguments, dynamic_shapes: Any
) -> dict[tuple[int, int | None], DeclaredDim]:
    """By the index of the leaf in the arguments and its axis, which is None for an integer."""
    if not dynamic_shapes:
        return {}
    args, kwargs = arguments
    if hasattr(dynamic_shapes, "dynamic_shapes"):
        dynamic_shapes = dynamic_shapes.dynamic_shapes(model, args, kwargs)
    # Bind the index of each argument's first leaf beside it, since binding reorders keywords.
    signature = inspect.signature(getattr(model, "forward", model))
    counter = iter(range(_UNBOUNDED))

    def indices(argument: Any) -> _Indices:
        return _Indices([next(counter) for _ in tensors.leaves(argument)])

    positional = [indices(argument) for argument in args]
    marked = signature.bind(*positional, **{k: indices(v) for k, v in kwargs.items()})
    order = iter([i for mark in tensors.leaves(dict(marked.arguments)) for i in mark.leaves])
    named: Any = dict(signature.bind(*args, **kwargs).arguments)
    if not isinstance(dynamic_shapes, dict):
        named = type(dynamic_shapes)(named.values())

    found: dict[tuple[int, int | None], DeclaredDim] = {}

    def visit(path: Any, leaf: Any, spec: Any) -> None:
        index = next(order)
        axes: Any = spec.items() if isinstance(spec, dict) else [(None, spec)]
        for axis, dim in enumerate(spec) if isinstance(spec, tuple | list) else axes:
            if declared := _read(dim):
                found[index, axis] = declared

    compat.map_dynamic_shapes(visit, named, dynamic_shapes, tree_name="inputs")
    return found


def as_traced_export(
    model: torch.nn.Module,
    arguments: Arguments,
    declared: Mapping[tuple[int, int | None], DeclaredDim],
    input_names: Sequence[str] = (),
) -> dict[str, Any] | None:
    """The same inputs for the TorchScript exporter. None if an integer is dynamic."""
    args, kwargs = arguments
    by_name = {**inspect.signature(model.forward).bind_partial(*args).arguments, **kwargs}
    paths = enumerate(torch.utils._pytree.tree_flatten_with_path(by_name)[0])
    names = {
        leaf: "_".join(re.findall(r"\w+", torch.utils._pytree.keystr(path)))
        for leaf, (path, value) in paths
        if torch.is_tensor(value)
    }
    names |= dict(zip(names, input_names, strict=False))
    axes: dict[str, dict[int, str]] = {}
    for (leaf, axis), dim in declared.items():
        if axis is None:
            return None
        axes.setdefault(names[leaf], {})[axis] = dim.name or f"{names[leaf]}_dim_{axis}"
    return {"input_names": list(names.values()), "dynamic_axes": axes}


@dataclass(frozen=True)
class _Indices:
    leaves: list[int]


def _read(dim: Any) -> DeclaredDim | None:
    if isinstance(dim, str):
        return DeclaredDim(dim)
    hint = getattr(getattr(dim, "type", None), "name", "")
    if hint not in ("AUTO", "DYNAMIC") and not isinstance(dim, torch.export.Dim):
        return None
    upper = dim.max if isinstance(dim.max, int) else _UNBOUNDED
    return DeclaredDim(
        getattr(dim, "__name__", ""),
        dim.min or 0,
        upper,
        required=hint != "AUTO",
        states_lower=dim.min is not None if hint else dim.min > 0,
        may_state_lower=not hint,
        is_derived=hasattr(dim, "root"),
    )
