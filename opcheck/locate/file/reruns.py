"""Running some nodes of a walk again: as they are, with other rounding, or with less of it."""

from collections import ChainMap
from collections.abc import Mapping, Sequence

import numpy as np

from opcheck.judge.grids import Regridding
from opcheck.locate.file.walk import Walk
from opcheck.onnx_graph import narrow, op_kinds
from opcheck.onnx_graph.arrays import as_float, is_float
from opcheck.onnx_graph.file import Node
from opcheck.onnx_graph.pieces import PieceRunner
from opcheck.runtimes.protocol import Array

_WIDER_RANGE = 8
_BYTE_STEPS = 255
_INT8_ACCURACY_LEVEL = 4
_QUANTIZE_INSIDE = ("DynamicQuantizeMatMul", "DynamicQuantizeLSTM")
_ROUND_WEIGHTS = ("QuantizeLinear", "DynamicQuantizeLinear", "Cast")


class Rerun:
    """Node by node, on the walk's values. Raises ``RuntimeFailure``."""

    def __init__(self, walk: Walk, runner: PieceRunner, nodes: Sequence[Node]) -> None:
        self._walk, self._file, self._runner = walk, walk.file, runner.on(walk.file)
        self._nodes = nodes
        rounding = {n for node in nodes if self._rounds_weights(node) for n in node.outputs}
        self._deferred = walk.deferred - rounding
        made = {name for node in nodes for name in node.outputs}
        read = dict.fromkeys(name for node in nodes for name in node.inputs if name not in made)
        self._given = [name for name in read if name in walk.values]
        self._weights = [name for name in read if name in self._file.stored]

    def as_it_is(self) -> dict[str, Array]:
        values: dict[str, Array] = {}
        for node in self._running():
            values |= self._run(node, values)
        return values

    def widened(self) -> dict[str, Array]:
        """Float16 is computed in float32. Bytes are unsigned: x86 may saturate signed ones."""
        values = {}
        for name in self._given:
            if self._walk.values[name].dtype == np.float16:
                lost = self._lost_of_input(name)
                values[name] = as_float(self._walk.values[name]) + (0 if lost is None else lost)
        for node in self._running():
            held = (self._known(name, values) for name in node.inputs)
            is_integer = op_kinds.is_product(node.op_type) and narrow.kind_of_node(node) == "int8"
            signed = {
                name: _other_sign(array)
                for name, array in zip(node.inputs, held if is_integer else (), strict=False)
                if array is not None and array.dtype == np.int8
            }
            for name, array in self._run(node, values | signed, widened=True).items():
                was_signed = name in self._walk.values and self._walk.values[name].dtype == np.int8
                values[name] = _other_sign(array) if was_signed and signed else array
        return values

    def regridded(self, grids: Regridding, clipped: str, wide_too: bool) -> dict[str, Array]:
        """Each narrow number is rounded in another way, and with ``wide_too`` each float.

        What ``clipped`` has lost at the ends of its grid is left out.
        """

        def moved(name: str, array: Array, lost: Array | None) -> Array:
            if lost is not None and name == clipped and not is_float(array):
                ends, steps = np.iinfo(array.dtype), as_float(array)
                lost = np.clip(lost, ends.min - steps, ends.max - steps)
            is_wide = wide_too and is_float(array) and self._walk.lineage_of(name).reach
            is_rounded = lost is not None or narrow.kind_of_array(array) or is_wide
            return grids.moved(array, lost) if is_rounded else array

        values = {name: self._moved_weight(name, grids) for name in self._weights}
        for name in self._given:
            values[name] = moved(name, self._walk.values[name], self._lost_of_input(name))
        for node in self._running():
            own = dict(values)
            level = node.raw.attributes.get_int("accuracy_level")
            if node.op_type in _QUANTIZE_INSIDE or level == _INT8_ACCURACY_LEVEL:
                own[node.input(0)] = grids.roughened(values[node.input(0)], _BYTE_STEPS)
            outputs = self._run(node, own)
            for name, array in outputs.items():
                is_first = name == node.outputs[0]
                lost = self._lost_of_output(node, values | outputs, grids) if is_first else None
                is_new = node.op_type not in op_kinds.MOVES
                values[name] = moved(name, array, lost) if is_new else array
        return values

    def _running(self) -> list[Node]:
        return [node for node in self._nodes if not self._deferred.issuperset(node.outputs)]

    def _run(self, node: Node, values: dict[str, Array], widened: bool = False) -> dict[str, Array]:
        piece = self._file.behind(node.outputs, self._deferred.__contains__)
        given = ChainMap(values, self._walk.values)
        arrays = self._runner.run(piece, given, node.outputs, widened=widened)
        return dict(zip(node.outputs, arrays, strict=True))

    def _known(self, name: str, values: Mapping[str, Array]) -> Array | None:
        stored = self._file.stored.get(name)
        return values.get(name, self._walk.values.get(name) if stored is None else stored.numpy())

    def _rounds_weights(self, node: Node) -> bool:
        target = node.raw.attributes.get_int("to")
        widens = node.op_type == "Cast" and target in narrow.WIDE_TYPES
        return node.op_type in _ROUND_WEIGHTS and not widens and bool(narrow.kind_of_node(node))

    def _moved_weight(self, name: str, grids: Regridding) -> Array:
        tensor, reader = self._file.stored[name], self._file.readers[name][0]
        array, kind = tensor.numpy(), narrow.kind_of_type(tensor.dtype)
        if not kind or (not is_float(array) and not narrow.is_quantized_weight(reader, name)):
            return array
        if array.dtype == np.uint8 and (bits := narrow.packed_bits(reader)):
            fields = grids.moved(narrow.unpacked(array, bits), levels=1 << bits)
            return np.asarray((fields << np.arange(0, 8, bits, dtype=np.uint8)).sum(-1, np.uint8))
        return grids.moved(array)

    def _lost_of_input(self, name: str) -> Array | None:
        """What the file's form of the reference's value lacks, in the file's units."""
        array, match = self._walk.values[name], self._walk.matches.get(name)
        if match is None or match.entry.value.size != array.size or not is_float(match.entry.value):
            return None
        exact = as_float(match.entry.value).reshape(array.shape)
        if not is_float(array):
            grid = narrow.grid_of(self._file, name)
            return exact / as_float(grid.scale) - (as_float(array) - grid.zero) if grid else None
        if match.entry.masked is not None:
            exact = np.where(match.entry.masked.reshape(array.shape), as_float(array), exact)
        return _difference(exact, array) if narrow.kind_of_array(array) else None

    def _lost_of_output(
        self, node: Node, values: dict[str, Array], grids: Regridding
    ) -> Array | None:
        """What rounding took from the node's first output, in the output's units."""
        output, source = values[node.outputs[0]], self._known(node.input(0), values)
        if node.op_type == "Cast" and narrow.kind_of_array(output) and source is not None:
            return _difference(source, output) if is_float(source) else None
        if node.op_type in ("QuantizeLinear", "DynamicQuantizeLinear"):
            names = node.outputs[1:] or (node.input(1), node.input(2))
            scale, zero = (self._known(name, values) for name in (*names, "")[:2])
            if source is not None and scale is not None and scale.ndim < 2 and scale.all():
                shape = [1] * source.ndim
                if scale.size > 1:
                    shape[node.raw.attributes.get_int("axis", 1)] = -1
                offset = 0 if zero is None else as_float(zero).reshape(shape)
                steps = as_float(source) / as_float(scale).reshape(shape)
                return _difference(steps, as_float(output) - offset)
        if (
            is_float(output)
            or not node.op_type.startswith(("Q", "DynamicQ"))
            or output.itemsize > 2
        ):
            return None
        lost = grids.any_loss(output)
        ends = (output == np.iinfo(output.dtype).min) | (output == np.iinfo(output.dtype).max)
        grid = narrow.grid_of(self._file, node.outputs[0])
        if grid and ends.any() and grid.scale_name in node.inputs:
            # A fused op does not show what it clips, unless it is given a wider range.
            middle = np.asarray(np.iinfo(output.dtype).min + 128 * 256 ** (output.itemsize - 1))
            scale = np.asarray(grid.scale * _WIDER_RANGE, grid.scale.dtype)
            wider = {grid.scale_name: scale, grid.zero_name: middle.astype(output.dtype)}
            steps = as_float(self._run(node, values | wider)[node.outputs[0]]) - middle
            lost = np.where(ends, steps * _WIDER_RANGE + grid.zero - as_float(output), lost)
        return lost


def _difference(exact: Array, rounded: Array) -> Array:
    with np.errstate(invalid="ignore"):
        difference = np.asarray(as_float(exact) - as_float(rounded), np.float32)
    return np.asarray(np.nan_to_num(difference, posinf=0, neginf=0))


def _other_sign(array: Array) -> Array:
    """The same steps, counted from 128 further on or back."""
    flipped = np.asarray(array.view(np.uint8) ^ np.uint8(128))
    return flipped if array.dtype == np.int8 else flipped.view(np.int8)
