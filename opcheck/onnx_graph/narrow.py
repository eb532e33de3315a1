"""Where a file holds numbers in fewer bits than float32."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from opcheck.onnx_graph import op_kinds
from opcheck.onnx_graph.file import Node, OnnxFile, name_of
from opcheck.runtimes.protocol import Array

KINDS = ("", "int16", "float16", "bfloat16", "int8", "float8", "int4", "float4")
"""Finest first. The empty kind is float32 or better."""
HALVES = ("float16", "bfloat16")
WIDE_TYPES = (ir.DataType.FLOAT, ir.DataType.DOUBLE)

_FEWEST_LEVELS = 3
"""A stored tensor of two values is a mask, however few bits it has."""
_SAMPLED = 4096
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


def kind_of_type(dtype: ir.DataType | None) -> str:
    """If numbers are rounded to it. An integer type may as well hold counts or a mask."""
    name = dtype.name.lower().removeprefix("u") if dtype else ""
    if name in ("int2", "float6e2m3", "float6e3m2"):
        return "int4" if name == "int2" else "float4"
    return next((kind for kind in KINDS[1:] if name.startswith(kind)), "")


def kind_of_array(array: Array) -> str:
    """Of floats."""
    name = array.dtype.name
    return next((kind for kind in KINDS if "float" in kind and name.startswith(kind)), "")


def kind_of_node(node: Node) -> str:
    """From its op and its weights. A 16-bit input shows only when the node runs."""
    return coarsest(map(_own_kind, op_kinds.nested(node.raw)))


def kind_of_file(file: OnnxFile) -> str:
    inputs = [_kind_of_floats(value.dtype) for value in file.inputs]
    return coarsest([*inputs, _kind_of_functions(file), *map(kind_of_node, file.nodes)])


def exact_outputs(file: OnnxFile) -> set[str]:
    """The outputs that no narrow number has any part in."""
    if _kind_of_functions(file):
        return set()
    inputs = {value.name for value in file.inputs if _kind_of_floats(value.dtype)}
    reached = file.downstream(lambda n: bool(inputs.intersection(n.inputs) or kind_of_node(n)))
    return (file.producers.keys() & file.output_names) - reached


def is_quantized_weight(node: Node, name: str) -> bool:
    """Of small stored integers that the node reads. Others are zero points, masks or counts."""
    slots = list(map(name_of, node.raw.inputs))
    if name not in slots or node.op_type in _KEEP_THE_GRID | {"Cast"}:
        return name in slots and bool(_kind_of_weights(node.raw.inputs[slots.index(name)]))
    if node.op_type in ("MatMulInteger", "ConvInteger", *_FOUR_BIT_OPS):
        return slots.index(name) < 2
    # A zero point is as large as a scale that comes before it.
    *before, own = map(_held, node.raw.inputs[: slots.index(name) + 1])
    sizes = {each.size for each in before if each is not None and each.dtype.is_floating_point()}
    return own is not None and own.size not in {1, *sizes}


def packed_bits(node: Node) -> int:
    """The bits of each weight, where the node takes several in one byte. Else 0."""
    bits = node.raw.attributes.get_int("bits", 4) if node.op_type in _FOUR_BIT_OPS else 0
    return bits if bits in (2, 4) else 0


def unpacked(packed: Array, bits: int) -> Array:
    """With a last axis for the numbers in each byte."""
    return np.asarray((packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) % (1 << bits))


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
    """The one that ``nodes_to_exclude`` needs. A node without any goes by its first output."""
    if node.raw.name:
        return re.sub(r"(_quant|(_matmul)?_Q\d+|_Bnb4)$", "", node.raw.name)
    return re.sub(r"(_output)?_quantized$|_QuantizeLinear_Input$", "", node.outputs[0])


def _kind_of_floats(dtype: ir.DataType | None) -> str:
    return kind if "float" in (kind := kind_of_type(dtype)) else ""


def _kind_of_functions(file: OnnxFile) -> str:
    functions = file.model.functions.values()
    return coarsest(_own_kind(node) for each in functions for node in each.all_nodes())


def _own_kind(node: ir.Node) -> str:
    attributes = [each for each in node.attributes.values() if not each.is_ref()]
    held = [each for each in map(_held, node.inputs) if each is not None]
    held += (each.value for each in attributes if each.type == ir.AttributeType.TENSOR)
    numbers = {each.name: each.value for each in attributes if each.type == ir.AttributeType.INT}
    kinds = [_kind_of_floats(tensor.dtype) for tensor in held]
    if node.op_type in _FOUR_BIT_OPS:
        kinds.append("int8" if numbers.get("bits") == 8 else "int4")
    elif any(part in node.op_type for part in _QUANTIZED_OPS):
        types = [*(each.dtype for each in held), _type_named(numbers.get("output_dtype"))]
        told = coarsest(kind for kind in map(kind_of_type, types) if kind not in HALVES)
        # Without a zero point, a dequantization takes whatever was quantized before it.
        source = node.inputs[0].dtype if node.inputs and node.inputs[0] is not None else None
        untold = kind_of_type(source) or "int16" if node.op_type == "DequantizeLinear" else "int8"
        kinds.append(told or untold)
    elif node.op_type == "Cast":
        target = _type_named(numbers.get("to"))
        kinds.append(_kind_of_floats(target))
        if target and target.is_floating_point() and node.inputs:
            kinds.append(_kind_of_weights(node.inputs[0]))
    return coarsest(kinds)


def _kind_of_weights(value: ir.Value | None) -> str:
    """Of small integers that are stored, and only moved or looked up on their way here."""
    while value is not None and (maker := value.producer()) and maker.op_type in _KEEP_THE_GRID:
        value = next(iter(maker.inputs), None)
    tensor = _held(value)
    if tensor is None or len(tensor.shape) < 2 or not (kind := kind_of_type(tensor.dtype)):
        return ""
    sample = tensor.numpy().reshape(-1)[:: 1 + tensor.size // _SAMPLED]
    return kind if len(np.unique(sample.astype(np.float32))) >= _FEWEST_LEVELS else ""


def _held(value: ir.Value | None) -> ir.TensorProtocol | None:
    if value is None or (maker := value.producer()) is None:
        return None if value is None else value.const_value
    held = maker.attributes.get("value") if maker.op_type == "Constant" else None
    return held.value if held and held.type == ir.AttributeType.TENSOR else None


def _type_named(number: int | None) -> ir.DataType | None:
    return next((each for each in ir.DataType if number and each == number), None)
