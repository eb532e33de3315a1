"""The route that has no ONNX: plain aten graphs, packed for OpenVINO's PyTorch front end."""

import copy
import io
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.fx.node import map_aggregate

from opcheck.exporter.lowering import one_call_graph
from opcheck.fx import tensors
from opcheck.fx.call import Call, is_assertion, op_name
from opcheck.fx.graph import Graph
from opcheck.fx.program import Program
from opcheck.runtimes.openvino.fx_format import MemoryFormat, NodeSpec, Ref, TensorSpec

aten = torch.ops.aten
_WITH_MEMORY_FORMAT = {
    "_to_dim_order_copy": aten._to_copy.default,
    "_clone_dim_order": aten.clone.default,
    "_empty_dim_order": aten.empty.memory_format,
}
_MEMORY_FORMATS = {(0, 2, 3, 1): torch.channels_last, (0, 2, 3, 4, 1): torch.channels_last_3d}
_SCALAR_DTYPES = {bool: np.bool_, int: np.int64, float: np.float32}
_SIZE_OF_UNKNOWN = 2


@dataclass(frozen=True)
class PackedCall:
    """The counterpart of a lowered call."""

    runnable: bytes
    ops: tuple[str, ...] = ()
    text: str = ""

    def feeds(self, values: Sequence[Any]) -> dict[str, Any]:
        return feeds_in_order(values)


def feeds_in_order(values: Sequence[Any]) -> dict[str, Any]:
    return {
        str(index): tensors.to_array(value, _SCALAR_DTYPES.get(type(value)))
        for index, value in enumerate(values)
    }


def plain_aten(exported: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """A copy that is functional, has no assertions, and has none of ExecuTorch's edge ops."""
    if exported.dialect == "TRAINING":
        exported = exported.run_decompositions({})
    plain = copy.copy(exported)
    plain._graph_module = copy.deepcopy(exported.graph_module)
    for module in plain.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            for node in list(module.graph.nodes):
                if node.op == "call_function":
                    _leave_edge_dialect(node)
            module.graph.eliminate_dead_code(lambda node: not _can_go(node))
            module.recompile()
    return plain


def pack_call(call: Call) -> PackedCall:
    graph, subgraphs = one_call_graph(call)
    torch.save(_specs(list(graph.nodes), subgraphs, {}, static=False), content := io.BytesIO())
    return PackedCall(content.getvalue())


def pack_program(
    program: Program, outputs: Sequence[torch.fx.Node], path: Path, *, static: bool = False
) -> None:
    """The part of the program that computes these outputs, with its weights as constants."""
    graph = program.graph
    needed = graph.upstream(outputs).union(program.onnx_inputs(program.inputs))
    subgraphs = {str(node.target): subgraph for node, subgraph in graph.subgraphs.items()}
    nodes = [node for node in graph.nodes if node in needed]
    specs = _specs(nodes, subgraphs, program.state, static)
    returned = tuple(Ref(node.name) for node in outputs)
    torch.save([*specs, NodeSpec("output", "output", None, (returned,), {}, None)], path)


def _can_go(node: torch.fx.Node) -> bool:
    return node.op == "call_function" and (
        is_assertion(op_name(node.target)) or not node.is_impure()
    )


def _leave_edge_dialect(node: torch.fx.Node) -> None:
    target: Any = node.target
    if type(target).__name__ == "EdgeOpOverload":
        target = node.target = target._op
    namespace, name, *_ = op_name(target).split(".")
    if namespace == "dim_order_ops":
        kwargs = dict(node.kwargs)
        order: Any = kwargs.pop("dim_order", None)
        if name == "_clone_dim_order":
            kwargs.pop("non_blocking", None)
        if order is not None:
            kwargs["memory_format"] = _MEMORY_FORMATS.get(tuple(order), torch.contiguous_format)
        node.target, node.kwargs = _WITH_MEMORY_FORMAT[name], kwargs


def _specs(
    nodes: Sequence[torch.fx.Node],
    subgraphs: Mapping[str, Graph],
    weights: Mapping[torch.fx.Node, Any],
    static: bool,
) -> list[NodeSpec]:
    def plain(item: Any) -> Any:
        if isinstance(item, torch.fx.Node):
            return Ref(item.name)
        if isinstance(item, torch.Tensor):
            dynamic = tuple(not static and not isinstance(size, int) for size in item.shape)
            shape, stride = (tuple(map(plain, sizes)) for sizes in (item.shape, item.stride()))
            return TensorSpec(item.dtype, shape, stride, dynamic)
        if isinstance(item, torch.SymInt | torch.SymFloat | torch.SymBool):
            hint = item.node.hint
            return item.node.pytype(_SIZE_OF_UNKNOWN if hint is None else hint)
        if isinstance(item, torch.memory_format):
            return MemoryFormat(str(item))
        return torch.device("cpu") if isinstance(item, torch.device) else item

    specs = []
    for node in nodes:
        opcode = node.op
        target: Any = None
        if node in weights:
            opcode, target = "get_attr", weights[node].detach().cpu()
        elif node.op == "get_attr" and (subgraph := subgraphs.get(str(node.target))):
            inner = {str(each.target): graph for each, graph in subgraph.subgraphs.items()}
            target = _specs(subgraph.nodes, inner, {}, static)
        elif node.op == "get_attr":
            target = operator.attrgetter(str(node.target))(node.graph.owning_module)
        elif node.op == "call_function":
            target = op_name(node.target)
        parts = map_aggregate((node.args, node.kwargs, node.meta.get("val")), plain)
        specs.append(NodeSpec(node.name, opcode, target, *parts))
    return specs
