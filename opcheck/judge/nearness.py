"""How near one array is to another, as one number."""

import math

import numpy as np

from opcheck.judge import limits
from opcheck.onnx_graph.arrays import Array, as_float, is_float


def error_against(array: Array, value: Array, masked: Array | None) -> float:
    """The relative L2 error of an array with as many elements, in whatever shape."""
    if array.size != value.size:
        return math.inf
    if not is_float(value):
        differing = np.count_nonzero(array.reshape(-1) != value.reshape(-1))
        return math.sqrt(differing / array.size) if differing else 0.0
    actual, expected = as_float(array).reshape(-1), as_float(value).reshape(-1)
    if masked is not None:
        if (masked & (actual > limits.ROUNDED_MASK)).any():
            return math.inf
        actual = np.where(masked & (actual <= limits.ROUNDED_MASK), 0, actual)
        expected = np.where(masked, 0, expected)
    return relative_error(actual, expected)


def masked_in(value: Array) -> Array | None:
    """Elements at one huge negative value. Each tool has its own, and all mean the same."""
    if not is_float(value) or not value.size:
        return None
    flat = as_float(value).reshape(-1)
    if not (lowest := flat.min()) <= limits.ADDITIVE_MASK:
        return None
    masked = flat <= limits.ADDITIVE_MASK
    alike = (flat[masked] <= lowest * (1 - limits.MASK_SPREAD)).all()
    return masked if alike and flat[~masked].min(initial=0) > limits.ADDITIVE_MASK / 10 else None


def relative_error(actual: Array, expected: Array) -> float:
    with np.errstate(all="ignore"):
        error, size = float(np.linalg.norm(actual - expected)), float(np.linalg.norm(expected))
        if not (math.isfinite(error) and 1e-12 < size < math.inf):
            same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
            difference = np.where(same, 0, actual.astype(np.float64) - expected)
            finite = np.where(np.isfinite(expected), expected, 0).astype(np.float64)
            error, size = float(np.linalg.norm(difference)), float(np.linalg.norm(finite))
    if error == 0:
        return 0.0
    return error / size if size and math.isfinite(error) else math.inf
