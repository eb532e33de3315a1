"""Sequences whose length only the running graph knows."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .graph import SYMBOLIC, Unmergeable, common_shape, pytree, tracer

NUMBERS = (bool, int, float, *SYMBOLIC)


class UnknownLength(TypeError):
    """Python asked for a length that is not known during the export."""


def as_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    # torch.tensor would give a constant, with which torch computes during the export.
    return torch.scalar_tensor(value, dtype=dtype_of([value]))


def as_number(value: Any) -> Any:
    """Floats and booleans stay tensors, which more ops take than take symbolic numbers."""
    if not isinstance(value, Tensor):
        return value
    is_whole = not (value.is_floating_point() or value.dtype is torch.bool)
    value = value.reshape(()) if value.ndim else value
    return value.long().item() if is_whole else value


def as_size(value: Any) -> Any:
    size = as_number(value)
    torch._check(size >= 0)
    return size


class Lazy:
    """A length, and a way to get each item."""

    def __init__(self, length: Any, at: Callable[[Any], Any], whole: Tensor | None = None) -> None:
        self.length, self.at = length, at
        self.whole = whole
        """The items, stacked, where that is at hand."""

    def __len__(self) -> int:
        if not isinstance(self.length, int):
            raise UnknownLength("the length of this sequence depends on the inputs")
        return self.length

    def __iter__(self) -> Iterator[Any]:
        return map(self.at, range(len(self)))

    def __bool__(self) -> bool:
        return bool(as_tensor(self.length) > 0 if tracer() else self.length)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice) and index == slice(None, None, -1):
            whole = None if self.whole is None else self.whole.flip(0)
            return Lazy(self.length, lambda i: self.at(self.length - 1 - i), whole)
        if isinstance(index, slice):
            places = torch.arange(self.length)[index]
            whole = None if self.whole is None else self.whole[index]
            return Lazy(places.shape[0], lambda i: self.at(as_size(places[i])), whole)
        is_from_end = isinstance(index, int) and index < 0
        return self.at(self.length + index if is_from_end else as_number(index))


@dataclass(frozen=True, eq=False)
class Rows:
    """Stands in a list for any number of its items."""

    data: Tensor
    """The items stacked, or else joined along ``axis``, which is moved to the front."""
    axis: int | None = None
    sizes: Tensor | None = None
    """Of each item, along ``axis``."""
    are_numbers: bool = False

    @property
    def count(self) -> Any:
        return (self.data if self.sizes is None else self.sizes).shape[0]

    @property
    def item_shape(self) -> list[Any]:
        shape = list(self.data.shape[1:])
        return shape if self.axis is None else [*shape[: self.axis], None, *shape[self.axis :]]

    def at(self, index: Any) -> Any:
        if self.sizes is None:
            row = self.data[index]
            return as_number(row) if self.are_numbers else row
        size, end = self.sizes[index], self.sizes.cumsum(0)[index]
        return self.data[torch.arange(as_size(size)) + end - size].movedim(0, self.axis or 0)


@dataclass(frozen=True, eq=False)
class Records:
    """The same for tuples or dicts, with ``Rows`` for each of their fields."""

    columns: list[Rows]
    structure: Any

    @property
    def count(self) -> Any:
        return self.columns[0].count

    def at(self, index: Any) -> Any:
        return self.structure.unflatten([column.at(index) for column in self.columns])


@dataclass(frozen=True)
class ItemLayout:
    """What the items of some lists have in common."""

    shape: list[Any]
    """None for the one axis in which they differ."""
    dtype: torch.dtype
    are_numbers: bool

    @property
    def axis(self) -> int | None:
        return next((axis for axis, size in enumerate(self.shape) if size is None), None)

    def rows(self, items: Sequence[Any]) -> Rows:
        axis, rest = self.axis, [size for size in self.shape if size is not None]
        parts = [self._part(item) for item in items]
        empty = torch.zeros(0, *rest, dtype=self.dtype), torch.zeros(0, dtype=torch.int64)
        data, sizes = zip(*parts or [empty], strict=True)
        return Rows(_joined(data), axis, None if axis is None else _joined(sizes), self.are_numbers)

    def _part(self, item: Any) -> tuple[Tensor, Any]:
        if isinstance(item, Rows) and item.axis is not None:
            return item.data.to(self.dtype), item.sizes
        stacked = (item.data if isinstance(item, Rows) else as_tensor(item)[None]).to(self.dtype)
        if self.axis is None:
            return stacked, None
        moved = stacked.movedim(self.axis + 1, 1)
        return moved.flatten(0, 1), as_tensor(moved.shape[1]).expand(moved.shape[0])


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(parts)) if len(parts) > 1 else parts[0]


def dtype_of(values: Sequence[Any]) -> torch.dtype:
    """As in arithmetic, a number decides only the kind."""
    dtypes = [value.dtype for value in values if isinstance(value, Tensor)]
    if not any(dtype.is_floating_point for dtype in dtypes):
        kinds = set(map(type, values))
        dtypes += (
            [torch.get_default_dtype()]
            if any(issubclass(k, float | torch.SymFloat) for k in kinds)
            else []
        )
        dtypes += [torch.int64] if kinds & {int, torch.SymInt} else []
    return [torch.bool, *itertools.accumulate(dtypes, torch.promote_types)][-1]


def layout_of(items: Sequence[Any]) -> ItemLayout:
    if not all(isinstance(item, (Tensor, Rows, *NUMBERS)) for item in items):
        raise Unmergeable("lists of different lengths, whose items are neither tensors nor numbers")
    shapes = [i.item_shape if isinstance(i, Rows) else getattr(i, "shape", ()) for i in items]
    shape = common_shape(shapes)
    if sum(size is None for size in shape) > 1:
        raise Unmergeable("a list of tensors that differ in more than one axis")
    dtype = dtype_of([item.data if isinstance(item, Rows) else item for item in items])
    are_numbers = all(getattr(item, "are_numbers", isinstance(item, NUMBERS)) for item in items)
    return ItemLayout(shape, dtype, are_numbers)


def columns_of(items: Sequence[Any]) -> tuple[list[Sequence[Any]], Any]:
    """The items of each field, and their structure. Plain items are one column, and have none."""
    parts = [
        (item.columns, item.structure) if isinstance(item, Records) else pytree.tree_flatten(item)
        for item in items
    ]
    if not all(leaves and structure == parts[0][1] for leaves, structure in parts):
        raise Unmergeable("lists of different lengths, whose items are of different kinds")
    if not parts or parts[0][1].is_leaf():
        return [items], None
    return list(zip(*(leaves for leaves, _ in parts), strict=True)), parts[0][1]


def has_rows(value: Any) -> bool:
    return type(value) is list and any(isinstance(item, Rows | Records) for item in value)


class Growing(Lazy):
    """Takes the place of a list that holds ``Rows``, and keeps its items in that list."""

    def __init__(self, items: list[Any]) -> None:
        self.items = items

    @property
    def rows(self) -> Rows:
        return layout_of(self.items).rows(self.items)

    @property
    def length(self) -> Any:
        return sum(item.count if has_rows([item]) else 1 for item in self.items)

    @property
    def whole(self) -> Tensor | None:  # type: ignore[override]
        rows = None if columns_of(self.items)[1] else self.rows
        return rows.data if rows and rows.axis is None else None

    def at(self, index: Any) -> Any:
        columns, structure = columns_of(self.items)
        rows = [layout_of(column).rows(column) for column in columns]
        return (Records(rows, structure) if structure else rows[0]).at(index)

    def __getitem__(self, index: Any) -> Any:
        is_last = isinstance(index, int) and index == -1 and not has_rows(self.items[-1:])
        found = self.items[-1] if is_last else super().__getitem__(index)
        if isinstance(index, slice) and found.whole is not None:
            return Growing([replace(self.rows, data=found.whole)])
        return found

    def append(self, item: Any) -> None:
        self.items.append(item)

    def extend(self, items: Any) -> None:
        self.items.extend(unwrapped(items))

    def insert(self, index: int, item: Any) -> None:
        if index != 0:
            raise Unmergeable("an item is put into the middle of a list of unknown length")
        self.items.insert(0, item)

    def reverse(self) -> None:
        if (rows := self.rows).axis is not None:
            raise Unmergeable("a list of unknown length is reversed, and its items differ in size")
        self.items[:] = [replace(rows, data=rows.data.flip(0))]

    def __iadd__(self, items: Any) -> "Growing":
        self.extend(items)
        return self

    def __add__(self, items: Any) -> "Growing":
        return Growing([*self.items, *unwrapped(items)])

    def __radd__(self, items: Any) -> "Growing":
        return Growing([*items, *self.items])


def wrapped(value: Any) -> Any:
    return Growing(value) if has_rows(value) else value


def unwrapped(value: Any) -> Any:
    return value.items if isinstance(value, Growing) else value


def lazy(values: Any) -> Lazy | None:
    """None for what a graph cannot index."""
    if isinstance(values, Tensor):
        return Lazy(values.shape[0], lambda index: values[index], values)
    if isinstance(values, range):
        return Lazy(len(values), lambda index: values.start + index * values.step)
    values = wrapped(values)
    return values if isinstance(values, Lazy) else None
