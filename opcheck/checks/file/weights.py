"""Whether a wrong stretch has other weights than the reference's ops."""

from collections.abc import Iterator

import numpy as np

from opcheck.checks.file.reference import Reference
from opcheck.checks.file.stretches import Stretch
from opcheck.checks.file.trace import as_float, is_float, relative_error
from opcheck.runtimes.protocol import Array

_STORAGE_ERROR = {4: 1e-4, 8: 1e-4, 2: 1e-2}
_BATCH_NORM_EPSILONS = (1e-5, 1e-3)


def differing_weight(stretch: Stretch, reference: Reference) -> str:
    """In words, the stored tensor that is furthest from its counterpart. Empty if none is."""
    file, found = stretch.walk.file, []
    theirs = list(_counterparts(stretch, reference))
    for name in dict.fromkeys(name for node in stretch.nodes for name in node.inputs):
        if (
            name in file.stored
            and is_float(ours := file.array(file.stored[name]))
            and ours.size > 1
        ):
            errors = [
                (_error(ours, array), label) for label, array in theirs if array.size == ours.size
            ]
            if errors and min(errors)[0] > _STORAGE_ERROR.get(ours.itemsize, np.inf):
                found.append((ours.size, *min(errors), name))
    if not found:
        return ""
    _, error, label, name = max(found)
    return f"{name} is {error:.2%} off the reference's {label}"


def _counterparts(stretch: Stretch, reference: Reference) -> Iterator[tuple[str, Array]]:
    """The reference's stored tensors, also as an exporter folds a batch norm into them."""
    before: list[tuple[str, Array]] = []
    for op in stretch.ops:
        own = [(each.weight, as_float(reference.weight(each))) for each in op.inputs if each.weight]
        yield from own
        if "batchnorm" in op.op.lower().replace("_", "") and len(own) == 4 and before:
            scale, shift, mean, variance = (array for _, array in own)
            (name, weight), *bias = sorted(before, key=lambda each: -each[1].ndim)
            for epsilon in _BATCH_NORM_EPSILONS:
                factor = scale / np.sqrt(variance + epsilon)
                for axis in (a for a, size in enumerate(weight.shape[:2]) if size == factor.size):
                    yield name, weight * factor.reshape(-1, *[1] * (weight.ndim - axis - 1))
                offset = bias[0][1] if bias and bias[0][1].shape == mean.shape else 0
                yield f"bias after {name}", (offset - mean) * factor + shift
        before = own or before


def _error(ours: Array, theirs: Array) -> float:
    forms = [theirs, theirs.T] if theirs.ndim == 2 else [theirs]
    return min(relative_error(as_float(ours).reshape(-1), form.reshape(-1)) for form in forms)
