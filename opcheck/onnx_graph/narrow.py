"""Where a file holds numbers in fewer bits than float32."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from opcheck.onnx_graph import op_kinds
from opcheck.onnx_graph.file import Node, OnnxFile, name_of
from opcheck.runtimes.protocol import Array

KINDS = ("", "float16", "bfloat16", "int8", "int4")
"""Finest first. The empty kind is float32 or better."""
HALVES = ("float16", "bfloat16")

_HALF_TYPES: dict[int, str] = {ir.DataType.FLOAT16: "float16", ir.DataType.BFLOAT16: "bfloat16"}
_FOUR_BIT_TYPES = (ir.DataType.INT4, ir.DataType.UINT4)
_QUANTIZED_OPS = ("Quantize", "Dequantize", "QLinear", "Integer", "QGemm", "QAttention", "QEmbed")
_FOUR_BIT_OPS = ("MatMulNBits", "MatMulBnb4", "MatMulFpQ4", "GatherBlockQuantized")
_KEEP_THE_GRID = op_kinds.MOVES | {"MaxPool", "Gather", "Resize", "Pad"}


@dataclass(frozen=True)
class Grid:
    """The real numbers that the integers of a value stand for."""

    scale_name: str
    zero_name: str
    scale: Array
    zero: Array

    def to_real(self, integers: Array) -> Array:
        return np.asarray((integers.astype(np.float32) - self.zero) * self.scale, np.float32)

    def to_integers(self, real: Array) -> Array:
        limits = np.iinfo(self.zero.dtype)
        steps = np.rint(real / self.scale) + self.zero
        return np.asarray(np.clip(steps, limits.min, limits.max), self.zero.dtype)


def coarsest(kinds: Iterable[str]) -> str:
    return max(kinds, key=KINDS.index, default="")


def kind_of_array(array: Array) -> str:
    return array.dtype.name if array.dtype.name in HALVES else ""


def kind_of_node(file: OnnxFile, node: Node) -> str:
    """From its op and its weights. A 16-bit input shows only when the node runs."""
    stored = (file.stored[name] for name in node.inputs if name in file.stored)
    kinds = [_kind_of_type(tensor.dtype) for tensor in stored]
    return coarsest([*kinds, *map(_kind_of_op, op_kinds.nested(node.raw))])


def kind_of_file(file: OnnxFile) -> str:
    inputs = [_kind_of_type(value.dtype) for value in file.inputs]
    in_functions = [_kind_of_op(node) for each in file.model.functions.values() for node in each]
    return coarsest([*inputs, *in_functions, *(kind_of_node(file, node) for node in file.nodes)])


def exact_outputs(file: OnnxFile) -> set[str]:
    """The outputs that no narrow number has any part in."""
    if any(_kind_of_op(node) for each in file.model.functions.values() for node in each):
        return set()
    inputs = {v.name for v in file.inputs if _kind_of_type(v.dtype)}

    def is_narrow(node: Node) -> bool:
        held = (
            a.value.dtype for a in node.raw.attributes.values() if a.type == ir.AttributeType.TENSOR
        )
        reads = inputs.intersection(node.inputs) or any(map(_kind_of_type, held))
        return bool(reads or kind_of_node(file, node))

    computed = file.producers.keys() & file.output_names
    return computed - file.downstream(is_narrow)


def grid_of(file: OnnxFile, name: str) -> Grid | None:
    """Operators on integers take each one with its scale and its zero point right after it."""
    for reader in file.readers.get(name, ()):
        inputs = list(map(name_of, reader.raw.inputs))
        if reader.op_type in _KEEP_THE_GRID and inputs[0] == name:
            if grid := grid_of(file, reader.outputs[0]):
                return grid
        elif reader.op_type.startswith(("QLinear", "QGemm", "Dequantize")) and name in inputs:
            names = inputs[inputs.index(name) + 1 :][:2]
            if len(names) == 2 and all(each in file.stored for each in names):
                scale, zero = (file.stored[each].numpy() for each in names)
                if scale.size == 1 and zero.dtype.kind in "iu":
                    return Grid(names[0], names[1], scale.reshape(()), zero.reshape(()))
    return None


def name_before_quantization(node: Node) -> str:
    """ONNX Runtime's quantizer adds to the name that ``nodes_to_exclude`` needs."""
    name = node.name
    for suffix in ("_quant", "_Q4", "_Q8", "_Bnb4"):
        name = name.removesuffix(suffix)
    return name


def _kind_of_type(data_type: int | None) -> str:
    return "int4" if data_type in _FOUR_BIT_TYPES else _HALF_TYPES.get(data_type or 0, "")


def _kind_of_op(node: ir.Node) -> str:
    if node.op_type in _FOUR_BIT_OPS:
        return "int8" if node.attributes.get_int("bits") == 8 else "int4"
    if any(part in node.op_type for part in _QUANTIZED_OPS):
        return "int8"
    held = [v.dtype for graph in op_kinds.subgraphs(node) for v in graph.initializers.values()]
    cast = [node.attributes.get_int("to")] if node.op_type == "Cast" else []
    return coarsest(map(_kind_of_type, [*held, *cast]))
