"""Whether a wrong stretch has other weights than the reference's ops."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from opcheck.judge.nearness import relative_error
from opcheck.locate.file.stretches import Stretch
from opcheck.models.reference import Reference
from opcheck.onnx_graph.arrays import as_float, is_float
from opcheck.runtimes.protocol import Array

_STORAGE_ERROR = {4: 1e-4, 8: 1e-4, 2: 1e-2}
_MOST_STEPS = 1.0
_BATCH_NORM_EPSILONS = (1e-5, 1e-3)


class OtherWeight(NamedTuple):
    """A stored tensor of the file, the reference's name for it, and how they differ."""

    name: str
    counterpart: str
    text: str


def differing_weight(stretch: Stretch, reference: Reference) -> OtherWeight | None:
    """The largest stored tensor that is not its counterpart."""
    file, found = stretch.walk.file, []
    theirs = list(_counterparts(stretch, reference))
    read = dict.fromkeys(name for node in stretch.nodes for name in node.inputs)
    for name in (name for name in read if name in file.stored):
        ours = file.stored[name].numpy()
        alike = [(label, array) for label, array in theirs if array.size == ours.size > 1]
        if _is_rearranged(stretch, name, ours, alike) or _is_someone_elses(ours, reference):
            continue
        if alike and is_float(ours) and not _is_scale(stretch, name):
            error, label = min((_error(ours, array), label) for label, array in alike)
            if error > _STORAGE_ERROR.get(ours.itemsize, np.inf):
                text = f"{name} is {error:.2%} off the reference's {label}"
                found.append((ours.size, OtherWeight(name, label, text)))
        elif alike and ours.dtype in (np.int8, np.uint8) and ours.ndim > 1:
            steps, label = min((_steps_off(ours, array), label) for label, array in alike)
            if _MOST_STEPS < steps < np.inf:
                text = f"{name} is no rounding of the reference's {label}"
                found.append((ours.size, OtherWeight(name, label, text)))
    return max(found)[1] if found else None


def _is_rearranged(
    stretch: Stretch, name: str, ours: Array, alike: list[tuple[str, Array]]
) -> bool:
    """ONNX orders the gates of a recurrent layer in its own way."""
    readers = stretch.walk.file.readers[name]
    return any(node.op_type in ("LSTM", "GRU") for node in readers) and any(
        _is_stored_as(np.sort(ours, None), np.sort(theirs, None)) for _, theirs in alike
    )


def _is_someone_elses(ours: Array, reference: Reference) -> bool:
    """A fused node may hold the scale or the bias of an op that lies outside its stretch."""
    vectors = reference.weights_like(ours.shape) if ours.ndim == 1 else ()
    return any(each.shape == ours.shape and _is_stored_as(ours, each) for each in vectors)


def _is_stored_as(ours: Array, theirs: Array) -> bool:
    return is_float(ours) and _error(ours, as_float(theirs)) <= _STORAGE_ERROR.get(ours.itemsize, 0)


def _is_scale(stretch: Stretch, name: str) -> bool:
    """A quantized stretch has scales for its channels, as many as the reference has biases."""
    is_quantized = stretch.match.lineage.kind in ("int8", "int4")
    return is_quantized and all(r.op_type != "Add" for r in stretch.walk.file.readers[name])


def _steps_off(ours: Array, theirs: Array) -> float:
    """In steps of the grid, once each channel has the scale and the zero point that fit best."""
    found = [np.inf]
    for form in (f for f in (theirs, theirs.T) if f.shape == ours.shape):
        for axis in {0, 1, ours.ndim - 1}:
            y, x = (
                np.moveaxis(as_float(a), axis, 0).reshape(ours.shape[axis], -1)
                for a in (ours, form)
            )
            y, x = y - y.mean(1, keepdims=True), x - x.mean(1, keepdims=True)
            slopes = (x * y).sum(1, keepdims=True) / ((x * x).sum(1, keepdims=True) + 1e-30)
            found.append(float(np.sqrt(np.mean((y - slopes * x) ** 2))))
    return min(found)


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
