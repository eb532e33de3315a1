"""Functions that need a plain number or list, in versions that also take what a graph computes."""

import builtins
import functools
import math as plain_math
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from . import arrays
from .graph import SYMBOLIC, expression, tracer
from .sequences import Growing, Lazy, Rows, as_number, as_size, as_tensor, columns_of, lazy, wrapped


def _instead_of(plain: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Outside an export, and where the function gives ``NotImplemented``, ``plain`` is called."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs) if tracer() else NotImplemented
            return plain(*args, **kwargs) if result is NotImplemented else result

        return call

    return decorate


def _is_traced(*values: Any) -> bool:
    return builtins.any(isinstance(value, (Tensor, *SYMBOLIC)) for value in values)


@_instead_of(builtins.len)
def len(values: Any) -> Any:
    sequence = lazy(arrays.unwrapped(values))
    return NotImplemented if sequence is None else sequence.length


@_instead_of(builtins.int)
def int(value: Any) -> Any:
    if isinstance(value := arrays.unwrapped(value), Tensor | torch.SymBool):
        return as_number(as_tensor(value).long())
    return torch.sym_int(value)


@_instead_of(builtins.float)
def float(value: Any) -> Any:
    if not _is_traced(value := arrays.unwrapped(value)):
        return NotImplemented
    tensor = as_tensor(value)
    return as_number(tensor if tensor.dtype is torch.float32 else tensor.float())


@_instead_of(builtins.round)
def round(value: Any, digits: Any = None) -> Any:
    if not _is_traced(value):
        return NotImplemented
    return int(float(value).round()) if digits is None else float(value).round(decimals=digits)


@_instead_of(lambda value: value.item())
def item(value: Any) -> Any:
    return as_number(value) if _is_traced(value := arrays.unwrapped(value)) else NotImplemented


class _Math:
    def __getattr__(self, name: str) -> Any:
        @_instead_of(getattr(plain_math, name))
        def function(*values: Any) -> Any:
            if not _is_traced(*values):
                return NotImplemented
            tensors = [as_tensor(float(value)) for value in values]
            if name == "log" and tensors[1:]:
                return tensors[0].log() / tensors[1].log()
            result = getattr(torch, name.replace("fabs", "abs"))(*tensors)
            return int(result) if name in ("ceil", "floor", "trunc") else result

        return function


math = _Math()


@_instead_of(builtins.range)
def range(*bounds: Any) -> Any:
    if not _is_traced(*bounds):
        return NotImplemented
    numbers = [as_number(bound) for bound in bounds]
    start, stop, step = (*numbers, 1)[:3] if numbers[1:] else (0, numbers[0], 1)
    is_down = isinstance(step, builtins.int) and step < 0
    span, stride = (start - stop, -step) if is_down else (stop - start, step)
    return Lazy(torch.sym_max((span + stride - 1) // stride, 0), lambda i: start + i * step)


@_instead_of(builtins.enumerate)
def enumerate(values: Any, start: Any = 0) -> Any:
    if (sequence := lazy(values)) is None:
        return NotImplemented
    return Lazy(sequence.length, lambda index: (index + start, sequence.at(index)))


@_instead_of(builtins.zip)
def zip(*columns: Any, strict: bool = False) -> Any:
    if builtins.any(lazy(column) is None for column in columns):
        return NotImplemented
    sequences = [cast(Lazy, lazy(column)) for column in columns]
    lengths = {expression(each.length): each.length for each in sequences}
    shortest = functools.reduce(torch.sym_min, lengths.values())
    return Lazy(shortest, lambda index: tuple(each.at(index) for each in sequences))


@_instead_of(lambda rows: builtins.zip(*rows, strict=False))
def unzip(rows: Any) -> Any:
    """``zip(*rows)``."""
    if not isinstance(rows := wrapped(rows), Growing):
        return NotImplemented
    return [Growing(list(column)) for column in columns_of(rows.items)[0]]


@_instead_of(builtins.reversed)
def reversed(values: Any) -> Any:
    return NotImplemented if (sequence := lazy(values)) is None else sequence[::-1]


@_instead_of(lambda values, index: values[index])
def pick(values: Any, index: Any) -> Any:
    """``values[index]`` of a Python sequence or dict: each choice is a way of its own."""
    if not _is_traced(index := arrays.unwrapped(index)):
        return NotImplemented
    index = as_tensor(index)
    if not isinstance(values, dict):
        index = index % builtins.len(values)
    keys = sorted(values) if isinstance(values, dict) else [*builtins.range(builtins.len(values))]
    while half := builtins.len(keys) // 2:
        keys = keys[:half] if index < keys[half] else keys[half:]
    return values[keys[0]]


@_instead_of(lambda one, other: one * other)
def times(one: Any, other: Any) -> Any:
    """``[item] * count``."""
    items, count = (one, other) if isinstance(one, list) else (other, one)
    if not (isinstance(items, list) and _is_traced(count)):
        return NotImplemented
    rows = Growing(items).rows
    places = torch.arange(as_size(as_tensor(count).clamp(min=0) * rows.count)) % rows.count
    return [Rows(rows.data[places], are_numbers=rows.are_numbers)]


@_instead_of(lambda tensor: tensor.tolist())
def tolist(tensor: Any) -> Any:
    tensor = arrays.unwrapped(tensor)
    if not tensor.ndim:
        return as_number(tensor)
    return Lazy(tensor.shape[0], lambda index: tolist(tensor[index]), tensor)


@_instead_of(torch.unbind)
def unbind(tensor: Tensor, dim: Any = 0) -> Any:
    return lazy(tensor.movedim(dim, 0))


@_instead_of(torch.split)
def split(tensor: Tensor, size: Any, dim: Any = 0) -> Any:
    length = tensor.shape[dim]
    if (sizes := lazy(size)) is not None and sizes.whole is not None:
        ends, count = sizes.whole.cumsum(0), sizes.length
        starts = ends - sizes.whole
    elif isinstance(size, list | tuple):
        return NotImplemented
    else:
        count = (length + size - 1) // size
        starts = torch.arange(count) * size
        ends = (starts + size).minimum(as_tensor(length))
    return Lazy(count, lambda index: _part(tensor, dim, starts[index], ends[index], size))


@_instead_of(torch.chunk)
def chunk(tensor: Tensor, chunks: Any, dim: Any = 0) -> Any:
    return split(tensor, (tensor.shape[dim] + chunks - 1) // chunks, dim)


def _part(tensor: Tensor, dim: Any, start: Tensor, end: Tensor, most: Any) -> Tensor:
    size = as_size(end - start)
    if isinstance(most, builtins.int):
        torch._check(size <= most)
    return tensor.index_select(dim, torch.arange(size) + start)


@_instead_of(lambda values, count: values)
def first(values: Any, count: Any) -> Any:
    """For ``a, b = values``, which raises on any other length."""
    sequence = lazy(values)
    return values if sequence is None else [sequence.at(i) for i in builtins.range(count)]


def _whole(values: Any) -> Tensor | None:
    return values.whole if isinstance(values := wrapped(values), Lazy) else None


@_instead_of(torch.stack)
def stack(tensors: Any, dim: Any = 0) -> Any:
    if isinstance(tensors := wrapped(tensors), Growing) and (rows := tensors.rows).axis is not None:
        # They are all of one size, or PyTorch would raise.
        size = as_size(as_tensor(rows.data.shape[0]) // rows.count)
        places = torch.arange(rows.count)[:, None] * size + torch.arange(size)
        return rows.data[places].movedim(1, rows.axis + 1).movedim(0, dim)
    return NotImplemented if (whole := _whole(tensors)) is None else whole.movedim(0, dim)


@_instead_of(torch.cat)
def cat(tensors: Any, dim: Any = 0, axis: Any = None) -> Any:
    if not isinstance(tensors := wrapped(tensors), Lazy):
        return NotImplemented
    dim = dim if axis is None else axis
    if isinstance(tensors, Growing) and (rows := tensors.rows).axis == dim % rows.data.ndim:
        return rows.data.movedim(0, dim)
    whole = stack(tensors)
    dim %= whole.ndim - 1
    return whole.movedim(0, dim).flatten(dim, dim + 1)


@_instead_of(torch.hstack)
def hstack(tensors: Any) -> Any:
    if not isinstance(tensors := wrapped(tensors), Lazy):
        return NotImplemented
    rank = tensors[0].ndim
    return cat(tensors, builtins.min(rank - 1, 1)) if rank else stack(tensors)


@_instead_of(torch.vstack)
def vstack(tensors: Any) -> Any:
    if not isinstance(tensors := wrapped(tensors), Lazy):
        return NotImplemented
    rank = tensors[0].ndim
    return cat(tensors) if rank > 1 else stack(tensors) if rank else stack(tensors)[:, None]


@_instead_of(torch.nn.utils.rnn.pad_sequence)
def pad_sequence(sequences: Any, batch_first: bool = False, padding_value: Any = 0.0) -> Any:
    items = sequences.items if isinstance(sequences, Growing) else builtins.list(sequences)
    rows = Growing(items).rows
    if rows.sizes is None:
        return rows.data if batch_first else rows.data.transpose(0, 1)
    steps, sizes = torch.arange(as_size(rows.sizes.max())), rows.sizes[:, None]
    data = torch.cat([rows.data, rows.data.new_full((1, *rows.data.shape[1:]), padding_value)])
    places = torch.where(steps < sizes, sizes.cumsum(0) - sizes + steps, -1)
    return data[places if batch_first else places.T]


@_instead_of(torch.tensor)
def tensor(data: Any, dtype: Any = None, **settings: Any) -> Any:
    data = arrays.unwrapped(data)
    if type(data) in (list, tuple) and data and _whole(data) is None:
        return torch.stack([tensor(each, dtype) for each in data])
    whole = as_tensor(data) if _is_traced(data) else _whole(data)
    return NotImplemented if whole is None else whole.to(dtype or whole.dtype, copy=True)


def _reduction(plain: Callable[..., Any], reduce: Callable[..., Tensor]) -> Callable[..., Any]:
    @_instead_of(plain)
    def function(values: Any, *rest: Any) -> Any:
        whole = values if isinstance(values, Tensor) else _whole(values)
        if whole is None or rest:
            return NotImplemented
        return reduce(whole, 0) if whole.ndim > 1 else as_number(reduce(whole, 0))

    return function


sum = _reduction(builtins.sum, torch.sum)
max = _reduction(builtins.max, torch.amax)
min = _reduction(builtins.min, torch.amin)
any = _reduction(builtins.any, torch.any)
all = _reduction(builtins.all, torch.all)


@_instead_of(torch.equal)
def equal(one: Tensor, other: Tensor) -> Any:
    return one.shape == other.shape and (one == other).all()


@_instead_of(torch.allclose)
def allclose(one: Tensor, other: Tensor, *args: Any, **kwargs: Any) -> Any:
    return torch.isclose(one, other, *args, **kwargs).all()
