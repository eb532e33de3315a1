"""Small facts about tensors, and their way to and from the arrays that ONNX runtimes take."""

from collections.abc import Iterable
from typing import Any

import ml_dtypes
import numpy as np
import torch

from opcheck.exporter.private import FakeTensor, pytree
from opcheck.results.records import ValueInfo

HALVES = (torch.float16, torch.bfloat16)
_NOT_IN_NUMPY = {
    getattr(torch, name): np.dtype(getattr(ml_dtypes, name))
    for name in ("bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
}
_FROM_NUMPY = {numpy_dtype: dtype for dtype, numpy_dtype in _NOT_IN_NUMPY.items()}
_BITS = {1: torch.uint8, 2: torch.uint16}
_SCALAR_TYPES = {torch.SymInt: "int", torch.SymFloat: "float", torch.SymBool: "bool"}

leaves = pytree.tree_leaves


def tensors_in(values: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(values) if isinstance(leaf, torch.Tensor)]


def has_data(values: Any) -> bool:
    return not any(t.is_meta or isinstance(t, FakeTensor) for t in tensors_in(values))


def is_inexact(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def is_integer(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not is_inexact(value) and value.dtype != torch.bool


def byte_size(values: Iterable[Any]) -> int:
    return sum(t.numel() * t.element_size() for t in tensors_in(list(values)))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def info(value: Any) -> ValueInfo:
    if not isinstance(value, torch.Tensor):
        return ValueInfo(_SCALAR_TYPES.get(type(value), type(value).__name__))
    stride = value.stride() if value.layout == torch.strided else ()
    return ValueInfo(dtype_name(value.dtype), _sizes(value.shape), _sizes(stride))


def _sizes(sizes: Iterable[Any]) -> tuple[int | str, ...]:
    return tuple(size if isinstance(size, int) else str(size) for size in sizes)


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor as ONNX holds it: on the CPU, and complex numbers as a last axis of 2."""
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def to_array(value: Any, scalar_dtype: Any = None) -> np.ndarray[Any, Any]:
    if not isinstance(value, torch.Tensor):
        return np.array(value, dtype=scalar_dtype)
    tensor = as_real(value).contiguous()
    if tensor.dtype in _NOT_IN_NUMPY:
        bits = tensor.view(_BITS[tensor.element_size()]).numpy()
        return np.asarray(bits.view(_NOT_IN_NUMPY[tensor.dtype]))
    return tensor.numpy()


def from_array(array: np.ndarray[Any, Any]) -> torch.Tensor:
    array = np.require(array, requirements=["W", "C"])
    if array.dtype in _FROM_NUMPY:
        return torch.from_numpy(array.view(f"u{array.itemsize}")).view(_FROM_NUMPY[array.dtype])
    return torch.from_numpy(array)


def with_strides(values: torch.Tensor, stride: Iterable[int], offset: int = 0) -> torch.Tensor:
    """The values laid out with these strides. A broadcast dimension keeps its first slice."""
    stride = tuple(stride)
    if values.numel() == 0 or (stride == values.stride() and offset == 0):
        return values
    span = offset + 1 + sum((n - 1) * step for n, step in zip(values.shape, stride, strict=True))
    target = values.new_zeros(span).as_strided(values.shape, stride, offset)
    stored = tuple(slice(0, 1) if step == 0 else slice(None) for step in stride)
    target[stored] = values[stored]
    return target


def cast(value: Any, dtypes: dict[torch.dtype, torch.dtype]) -> Any:
    """A tensor or a dtype argument in its other dtype. Anything else stays."""
    if isinstance(value, torch.dtype):
        return dtypes.get(value, value)
    if isinstance(value, torch.Tensor) and value.dtype in dtypes:
        return value.to(dtypes[value.dtype])
    return value
