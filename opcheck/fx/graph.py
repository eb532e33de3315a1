"""An FX graph as a list of calls that can be run one by one, subgraphs included."""

import hashlib
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.fx.node import map_arg

from opcheck.fx import control_flow, tensors
from opcheck.fx.call import Call
from opcheck.fx.same_noise import SameNoise, draws

_CPU = torch.device("cpu")


@dataclass(frozen=True, eq=False)
class Site:
    """A call at its place in a graph."""

    name: str
    node: torch.fx.Node
    call: Call
    sources: list[torch.fx.Node]

    @property
    def subgraphs(self) -> list["Graph"]:
        return subgraphs_of(self.call)


Evaluate = Callable[[Site, list[Any]], Any]
"""Gives a call's output for its inputs. ``eager`` is the plain one."""


def eager(site: Site, values: list[Any]) -> Any:
    return run_call(site.call, values)


class Graph:
    def __init__(
        self, module: torch.fx.GraphModule, prefix: str = "", returned: Any = None
    ) -> None:
        """``returned`` stands in for what the graph's output node returns."""
        self.module = module
        self.prefix = prefix
        self.nodes = list(module.graph.nodes)
        self.placeholders = [node for node in self.nodes if node.op == "placeholder"]
        self._returned = self.nodes[-1].args[0] if returned is None else returned
        self.outputs = tensors.leaves(self._returned)
        self.subgraphs: dict[torch.fx.Node, Graph] = {}
        self.sites: dict[torch.fx.Node, Site] = {}
        by_target: dict[str, Graph] = {}
        for node in self.nodes:
            if node.op == "get_attr" and isinstance(
                owned := self._attribute(node), torch.fx.GraphModule
            ):
                if node.target not in by_target:
                    by_target[node.target] = Graph(owned, f"{prefix}{node.target}/")
                self.subgraphs[node] = by_target[node.target]
            elif node.op == "call_function" and node.target is not operator.getitem:
                self.sites[node] = Site(prefix + node.name, node, *Call.of(node, self.subgraphs))

    def __repr__(self) -> str:
        # Part of a control-flow call's signature.
        return f"<subgraph {self._digest}>"

    def all_graphs(self) -> Iterator["Graph"]:
        """Inner graphs first, this one last."""
        for subgraph in dict.fromkeys(self.subgraphs.values()):
            yield from subgraph.all_graphs()
        yield self

    def all_sites(self) -> list[Site]:
        """In the order of the graph, each subgraph just before the call that runs it."""
        sites: list[Site] = []
        for site in self.sites.values():
            sites += [inner for graph in site.subgraphs for inner in graph.all_sites()]
            sites.append(site)
        return list(dict.fromkeys(sites))

    def run(self, inputs: Sequence[Any], evaluate: Evaluate = eager) -> Any:
        """The graph's output. Each activation is freed after its last use."""
        values = dict(zip(self.placeholders, inputs, strict=True))
        for node in self.nodes[:-1]:
            if site := self.sites.get(node):
                values[node] = evaluate(site, [values[source] for source in site.sources])
            elif node.op == "get_attr":
                values[node] = self._attribute(node)
            elif node.op == "call_function":
                values[node] = values[node.args[0]][node.args[1]]
            for finished in self._last_used_by.get(node, ()):
                del values[finished]
        return map_arg(self._returned, values.__getitem__)

    def downstream(
        self, starts: Iterable[torch.fx.Node], through: Callable[[torch.fx.Node], bool] = bool
    ) -> set[torch.fx.Node]:
        """The starts, and the nodes that depend on them by way of nodes that pass ``through``."""
        reached = set(starts)
        for node in self.nodes:
            if not reached.isdisjoint(node.all_input_nodes) and through(node):
                reached.add(node)
        return reached

    def upstream(
        self, ends: Iterable[torch.fx.Node], through: Callable[[torch.fx.Node], bool] = bool
    ) -> set[torch.fx.Node]:
        """The ends, and the nodes that they depend on by way of nodes that pass ``through``."""
        reached = set(ends)
        for node in reversed(self.nodes):
            if node in reached:
                reached.update(filter(through, node.all_input_nodes))
        return reached

    def site_of(self, node: torch.fx.Node) -> Site | None:
        """The call that computes a node's value. A ``getitem`` belongs to its producer."""
        while node.target is operator.getitem:
            node = node.all_input_nodes[0]
        return self.sites.get(node)

    def _attribute(self, node: torch.fx.Node) -> Any:
        return operator.attrgetter(str(node.target))(self.module)

    @cached_property
    def _digest(self) -> str:
        signatures = [site.call.signature for site in self.sites.values()]
        return hashlib.sha256(f"{self.module.graph}{signatures}".encode()).hexdigest()[:16]

    @cached_property
    def _last_used_by(self) -> dict[torch.fx.Node, list[torch.fx.Node]]:
        last_user = {
            source: node for node in self.nodes for source in [node, *node.all_input_nodes]
        }
        finished: dict[torch.fx.Node, list[torch.fx.Node]] = {}
        for source, node in last_user.items():
            if source not in self.outputs:
                finished.setdefault(node, []).append(source)
        return finished


def subgraphs_of(call: Call) -> list[Graph]:
    if not call.is_control_flow:
        return []
    return [leaf for leaf in tensors.leaves(call.args) if isinstance(leaf, Graph)]


def run_call(call: Call, values: Sequence[Any], evaluate: Evaluate = eager) -> Any:
    """Run the call in eager PyTorch, on the CPU where it can, leaving the inputs unchanged.

    On a GPU, TF32 would blur the reference, and a bad made-up index would poison the context.
    A random op gets the shared noise.
    """
    if _may_write_to_inputs(call):
        values = [value.clone() if isinstance(value, torch.Tensor) else value for value in values]
    try:
        return _run_on(_CPU, call, values, evaluate)
    except NotImplementedError:
        homes = [t.device for t in tensors.tensors_in(call.inputs) if t.device.type != "cpu"]
        if not homes or homes[0].type == "meta":
            raise
        return _run_on(homes[0], call, values, evaluate)


def _run_on(device: torch.device, call: Call, values: Sequence[Any], evaluate: Evaluate) -> Any:
    def place(argument: Any) -> Any:
        if isinstance(argument, Graph):
            return lambda *inputs: argument.run(inputs, evaluate)
        return device if isinstance(argument, torch.device) else argument

    placed = [value.to(device) if isinstance(value, torch.Tensor) else value for value in values]
    args, kwargs = call.map_arguments(place).bind(placed)
    if call.op == "aten.view.default":
        # Real strides may differ from the traced ones, which must not stop the walk.
        return args[0].reshape(args[1])
    if draws(call):
        with SameNoise():
            return call.target(*args, **kwargs)
    return control_flow.IMPLEMENTATIONS.get(call.op, call.target)(*args, **kwargs)


def _may_write_to_inputs(call: Call) -> bool:
    schema = getattr(call.target, "_schema", None)
    if schema is None or schema.is_mutable:
        # In-place ops occur only before functionalization, where the graph relies on them.
        return False
    # Norms update their running statistics without saying so in their schema.
    return any(argument.name == "running_mean" for argument in schema.arguments)
