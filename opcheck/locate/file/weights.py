"""Whether a wrong stretch has other weights than the reference's ops."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import ml_dtypes
import numpy as np

from opcheck.judge import limits
from opcheck.judge.nearness import relative_error
from opcheck.locate.file.stretches import Stretch
from opcheck.models.reference import Reference
from opcheck.onnx_graph import narrow
from opcheck.onnx_graph.arrays import as_float, is_float
from opcheck.runtimes.protocol import Array

_BATCH_NORM_EPSILONS = (1e-5, 1e-3)


class OtherWeight(NamedTuple):
    """A stored tensor of the file, the reference's name for it, and how they differ."""

    name: str
    counterpart: str
    text: str


def differing_weight(stretch: Stretch, reference: Reference, rounding: float) -> OtherWeight | None:
    """The largest stored tensor that is not its counterpart.

    ``rounding`` is the relative error that the stretch's quantization explains.
    """
    file, found = stretch.walk.file, []
    theirs = list(_counterparts(stretch, reference))
    read = dict.fromkeys(name for node in stretch.nodes for name in node.inputs)
    stored = {name: file.stored[name].numpy() for name in read if name in file.stored}
    scales = [as_float(array) for array in stored.values() if is_float(array)]
    for name, ours in stored.items():
        reader = file.readers[name][0]
        kind = narrow.kind_of_type(file.stored[name].dtype)
        if ours.dtype == np.uint8 and (bits := narrow.packed_bits(reader)):
            ours = narrow.unpacked(ours, bits)
        alike = [(label, array) for label, array in theirs if array.size == ours.size > 1]
        if not alike:
            continue
        if reader.op_type.endswith(("LSTM", "GRU")):
            if not is_float(ours):
                continue
            # ONNX orders the gates in its own way.
            ours, alike = np.sort(ours, None), [(label, np.sort(a, None)) for label, a in alike]
        if kind and kind not in narrow.HALVES:
            if not narrow.is_quantized_weight(reader, name) or ours.ndim < 2 or not rounding:
                continue
            beside = stored.get(reader.input(reader.inputs.index(name) + 1), ours)
            own = [as_float(beside)] if is_float(beside) and beside is not ours else scales
            errors = [(_scaled_error(as_float(ours), own, a), label) for label, a in alike]
            least = rounding
        elif is_float(ours) and not (
            _is_scale(stretch, name) or _is_someone_elses(ours, reference)
        ):
            errors, least = [(_error(ours, a), label) for label, a in alike], _storage_error(ours)
        else:
            continue
        error, label = min(errors)
        if error > least:
            text = f"{name} is {error:.2%} off the reference's {label}"
            found.append((ours.size, OtherWeight(name, label, text)))
    return max(found)[1] if found else None


def _is_someone_elses(ours: Array, reference: Reference) -> bool:
    """A fused node may hold the scale or the bias of an op that lies outside its stretch."""
    vectors = reference.weights_like(ours.shape) if ours.ndim == 1 else ()
    return any(each.shape == ours.shape and _is_stored_as(ours, each) for each in vectors)


def _is_stored_as(ours: Array, theirs: Array) -> bool:
    return is_float(ours) and _error(ours, as_float(theirs)) <= _storage_error(ours)


def _storage_error(ours: Array) -> float:
    return max(limits.OTHER_WEIGHTS, limits.STRETCH_EPS * float(ml_dtypes.finfo(ours.dtype).eps))


def _is_scale(stretch: Stretch, name: str) -> bool:
    """A quantized stretch has scales for its channels, as many as the reference has biases."""
    is_quantized = stretch.match.lineage.kind not in ("", *narrow.HALVES)
    return is_quantized and all(r.op_type != "Add" for r in stretch.walk.file.readers[name])


def _scaled_error(steps: Array, scales: list[Array], theirs: Array) -> float:
    """With the scale that fits best, be it for all, a channel or a block, and any zero point."""
    found = [np.inf]
    forms = (theirs, theirs.swapaxes(0, 1)) if theirs.ndim > 1 else (theirs,)
    for scale in (*scales, np.ones(1, np.float32)):
        if not scale.size or steps.size % scale.size or 2 * scale.size > steps.size:
            continue
        turned = steps.swapaxes(0, 1), scale.T
        for (own, factors), form in itertools.product([(steps, scale), turned], forms):
            groups = own.reshape(scale.size, -1) * factors.reshape(-1, 1)
            difference = groups - form.reshape(groups.shape)
            difference -= difference.mean(1, keepdims=True)
            found.append(float(np.linalg.norm(difference) / (np.linalg.norm(theirs) + 1e-30)))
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
