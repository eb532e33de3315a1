"""A graph as plain data, so that a log can be drawn without torch."""

from typing import Any

import torch
from torch.export.graph_signature import InputKind

from opcheck.fx import source, tensors
from opcheck.fx.call import op_name
from opcheck.fx.graph import Graph
from opcheck.fx.program import Program
from opcheck.results import GraphNode

_ROLES = {
    InputKind.USER_INPUT: "input",
    InputKind.PARAMETER: "parameter",
    InputKind.BUFFER: "buffer",
}
_LONGEST_ARGUMENTS = 200


def describe_program(program: Program) -> tuple[GraphNode, ...]:
    return tuple(
        _describe(node, graph, program.specs.get(node))
        for graph in reversed(list(program.graph.all_graphs()))
        for node in graph.nodes
    )


def _describe(node: torch.fx.Node, graph: Graph, spec: Any) -> GraphNode:
    computed = node.op == "call_function"
    arguments = [*map(repr, node.args), *(f"{key}={arg!r}" for key, arg in node.kwargs.items())]
    values = [leaf for leaf in tensors.leaves(node.meta.get("val")) if leaf is not None]
    subgraph = graph.subgraphs.get(node)
    stored_as = (spec and spec.target) or ""
    return GraphNode(
        name=graph.prefix + node.name,
        kind=node.op,
        target=stored_as or op_name(node.target),
        role=_ROLES.get(spec.kind, "constant") if spec else "",
        arguments=", ".join(arguments)[:_LONGEST_ARGUMENTS],
        inputs=tuple(graph.prefix + reads.name for reads in node.all_input_nodes),
        values=() if subgraph else tuple(map(tensors.info, values)),
        module=source.module_of(node) if computed else stored_as.rpartition(".")[0],
        location=source.location_of(node) if computed else None,
        subgraph=subgraph.prefix if subgraph else "",
    )
