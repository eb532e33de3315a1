"""NumPy during an export: torch has NumPy's functions, written in its own ops."""

import importlib
from typing import Any

import numpy
import torch

from .graph import tracer


def _twin() -> Any:
    return importlib.import_module("torch._numpy")


class _NumPy:
    def __getattr__(self, name: str) -> Any:
        return getattr(_twin() if tracer() else numpy, name)


np = _NumPy()


def to_numpy(tensor: torch.Tensor, **settings: Any) -> Any:
    return _twin().ndarray(tensor) if tracer() else tensor.numpy(**settings)


def from_numpy(array: Any) -> Any:
    return torch.from_numpy(array) if isinstance(array, numpy.ndarray) else array.tensor


def unwrapped(value: Any) -> Any:
    return value.tensor if isinstance(value, _twin().ndarray) else value
