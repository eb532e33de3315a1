"""Outputs that are no tensors of numbers, each as one array that can be compared."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from opcheck.onnx_graph import storage
from opcheck.runtimes.protocol import Array

_CODE_BYTES = 6


def is_sequence(value: ir.Value) -> bool:
    return isinstance(value.type, ir.SequenceType)


def is_numeric(value: ir.Value) -> bool:
    """Whether it is declared as a tensor of numbers, or not at all."""
    return not (is_sequence(value) or storage.holds_map(value) or is_text(value))


def is_text(value: ir.Value) -> bool:
    return value.dtype == ir.DataType.STRING


def is_numeric_array(output: Any) -> bool:
    return isinstance(output, np.ndarray) and output.dtype.kind not in "OUS"


def as_array(output: Any) -> Array:
    """A copy. Each text becomes a label, and a map its values in the order of their keys."""
    if isinstance(output, dict):
        return as_array(np.array([output[key] for key in sorted(output)]))
    if isinstance(output, list):
        items = [as_array(each) for each in output]
        # The runtime hands a map's float32 over as Python's floats.
        is_map = any(isinstance(each, dict) for each in output)
        items = [a.astype(np.float32) if is_map and a.dtype == float else a for a in items]
        return np.asarray(packed(items))
    if is_numeric_array(array := np.array(output)):
        return array
    return np.array([_code(text) for text in array.flat], np.int64).reshape(array.shape)


def packed(items: Sequence[Any], library: Any = np) -> Any:
    """Stacked, or end to end if their shapes differ. ``library`` is NumPy or torch."""
    if not items:
        return library.zeros(0, dtype=library.float32)
    if len({tuple(each.shape) for each in items}) == 1:
        return library.stack(list(items))
    return library.concatenate([each.reshape(-1) for each in items])


def _code(text: object) -> int:
    return int.from_bytes(hashlib.blake2b(str(text).encode(), digest_size=_CODE_BYTES).digest())
