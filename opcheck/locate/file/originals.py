"""Finding the reference's weights that a file's integers were made from. Values decide."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from opcheck.fx import tensors
from opcheck.models.module_reference import ModuleReference
from opcheck.models.onnx_reference import OnnxReference
from opcheck.models.reference import Reference
from opcheck.onnx_graph.quantized import Unit, Weight
from opcheck.runtimes.protocol import Array

_ROWS = 3
_MOST_STEPS_OFF = 0.75


def find_originals(units: Sequence[Unit], reference: Reference) -> None:
    """Sets ``Weight.exact`` for each one that is no more than a rounding away."""
    gains = list(_gains(reference))
    for weight in (each for unit in units for each in unit.weights.values()):
        if weight.steps.ndim and weight.steps.itemsize < 4:
            weight.exact = next(_originals(weight, reference, gains), None)


def _originals(weight: Weight, reference: Reference, gains: Sequence[Array]) -> Iterator[Array]:
    shape = weight.steps.shape
    alike = (each for each in reference.weights_like(shape) if each.shape == shape)
    turned = (each.T for each in reference.weights_like(shape[::-1]) if each.T.shape == shape)
    few = slice(None, None, max(1, shape[0] // _ROWS) if len(shape) > 1 else 1)
    rounded, step = weight.rounded(few), np.broadcast_to(weight.scale, shape)[few]
    folded = (gain for gain in gains if weight.axis is not None and len(gain) == shape[weight.axis])
    others = [at for at in range(len(shape)) if at != weight.axis]
    factors: list[Array] = [
        np.ones((), np.float32),
        *(np.expand_dims(gain, others) for gain in folded),
    ]
    for held in itertools.chain(alike, turned if len(shape) == 2 else ()):
        for factor in factors:
            sample = held[few] * np.broadcast_to(factor, shape)[few]
            if (np.abs(sample - rounded) <= _MOST_STEPS_OFF * step).all():
                found = np.ascontiguousarray(held * factor if factor.ndim else held, np.float32)
                if (np.abs(found - weight.rounded()) <= 2 * weight.scale).all():
                    yield found


def _gains(reference: Reference) -> Iterator[Array]:
    """What each batch norm multiplies the weights before it by, once it is folded into them."""
    if isinstance(reference, ModuleReference):
        for module in reference.model.modules():
            if (variance := getattr(module, "running_var", None)) is not None:
                weight = getattr(module, "weight", None)
                gain = (variance + getattr(module, "eps", 1e-5)).rsqrt()
                yield tensors.to_array((gain if weight is None else gain * weight).float())
    elif isinstance(reference, OnnxReference):
        stored = reference.file.stored
        for node in reference.file.nodes:
            if node.op_type == "BatchNormalization" and stored.keys() >= {*node.inputs[1:]}:
                weight, variance = (stored[node.input(at)].numpy() for at in (1, 4))
                yield weight / np.sqrt(variance + node.raw.attributes.get_float("epsilon", 1e-5))
