"""The values of a file as floats, whatever their dtype."""

from typing import Any

import numpy as np

from opcheck.fx import tensors

Array = np.ndarray[Any, Any]

# For more elements torch wakes its threads, which then spin on the cores that the runtime needs.
_ONE_THREAD = 32_768


def is_float(array: Array) -> bool:
    return array.dtype.kind == "f" or "float" in array.dtype.name


def as_float(array: Array) -> Array:
    return array if array.dtype in (np.float32, np.float64) else converted(array, np.float32)


def converted(array: Array, dtype: Any) -> Array:
    """Between float16 and float32, torch is ten times as fast as NumPy."""
    if {array.dtype, np.dtype(dtype)} == {np.dtype(np.float16), np.dtype(np.float32)}:
        result = np.empty(array.shape, dtype)
        pieces = (tensors.from_array(each).view(-1).split(_ONE_THREAD) for each in (result, array))
        for target, source in zip(*pieces, strict=True):
            target.copy_(source)
        return result
    with np.errstate(all="ignore"):
        return array.astype(dtype, copy=False)
