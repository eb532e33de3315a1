"""The layers of a dynamically quantized file or of a QDQ file, as its quantizer saw them."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

from opcheck.onnx_graph import op_kinds
from opcheck.onnx_graph.file import Node, OnnxFile
from opcheck.runtimes.protocol import Array

# They are quantized only if their input is, so one rounding runs through them.
_PASSIVE = op_kinds.MOVES | {"MaxPool", "AveragePool", "Resize", "Pad", "Relu", "Clip", "Gather"}
_ACTIVE = {
    *("Add", "Mul", "Concat", "Where", "Softmax", "Sigmoid", "LeakyRelu", "GlobalAveragePool"),
    *("InstanceNormalization", "LayerNormalization", "BatchNormalization", "CumSum"),
}


@dataclass(eq=False)
class Weight:
    """Stored integers. The scale and the zero point broadcast against them."""

    name: str
    steps: Array
    scale: Array
    zero: Array
    axis: int | None
    """That of its layer's output channels, where each can have a scale."""
    exact: Array | None = None
    """What was quantized, where the reference has it."""

    @property
    def real(self) -> Array:
        return self.rounded() if self.exact is None else self.exact

    def rounded(self, picked: slice = slice(None)) -> Array:
        parts = np.broadcast_arrays(*map(np.atleast_1d, (self.steps, self.zero, self.scale)))
        steps, zero, scale = (each[picked].astype(np.float32) for each in parts)
        return np.asarray((steps - zero) * scale).reshape(steps.shape if self.steps.ndim else ())


@dataclass(eq=False)
class Pair:
    """A value that is quantized, and at once dequantized again."""

    quantize: Node
    dequantizes: list[Node]
    scale: Array
    zero: Array

    @property
    def range(self) -> tuple[float, float]:
        limits, zero = ml_dtypes.iinfo(self.zero.dtype), self.zero.astype(np.float32)
        low, high = ((end - zero) * self.scale for end in (limits.min, limits.max))
        return float(np.min(low)), float(np.max(high))


@dataclass(eq=False)
class Unit:
    """One node of the float model, which ``nodes_to_exclude`` can name."""

    node: Node
    weights: dict[int, Weight] = field(default_factory=dict)
    """By the place among the node's inputs."""
    result: Node | None = None
    """Where the node gives integers: the one that makes floats of them."""
    pairs: list[Pair] = field(default_factory=list)
    """Those that are there for its sake."""

    @property
    def saved_bytes(self) -> int:
        return sum(4 * each.steps.size - each.steps.nbytes for each in self.weights.values())


def units_of(file: OnnxFile) -> list[Unit]:
    """In the order of the graph. Fused and QOperator nodes are none."""
    pairs = list(_pairs(file))
    before = {each.outputs[0]: pair for pair in pairs for each in pair.dequantizes}
    after = {pair.quantize.input(0): pair for pair in pairs}
    units, chains = [], {pair: [pair] for pair in pairs}
    for node in file.nodes:
        read = [before[name] for name in node.inputs if name in before]
        written = [after[name] for name in node.outputs if name in after]
        weights = dict(_dequantized(file, node))
        varying = [name for name in node.inputs if name not in file.fixed]
        is_inside = written and len(read) >= len(varying) - (node.op_type == "Where")
        if unit := _on_integers(file, node):
            units.append(unit)
        elif weights or (node.op_type in _ACTIVE and is_inside):
            units.append(Unit(node, weights, pairs=read + written))
        elif op_kinds.is_product(node.op_type) and read:
            units.append(Unit(node, pairs=read + written))
        elif node.op_type in _PASSIVE:
            joined = list(dict.fromkeys(each for p in read[:1] + written for each in chains[p]))
            chains.update(dict.fromkeys(joined, joined))
    for unit in units:
        unit.pairs = list(dict.fromkeys(each for pair in unit.pairs for each in chains[pair]))
    return units


