"""What several Python values have in common, so that tensors can carry the rest."""

import copy
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import sequences
from .graph import Unmergeable, common_shape, expression, pytree
from .sequences import NUMBERS, ItemLayout, Records, Rows

UNSET = object()
"""A variable with no value. Python would not read it, so any value may take its place."""

_PLAIN = (str, bytes, torch.dtype, torch.device, *NUMBERS)
_OPAQUE = (torch.nn.Module, type, types.FunctionType, types.ModuleType, Tensor, sequences.Lazy)


@dataclass(frozen=True)
class Form:
    """``tensors`` takes a value apart, and ``value`` puts one together."""

    tensors: Callable[[Any], list[Tensor]]
    value: Callable[[Iterator[Tensor]], Any]


def form_of(values: Sequence[Any], flags: bool, identity: Callable[[Tensor], Any] = id) -> Form:
    """With ``flags``, booleans that differ become a tensor, which only a test can read."""
    given = [sequences.unwrapped(value) for value in values if value is not UNSET]
    first, is_whole = next(iter(given), UNSET), len(given) == len(values)

    def key(value: Any) -> Any:
        if isinstance(value, _PLAIN):
            return type(value) is bool, expression(value)
        return identity(value) if isinstance(value, Tensor) else id(value)

    # A traced value that one way alone has made does not exist outside that way.
    is_plain = first is None or isinstance(first, (str, int, float, torch.nn.Module))
    if len(set(map(key, given))) <= 1 and (is_whole or is_plain or not given):
        return Form(lambda value: [], lambda tensors: sequences.wrapped(first))
    if all(isinstance(value, (Tensor, *NUMBERS)) for value in given):
        return _leaf(given, flags)
    # Only a loop may lengthen a tuple. Those of two branches mean different things.
    if all(type(value) is list or (flags and type(value) is tuple) for value in given) and (
        len(set(map(len, given))) > 1 or any(map(sequences.has_rows, given))
    ):
        return _rows([item for value in given for item in value])
    parts = [_parts(value) for value in given]
    if any(each is None or each[1] != parts[0][1] for each in parts):  # type: ignore[index]
        kinds = " or ".join(dict.fromkeys(type(value).__name__ for value in given))
        raise Unmergeable(f"different values of the type {kinds}")
    children, _, rebuild = parts[0]  # type: ignore[misc]

    def children_of(value: Any) -> list[Any]:
        return [UNSET] * len(children) if value is UNSET else _parts(value)[0]  # type: ignore[index]

    forms = [form_of(each, flags, identity) for each in zip(*map(children_of, values), strict=True)]
    return Form(
        lambda value: [
            tensor
            for form, child in zip(forms, children_of(value), strict=True)
            for tensor in form.tensors(child)
        ],
        lambda tensors: rebuild([form.value(tensors) for form in forms]),
    )


def _leaf(values: Sequence[Any], flags: bool) -> Form:
    shapes = [value.shape for value in values if isinstance(value, Tensor)]
    if not flags and all(type(value) is bool for value in values):
        raise Unmergeable("different values of the type bool")
    dtype, shape = sequences.dtype_of(values), common_shape(shapes)

    def tensors(value: Any) -> list[Tensor]:
        if value is UNSET:
            return [torch.zeros([0 if size is None else size for size in shape], dtype=dtype)]
        tensor = sequences.as_tensor(value)
        if shape and tensor is not value:
            tensor = tensor.expand([1 if size is None else size for size in shape])
        return [tensor if tensor.dtype == dtype else tensor.to(dtype)]

    return Form(tensors, next if shapes else lambda tensors: sequences.as_number(next(tensors)))


def _rows(items: Sequence[Any]) -> Form:
    columns, structure = sequences.columns_of(items)
    layouts = list(map(sequences.layout_of, columns))

    def tensors(value: Any) -> list[Tensor]:
        own = [] if value is UNSET else sequences.unwrapped(value)
        columns = sequences.columns_of(own)[0] if own else [[]] * len(layouts)
        each = map(ItemLayout.rows, layouts, columns)
        return [tensor for rows in each for tensor in (rows.data, rows.sizes) if tensor is not None]

    def value(tensors: Iterator[Tensor]) -> Any:
        rows = []
        for layout in layouts:
            data, sizes = next(tensors), None if layout.axis is None else next(tensors)
            rows.append(Rows(data, layout.axis, sizes, layout.are_numbers))
        return sequences.Growing([Records(rows, structure)] if structure else rows)

    return Form(tensors, value)


def _parts(value: Any) -> tuple[list[Any], Any, Callable[[list[Any]], Any]] | None:
    """Its children, what else makes it up, and how to make one with other children."""
    if isinstance(value, torch.Size):
        return list(value), (torch.Size, len(value)), torch.Size
    children, spec = pytree.tree_flatten(value, is_leaf=lambda each: each is not value)
    if not spec.is_leaf():
        return children, spec, spec.unflatten
    if isinstance(value, _OPAQUE) or not hasattr(value, "__dict__"):
        return None

    def rebuild(children: list[Any]) -> Any:
        twin = copy.copy(value)
        vars(twin).update(zip(vars(value), children, strict=True))
        return twin

    return list(vars(value).values()), (type(value), tuple(vars(value))), rebuild
