"""A graph as plain data, so that a log can be drawn without torch."""

import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.export.graph_signature import InputKind
from torch.fx.passes.shape_prop import TensorMetadata

from opcheck.exporter.private import pytree
from opcheck.fx import source, tensors
from opcheck.fx.call import op_name
from opcheck.fx.program import Program
from opcheck.results.records import GraphNode, ValueInfo

_ROLES = {
    InputKind.USER_INPUT: "input",
    InputKind.PARAMETER: "parameter",
    InputKind.BUFFER: "buffer",
}
_LONGEST_ARGUMENTS = 200


@dataclass(frozen=True)
class Described:
    """A node's plain data, and the live objects that it was read from."""

    node: GraphNode
    values: list[Any]
    attribute: Any
    """What a get_attr node reads, or a call_module node calls."""


def describe_program(program: Program) -> tuple[GraphNode, ...]:
    return tuple(each.node for each in describe(program.exported))


def describe(graph: torch.export.ExportedProgram | torch.fx.GraphModule) -> Iterator[Described]:
    """The nodes of the main graph, then those of each subgraph."""
    if isinstance(graph, torch.fx.GraphModule):
        return _describe_graph(graph, "", {}, exported=False)
    placeholders = [node.name for node in graph.graph.nodes if node.op == "placeholder"]
    specs = dict(zip(placeholders, graph.graph_signature.input_specs, strict=True))
    return _describe_graph(graph.graph_module, "", specs, exported=True)


def value_info(value: Any) -> ValueInfo:
    if isinstance(value, TensorMetadata):
        shape, stride = (
            tuple(size if isinstance(size, int) else str(size) for size in sizes)
            for sizes in (value.shape, value.stride or ())
        )
        return ValueInfo(tensors.dtype_name(value.dtype), shape, stride)
    return tensors.info(value)


def _describe_graph(
    module: torch.fx.GraphModule, prefix: str, specs: Mapping[str, Any], exported: bool
) -> Iterator[Described]:
    subgraphs: dict[str, torch.fx.GraphModule] = {}
    for node in module.graph.nodes:
        named = node.op in ("get_attr", "call_module")
        attribute = operator.attrgetter(node.target)(module) if named else None
        subgraph = f"{prefix}{node.target}/" if isinstance(attribute, torch.fx.GraphModule) else ""
        if isinstance(attribute, torch.fx.GraphModule):
            subgraphs[subgraph] = attribute
        values = [] if subgraph and node.op == "get_attr" else _values(node, attribute)
        spec = specs.get(node.name)
        stored_as = (spec and spec.target) or ""
        arguments = [*map(repr, node.args), *(f"{k}={arg!r}" for k, arg in node.kwargs.items())]
        computed = node.op.startswith("call")
        # Only in an exported graph does a node without a stack belong where its reader does.
        has_line = computed and (exported or bool(node.meta.get("stack_trace")))
        described = GraphNode(
            name=prefix + node.name,
            kind=node.op,
            target=stored_as or op_name(node.target),
            role=_ROLES.get(spec.kind, "constant") if spec else _role(node, module, attribute),
            arguments=", ".join(arguments)[:_LONGEST_ARGUMENTS],
            inputs=tuple(prefix + reads.name for reads in node.all_input_nodes),
            values=tuple(map(value_info, values)),
            module=_module(node, exported) if computed else stored_as.rpartition(".")[0],
            location=source.location_of(node) if has_line else None,
            subgraph=subgraph,
        )
        yield Described(described, values, attribute)
    for inner_prefix, inner in subgraphs.items():
        yield from _describe_graph(inner, inner_prefix, {}, exported)


def _values(node: torch.fx.Node, attribute: Any) -> list[Any]:
    """From torch.export or make_fx, from torch.compile, or from shape propagation."""
    if isinstance(attribute, torch.Tensor):
        return [attribute]
    recorded = (node.meta.get(key) for key in ("val", "example_value", "tensor_meta"))
    value = next((each for each in recorded if each is not None), None)
    leaves = pytree.tree_leaves(value, is_leaf=lambda each: isinstance(each, TensorMetadata))
    return [leaf for leaf in leaves if leaf is not None]


def _role(node: torch.fx.Node, module: torch.nn.Module, attribute: Any) -> str:
    if not isinstance(attribute, torch.Tensor):
        return ""
    if isinstance(attribute, torch.nn.Parameter):
        return "parameter"
    owner, _, name = str(node.target).rpartition(".")
    buffers = dict(module.get_submodule(owner).named_buffers(recurse=False))
    return "buffer" if name in buffers else "constant"


def _module(node: torch.fx.Node, exported: bool) -> str:
    if node.op == "call_module":
        return str(node.target)
    return source.module_of(node) if exported or node.meta.get("nn_module_stack") else ""
