"""An exported program: its graph, its weights, and which inputs and outputs are the user's."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind

from opcheck.fx import tensors
from opcheck.fx.graph import Evaluate, Graph, Site, eager

_SIZE_QUERIES = ("aten.sym_size", "aten.sym_numel", "aten.sym_stride")
_FILLS = ("aten.new_ones", "aten.new_zeros", "aten.ones_like", "aten.zeros_like")
_FILLS_WITH_LAST_ARGUMENT = ("aten.new_full", "aten.full_like")


class Program:
    def __init__(self, exported: torch.export.ExportedProgram) -> None:
        self.exported = exported
        self.graph = Graph(exported.graph_module, returned=_named_outputs(exported))
        self.sites = self.graph.all_sites()
        signature = exported.graph_signature
        self.specs = dict(zip(self.graph.placeholders, signature.input_specs, strict=True))
        stored = {**exported.state_dict, **exported.constants}
        self.state: dict[torch.fx.Node, Any] = {
            node: stored.get(spec.target or "")
            for node, spec in self.specs.items()
            if spec.kind != InputKind.USER_INPUT
        }
        self.inputs = [node for node in self.specs if node not in self.state]
        """One placeholder for each leaf of the user's arguments."""
        self._returned = [
            (position, not isinstance(spec.arg, ConstantArgument))
            for position, spec in enumerate(signature.output_specs)
            if spec.kind == OutputKind.USER_OUTPUT
        ]
        self.outputs: list[torch.fx.Node] = [
            self.graph.outputs[position] for position, computed in self._returned if computed
        ]
        """One node for each output of the ONNX model."""

    @cached_property
    def has_weights(self) -> bool:
        return tensors.has_data(list(self.state.values()))

    def run(self, inputs: Sequence[Any], evaluate: Evaluate = eager) -> list[Any]:
        """The values of ``outputs``, for the leaves of the user's arguments."""
        given = {**self.state, **dict(zip(self.inputs, inputs, strict=True))}
        values = [given[node] for node in self.graph.placeholders]
        if self._writes_in_place:
            values = [v.clone() if isinstance(v, torch.Tensor) else v for v in values]
        outputs = self.graph.run(values, evaluate)
        return [outputs[position] for position, computed in self._returned if computed]

    def onnx_inputs(self, inputs: Sequence[Any]) -> list[Any]:
        """The leaves that the ONNX model takes: constants were baked in."""
        pairs = zip(self.inputs, inputs, strict=True)
        return [v for node, v in pairs if not isinstance(self.specs[node].arg, ConstantArgument)]

    def onnx_outputs(self, returned: Sequence[Any]) -> list[Any]:
        """Of the leaves that the module returned, those that the ONNX model returns too."""
        if len(returned) != len(self._returned):
            return [value for value in returned if isinstance(value, torch.Tensor)]
        return [v for v, (_, computed) in zip(returned, self._returned, strict=True) if computed]

    @cached_property
    def live(self) -> set[Site]:
        """Calls that some output depends on."""
        return self.sites_behind(self.outputs)

    def sites_behind_output(self, output: int | None) -> set[Site]:
        """Calls that this output depends on, or, for None, that any does."""
        return self.live if output is None else self.sites_behind(self.outputs[output : output + 1])

    def sites_behind(self, outputs: Sequence[torch.fx.Node]) -> set[Site]:
        return _sites_behind(self.graph, outputs)

    @cached_property
    def varying(self) -> set[torch.fx.Node]:
        """Nodes whose values, not just their sizes, may follow the values of the user's inputs."""
        varying: set[torch.fx.Node] = set()
        for graph in self.graph.all_graphs():
            starts = self.inputs if graph is self.graph else graph.placeholders
            varying |= graph.downstream(starts, _reads_values)
        return varying

    @cached_property
    def _writes_in_place(self) -> bool:
        schemas = (getattr(site.call.target, "_schema", None) for site in self.sites)
        return any(schema.is_mutable for schema in schemas if schema)


def _reads_values(node: torch.fx.Node) -> bool:
    op = str(node.target)
    if op.startswith(_FILLS_WITH_LAST_ARGUMENT):
        return isinstance(node.kwargs.get("fill_value", node.args[-1]), torch.fx.Node)
    return not op.startswith(_SIZE_QUERIES + _FILLS)


def _named_outputs(exported: torch.export.ExportedProgram) -> list[Any]:
    """The exporter returns the nodes that the signature names, whatever the graph returns."""
    nodes = {node.name: node for node in exported.graph.nodes}
    returned = tensors.leaves(exported.graph.output_node().args[0])
    specs = exported.graph_signature.output_specs
    return [nodes.get(spec.arg.name, node) for spec, node in zip(specs, returned, strict=True)]


def _sites_behind(graph: Graph, outputs: Sequence[Any]) -> set[Site]:
    nodes = graph.upstream(node for node in outputs if isinstance(node, torch.fx.Node))
    sites = {site for node, site in graph.sites.items() if node in nodes}
    inner = [_sites_behind(sub, sub.outputs) for site in sites for sub in site.subgraphs]
    return sites.union(*inner)
