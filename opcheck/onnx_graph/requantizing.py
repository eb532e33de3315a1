"""A quantized file again, with other scales, or with some of its layers in float32."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import ml_dtypes
import numpy as np
import onnx_ir as ir

from opcheck.onnx_graph.editing import Edit
from opcheck.onnx_graph.file import Node, OnnxFile
from opcheck.onnx_graph.quantized import Pair, Unit, Weight, along
from opcheck.runtimes.protocol import Array

_LEAST_OPSET_WITH_AXIS = 13
_RELU6 = 6.0
Grid = tuple[Array, Array, Array]
"""Integers, their scale and their zero point."""


@dataclass(frozen=True)
class Recipe:
    """How a file is to differ. With no field set, it stays as it is."""

    wide: frozenset[Unit] = frozenset()
    """These are as in the float model, just as if the quantizer had been told to exclude them."""
    mixed: frozenset[Unit] = frozenset()
    """These round no activation and compute in float32, but keep their weights in 8 bits."""
    per_channel: bool = False
    weights: Literal["as they are", "7 bits", "unsigned"] = "as they are"
    ranges: Mapping[Pair, tuple[float, float]] = field(default_factory=dict, hash=False)


class Requantizer:
    """The name of each new tensor tells its content, so that many files can share them."""

    def __init__(self, file: OnnxFile, units: Sequence[Unit]) -> None:
        self.file, self.units = file, units
        self.askers: dict[Pair, list[Unit]] = {}
        for unit in units:
            for pair in unit.pairs:
                self.askers.setdefault(pair, []).append(unit)
        self._grids: dict[str, Grid] = {}

    def with_neighbours(self, units: Collection[Unit]) -> frozenset[Unit]:
        """A value stays quantized for as long as any node beside it is."""
        others = (other for unit in units for pair in unit.pairs for other in self.askers[pair])
        return frozenset([*units, *others])

    def in_floats(self, recipe: Recipe) -> frozenset[Unit]:
        """Where a value is no longer rounded, no node beside it can compute on integers."""
        return self.with_neighbours(recipe.mixed) | recipe.wide

    def edit(self, recipe: Recipe) -> Edit:
        edit, scales = Edit(self.file), dict[str, Array]()
        dropped = {pair for unit in recipe.mixed for pair in unit.pairs}
        dropped |= {pair for pair, askers in self.askers.items() if recipe.wide.issuperset(askers)}
        for pair in self.askers:
            is_after_wide = any(
                pair.quantize.input(0) in unit.node.outputs and unit in recipe.wide
                for unit in self.askers[pair]
            )
            scale = self._edit_pair(edit, pair, pair in dropped, is_after_wide, recipe)
            scales |= {each.outputs[0]: scale for each in pair.dequantizes}
        in_floats = self.in_floats(recipe)
        for unit in self.units:
            if unit in in_floats:
                self._to_floats(edit, unit, unit in recipe.wide)
            elif recipe.per_channel or recipe.ranges or recipe.weights != "as they are":
                self._to_integers(edit, unit, recipe, scales.get(unit.node.input(0)))
        return edit

    def unrounded(self, pair: Pair) -> str:
        """The name of the value in a file that has dropped the pair."""
        name = pair.quantize.input(0)
        return f"{pair.quantize.outputs[0]}_clamped" if self._stands_for_relu(pair) else name

    def _stands_for_relu(self, pair: Pair) -> bool:
        """A quantizer removes a Relu, and lets the range begin at 0 instead."""
        maker = self.file.producers.get(pair.quantize.input(0))
        is_unit = any(unit.node is maker for unit in self.askers[pair])
        return is_unit and pair.range[0] == 0

    def _edit_pair(
        self, edit: Edit, pair: Pair, is_dropped: bool, is_after_wide: bool, recipe: Recipe
    ) -> Array:
        """Gives its scale."""
        node, source, scale = pair.quantize, pair.quantize.input(0), pair.scale
        if (is_dropped or is_after_wide) and self._stands_for_relu(pair):
            clamped = self.unrounded(pair)
            is_capped = abs(pair.range[1] - _RELU6) < 1e-3
            edit.add("Relu", [source], [f"{clamped}_below" if is_capped else clamped], clamped)
            if is_capped:
                top = _stored(edit, "relu6_top", np.array(_RELU6, np.float32))
                edit.add("Min", [f"{clamped}_below", top], [clamped], f"{clamped}_top")
            source = clamped
        if is_dropped:
            for each in pair.dequantizes:
                edit.disown(each.outputs[0])
                edit.alias(each.outputs[0], source)
            return scale
        names = {0: source}
        if pair in recipe.ranges:
            scale, zero = _grid_for(pair, *recipe.ranges[pair])
            names[1] = _stored(edit, f"{node.outputs[0]}_new_scale", scale)
            names[2] = _stored(edit, f"{node.outputs[0]}_new_zero", zero)
            for each in pair.dequantizes:
                _rewire(edit, each, {at: names[at] for at in (1, 2)})
        if names != {0: node.input(0)}:
            _rewire(edit, node, names)
        return scale

    def _to_floats(self, edit: Edit, unit: Unit, is_wide: bool) -> None:
        node, names = unit.node, {}
        for slot, weight in unit.weights.items():
            names[slot] = name = f"{weight.name}_{'float' if is_wide else 'mixed'}"
            if name in edit.values:
                continue
            if is_wide or weight.steps.itemsize > 1 or weight.steps.ndim < 2:
                _stored(edit, name, weight.real)
            elif weight.axis is None:
                del names[slot]
            else:
                # A runtime folds these two when it loads the file, and no DequantizeLinear.
                label, (steps, scale, _) = self._grid(weight, True, "signed")
                stored = _stored(edit, label, steps), _stored(edit, f"{label}_factors", scale)
                edit.add("Cast", stored[:1], [f"{name}_steps"], f"{name}_Cast", to=1)
                edit.add("Mul", [f"{name}_steps", stored[1]], [name], f"{name}_Mul")
        if unit.result is None:
            _rewire(edit, node, names)
            return
        if node.op_type == "Gather":
            read = [names.get(0, ""), node.input(1)]
        else:
            read = [self.file.producers[node.input(0)].input(0), names.get(1, "")]
        if all(read):
            edit.disown(made := unit.result.outputs[0])
            new = edit.add(node.op_type.removesuffix("Integer"), read, [made], _plain_name(node))
            new.attributes.update(node.raw.attributes)

    def _to_integers(
        self, edit: Edit, unit: Unit, recipe: Recipe, input_scale: Array | None
    ) -> None:
        node, weight = unit.node, unit.weights.get(1)
        if weight is None or weight.axis is None:
            return
        has_axis = unit.result is not None or self.file.opset >= _LEAST_OPSET_WITH_AXIS
        per_channel = weight.scale.size > 1 or (recipe.per_channel and has_axis)
        label, (steps, scale, zero) = self._grid(weight, per_channel, recipe.weights)
        flat = scale.reshape(-1) if scale.ndim else scale
        if unit.result:
            is_conv = node.op_type == "ConvInteger"
            factors = along(flat, 1, steps.ndim) if is_conv else flat
            given = {1: _stored(edit, label, steps)}
            given[3] = _stored(edit, f"{label}_zero", zero.reshape(-1) if zero.ndim else zero)
            _rewire(edit, node, given)
            makers = (self.file.producers[name] for name in unit.result.inputs)
            product = next(each for each in makers if each.op_type == "Mul")
            slot = int(product.input(1) in self.file.stored)
            own = _stored(edit, f"{label}_scale{factors.ndim}", factors)
            edit.add(
                "Mul", [product.input(1 - slot), own], [both := f"{node.outputs[0]}_scales"], both
            )
            _rewire(edit, unit.result, {unit.result.inputs.index(product.outputs[0]): both})
            return
        zeros = np.broadcast_to(zero, scale.shape).reshape(flat.shape)
        names = {1: _dequantize(edit, label, (steps, flat, zeros), weight.axis)}
        bias = unit.weights.get(2)
        if (
            bias
            and bias.steps.dtype == np.int32
            and input_scale is not None
            and bias.steps.ndim == 1
        ):
            # The integer kernels add it as it is, so its scale must be the product's.
            factor = (flat * input_scale).astype(np.float32)
            whole = np.rint(bias.real.astype(np.float64) / factor).clip(1 - 2**31, 2**31 - 1)
            grid = whole.astype(np.int32), factor, np.zeros(factor.shape, np.int32)
            names[2] = _dequantize(edit, f"{node.outputs[0]}_new_bias", grid, 0)
        _rewire(edit, node, names)

    def _grid(self, weight: Weight, per_channel: bool, form: str) -> tuple[str, Grid]:
        label = f"{weight.name}_{form.replace(' ', '_')}" + "_by_channel" * per_channel
        if label not in self._grids:
            steps, scale, zero = weight.steps, weight.scale, weight.zero
            is_unsigned = form == "unsigned" or (form != "signed" and steps.dtype == np.uint8)
            is_finer = per_channel and scale.size == 1 and weight.exact is not None
            if is_finer or form in ("7 bits", "signed"):
                others = tuple(at for at in range(steps.ndim) if at != weight.axis)
                peak = np.abs(weight.real).max(
                    others if per_channel else None, keepdims=per_channel
                )
                # A channel that is all but dead would get a bias that no integer holds.
                peak = np.maximum(peak, 1e-4 * peak.max() or 1)
                scale = np.asarray(peak / (64 if form == "7 bits" else 127), np.float32)
                steps, zero = np.rint(weight.real / scale).astype(np.int8), np.zeros((), np.int8)
            if is_unsigned and steps.dtype == np.int8:
                steps, zero = (np.asarray(each.view(np.uint8) ^ 128) for each in (steps, zero))
            self._grids[label] = steps, scale, zero
        return label, self._grids[label]


def _grid_for(pair: Pair, low: float, high: float) -> tuple[Array, Array]:
    """As symmetric as the pair was."""
    limits, (old_low, old_high) = ml_dtypes.iinfo(pair.zero.dtype), pair.range
    low, high = min(low, 0), max(high, 0)
    if abs(old_low + old_high) <= 1.01 * float(pair.scale):
        low, high = min(low, -high), max(high, -low)
        scale, zero = high / (limits.max - int(pair.zero)), int(pair.zero)
    else:
        scale = (high - low) / (limits.max - limits.min)
        zero = limits.min - round(low / scale) if scale else 0
    if not 0 < scale < np.inf:
        return pair.scale, pair.zero
    return np.array(scale, np.float32), np.array(zero, pair.zero.dtype)


def _dequantize(edit: Edit, label: str, grid: Grid, axis: int) -> str:
    if (made := f"{label}_real") not in edit.values:
        parts = zip(("", "_scale", "_zeros"), grid, strict=True)
        read = [_stored(edit, label + suffix, array) for suffix, array in parts]
        node = edit.add("DequantizeLinear", read, [made], f"{label}_DequantizeLinear")
        node.attributes.update({"axis": ir.AttrInt64("axis", axis)} if grid[1].ndim else {})
    return made


def _rewire(edit: Edit, node: Node, inputs: Mapping[int, str]) -> None:
    if inputs:
        for name in node.outputs:
            edit.disown(name)
        read = [
            inputs.get(at, node.input(at))
            for at in range(max(len(node.raw.inputs), max(inputs) + 1))
        ]
        new = edit.add(node.op_type, read, node.outputs, node.raw.name or "")
        new.attributes.update(node.raw.attributes)
        new.domain = node.raw.domain


def _plain_name(node: Node) -> str:
    return (node.raw.name or "").removesuffix("_quant")


def _stored(edit: Edit, name: str, array: Array) -> str:
    edit.store(name, ir.Tensor(np.asarray(array, order="C"), name=name))
    return name