def _pairs(file: OnnxFile) -> Iterator[Pair]:
    for node in file.nodes:
        if node.op_type == "QuantizeLinear" and all(node.input(at) in file.stored for at in (1, 2)):
            readers = file.readers.get(node.outputs[0], [])
            scale, zero = (file.stored[node.input(at)].numpy() for at in (1, 2))
            is_plain = scale.dtype == np.float32 and "int" in zero.dtype.name
            if is_plain and {each.op_type for each in readers} == {"DequantizeLinear"}:
                yield Pair(node, readers, scale, zero)


def _dequantized(file: OnnxFile, node: Node) -> Iterator[tuple[int, Weight]]:
    for slot in range(len(node.raw.inputs)):
        if (maker := file.producers.get(node.input(slot))) and maker.op_type == "DequantizeLinear":
            attributes = maker.raw.attributes
            names = maker.input(0), maker.input(1), maker.input(2)
            layout = attributes.get_int("axis", 1), attributes.get_int("block_size", 0)
            if weight := _weight(file, node, slot, *names, *layout):
                yield slot, weight


def _on_integers(file: OnnxFile, node: Node) -> Unit | None:
    def next_of(last: Node | None, op_type: str) -> Node | None:
        readers = file.readers.get(last.outputs[0], []) if last else []
        return readers[0] if [each.op_type for each in readers] == [op_type] else None

    if node.op_type == "Gather" and (result := next_of(node, "DequantizeLinear")):
        weight = _weight(file, node, 0, node.input(0), result.input(1), result.input(2))
        return Unit(node, {0: weight}, result) if weight and weight.scale.size == 1 else None
    source = file.producers.get(node.input(0))
    if not (node.op_type.endswith("Integer") and source and source.op_type.startswith("Dynamic")):
        return None
    result = next_of(next_of(node, "Cast"), "Mul")
    factors = (file.producers.get(name) for name in (result.inputs if result else ()))
    scales = [n for each in factors if each and each.op_type == "Mul" for n in each.inputs]
    scale = next((name for name in scales if name in file.stored), "")
    axis = 0 if node.op_type == "ConvInteger" else -1
    weight = _weight(file, node, 1, node.input(1), scale, node.input(3), axis)
    return Unit(node, {1: weight}, result) if weight else None


def _weight(
    file: OnnxFile,
    node: Node,
    slot: int,
    name: str,
    scale_name: str,
    zero_name: str,
    axis: int = 0,
    block: int = 0,
) -> Weight | None:
    if not all(each in file.stored for each in (name, scale_name, zero_name or name)):
        return None
    steps, scale = file.stored[name].numpy(), file.stored[scale_name].numpy()
    zero = file.stored[zero_name].numpy() if zero_name else np.zeros((), steps.dtype)
    if scale.dtype != np.float32 or "int" not in steps.dtype.name:
        return None

    def spread(array: Array) -> Array:
        if block and array.size > 1:
            return np.repeat(array, block, axis).take(np.arange(steps.shape[axis]), axis)
        return along(array, axis, steps.ndim)

    channels = {"Conv": 0, "ConvInteger": 0, "ConvTranspose": 1, "Gather": 0}
    channels |= {"MatMul": steps.ndim - 1, "MatMulInteger": steps.ndim - 1}
    channels["Gemm"] = 1 - node.raw.attributes.get_int("transB", 0)
    is_main = steps.ndim > 1 and slot == (node.op_type != "Gather") and not block
    is_byte = steps.dtype in (np.int8, np.uint8)
    own = channels.get(node.op_type) if is_main and is_byte else None
    return Weight(name, steps, spread(scale), spread(zero), own)


def along(vector: Array, axis: int, ndim: int) -> Array:
    """So that it broadcasts along that axis."""
    if vector.size == 1:
        return vector.reshape(())
    return vector.reshape([-1 if at == axis % ndim else 1 for at in range(ndim)])
