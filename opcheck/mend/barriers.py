"""Keeping a runtime from fusing across a value, with no session setting.

Runtimes remove ``Identity`` before they look for patterns, but keep a one-input ``Sum`` or ``Max``.
"""

from collections.abc import Collection, Iterator

import onnx_ir as ir

Place = tuple[str, str]
"""An ONNX op and the stack that it comes from: the same spot in each of a model's equal layers."""

_STACK = "pkg.torch.onnx.stack_trace"
_HARMLESS = {
    **dict.fromkeys((ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.FLOAT16), "Sum"),
    **dict.fromkeys((ir.DataType.INT32, ir.DataType.INT64, ir.DataType.UINT8), "Max"),
    ir.DataType.INT8: "Max",
    ir.DataType.BOOL: "And",
}


def places_in(model: ir.Model) -> dict[Place, list[ir.Value]]:
    places: dict[Place, list[ir.Value]] = {}
    for node, value in _inner_values(model):
        places.setdefault((node.op_type, node.metadata_props.get(_STACK, "")), []).append(value)
    return places


def insert(model: ir.Model, places: Collection[Place]) -> None:
    found = places_in(model) if places else {}
    for value in (value for place in places for value in found.get(place, ())):
        producer, readers = value.producer(), list(value.uses())
        assert producer is not None and producer.graph is not None and value.dtype is not None
        op = _HARMLESS[value.dtype]
        barrier = ir.node(op, [value] * (2 if op == "And" else 1), name=f"{value.name}.barrier")
        [copy] = barrier.outputs
        copy.name, copy.type, copy.shape = f"{value.name}.unfused", value.type, value.shape
        producer.graph.insert_after(producer, barrier)
        for reader, index in readers:
            reader.replace_input_with(index, copy)


def _inner_values(model: ir.Model) -> Iterator[tuple[ir.Node, ir.Value]]:
    for node in model.graph.all_nodes():
        for value in node.outputs if node.op_type != "Constant" else ():
            if value.uses() and isinstance(value.type, ir.TensorType) and value.dtype in _HARMLESS:
                yield node, value
