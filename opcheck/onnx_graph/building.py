"""Putting a graph together from the nodes of others. Values are joined by their names."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import onnx_ir as ir

from opcheck.onnx_graph.file import name_of, own_values

Rename = Callable[[str], str]
_Lookup = Callable[[str], ir.Value]


def unchanged(name: str) -> str:
    return name


class GraphBuilder:
    """Nodes may come in any order. What they are copied from stays as it is."""

    def __init__(self) -> None:
        self.nodes: list[ir.Node] = []
        self.values: dict[str, ir.Value] = {}

    def value(self, name: str) -> ir.Value:
        if name not in self.values:
            self.values[name] = ir.Value(name=name)
        return self.values[name]

    def declare(
        self, name: str, dtype: ir.DataType, shape: Sequence[int] | None = None
    ) -> ir.Value:
        value = self.value(name)
        value.type, value.shape = ir.TensorType(dtype), None if shape is None else ir.Shape(shape)
        return value

    def store(self, name: str, tensor: ir.TensorProtocol) -> None:
        self.value(name).const_value = _portable(tensor)

    def add(
        self,
        op_type: str,
        inputs: Sequence[str],
        outputs: Sequence[str],
        name: str = "",
        **attributes: Any,
    ) -> ir.Node:
        read = [self.value(each) if each else None for each in inputs]
        made = [self.value(each) for each in outputs]
        self.nodes.append(ir.node(op_type, read, attributes, outputs=made, name=name))
        return self.nodes[-1]

    def copy(
        self, node: ir.Node, read: Rename = unchanged, write: Rename = unchanged, prefix: str = ""
    ) -> ir.Node:
        """``read`` renames what it takes from outside, and ``write`` all that it makes.

        The ``prefix`` goes before the names of nodes.
        """
        sides = lambda name: self.value(read(name)), lambda name: self.value(write(name))
        self.nodes.append(_copy(node, *sides, write, prefix))
        return self.nodes[-1]

    def model(self, like: ir.Model, inputs: Iterable[str], outputs: Iterable[str]) -> ir.Model:
        """With the opsets and the functions of another model."""
        graph = ir.Graph(
            [self.value(name) for name in inputs],
            [self.value(name) for name in outputs],
            nodes=self.nodes,
            initializers=[each for each in self.values.values() if each.const_value is not None],
            opset_imports=dict(like.opset_imports),
            name=like.graph.name or "graph",
        )
        return ir.Model(graph, ir_version=like.ir_version, functions=list(like.functions.values()))


def declare_like(value: ir.Value, other: ir.Value) -> ir.Value:
    value.type, value.shape, value.doc_string = other.type, other.shape, other.doc_string
    value.metadata_props.update(other.metadata_props)
    value.meta.update(other.meta)  # It holds the quantization annotation.
    return value


def _copy(node: ir.Node, read: _Lookup, made: _Lookup, write: Rename, prefix: str) -> ir.Node:
    attributes = [
        ir.AttrGraph(each.name, _subgraph(each.as_graph(), read, write, prefix))
        if each.type == ir.AttributeType.GRAPH
        else each
        for each in node.attributes.values()
    ]
    return ir.Node(
        node.domain,
        node.op_type,
        [None if value is None else read(name_of(value)) for value in node.inputs],
        attributes,
        overload=node.overload,
        outputs=[made(value.name) if value.name else ir.Value(name="") for value in node.outputs],
        name=prefix + node.name if node.name else "",
        doc_string=node.doc_string,
        metadata_props=dict(node.metadata_props),
    )


def _subgraph(graph: ir.Graph, outer: _Lookup, write: Rename, prefix: str) -> ir.Graph:
    own = {}
    for value in own_values(graph):
        own[name_of(value)] = declare_like(ir.Value(name=write(name_of(value))), value)
        if value.is_initializer() and value.const_value is not None:
            own[name_of(value)].const_value = _portable(value.const_value)

    def find(name: str) -> ir.Value:
        return own[name] if name in own else outer(name)

    def returned(value: ir.Value) -> ir.Value:
        name = name_of(value)
        return own[name] if name in own else declare_like(ir.Value(name=outer(name).name), value)

    return ir.Graph(
        [own[name_of(value)] for value in graph.inputs],
        [returned(value) for value in graph.outputs],
        nodes=[_copy(node, find, find, write, prefix) for node in graph],
        initializers=[own[name] for name in graph.initializers],
        name=graph.name,
        doc_string=graph.doc_string,
        metadata_props=dict(graph.metadata_props),
    )


def _portable(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """onnx-ir would write external data as a path, which is wrong from another folder."""
    if isinstance(tensor, ir.ExternalTensor):
        return ir.LazyTensor(lambda: tensor, tensor.dtype, tensor.shape)
    return tensor
