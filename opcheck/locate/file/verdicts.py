"""One result for each stretch of a file, and the file's graph as plain data."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from opcheck.judge import limits
from opcheck.locate.file.faults import Fault, is_choice, is_random
from opcheck.locate.file.stretches import Stretch, inner_stretches
from opcheck.locate.file.walk import Walk
from opcheck.onnx_graph import op_kinds, provenance, subgraphs
from opcheck.onnx_graph.file import Node, OnnxFile, name_of
from opcheck.results import messages, rules
from opcheck.results.base import Location
from opcheck.results.records import GraphNode, Result, ValueInfo

_LONGEST_ARGUMENTS = 200


def node_results(
    file: OnnxFile,
    stretches: Sequence[Stretch],
    faults: Sequence[Fault],
    origin: Location | None,
    unchecked: rules.Rule = rules.NOT_LINED_UP,
    ran_on: Mapping[Node, str] = {},
) -> list[Result]:
    """In the graph's order. A node belongs to its fault, else to the first stretch that has it."""
    results: list[tuple[tuple[int, ...], Result]] = []
    taken: set[Node] = set()
    inner = inner_stretches(stretches[0].walk) if stretches else []

    def names(nodes: Sequence[Node], principal: Node) -> dict[str, Any]:
        taken.update(nodes)
        return {
            "node": principal.name,
            "op": principal.op,
            "onnx_nodes": tuple(node.name for node in nodes),
            "onnx_ops": tuple(node.op_type for node in nodes),
            "ran_on": next(filter(None, map(ran_on.get, nodes)), ""),
        }

    for principal in dict.fromkeys(fault.principal for fault in faults):
        own = [fault for fault in faults if fault.principal is principal]
        fields = names(list(dict.fromkeys(n for fault in own for n in fault.nodes)), principal)
        fields |= {"module": own[0].module, "location": own[0].location or origin}
        fields |= {"onnx": "\n".join(map(_as_text, own[0].nodes))}
        findings = [fault.finding for fault in own]
        result = messages.failed(findings, "node", compared_on=(findings[0].probe,), **fields)
        results.append((principal.place, result))
    for stretch, nodes in _merged([*stretches, *inner]):
        if nodes := [node for node in nodes if node not in taken]:
            principal = stretch.principal if stretch.principal in nodes else nodes[-1]
            fields = {"module": stretch.module, "location": stretch.location or origin}
            results.append((principal.place, _quiet(stretch, **names(nodes, principal), **fields)))
    opened = {stretch.principal.holder for stretch in inner}
    # A loop that could not be opened was compared as a whole, and all of its body with it.
    whole = {node for node in taken if node.op_type != "If" and node not in opened}
    for graph, node in subgraphs.all_nodes(file):
        if node not in taken and node.holder not in whole and _has_values_that_count(graph, node):
            fields = {"module": provenance.module_of(node), "location": origin}
            bypass = messages.bypassed(unchecked, "node", **names([node], node), **fields)
            results.append((node.place, bypass))
    return [result for _, result in sorted(results, key=lambda pair: pair[0])]


def _has_values_that_count(graph: OnnxFile, node: Node) -> bool:
    """Not a constant, nor a node that is there for its shape, as in a broadcast of indices."""
    readers = {each.op_type for name in node.outputs for each in graph.readers.get(name, ())}
    is_read = not readers <= op_kinds.SIZE_QUERIES or set(node.outputs) & {*graph.output_names}
    return bool(is_read) and not graph.fixed.issuperset(node.outputs)


def graph_of(file: OnnxFile, walk: Walk | None, results: Sequence[Result]) -> tuple[GraphNode, ...]:
    homes = {name: result for result in results for name in result.onnx_nodes}
    nodes = subgraphs.all_nodes(file)
    walks = {each.file: each for each in reversed(walk.with_inner())} if walk else {}
    makers = {name: node.name for _, node in nodes for name in node.outputs}
    taken = {node.name for _, node in nodes}
    makers |= {name: f"{name} (input)" if name in taken else name for name in file.input_names}

    def infos(names: Sequence[str], own: OnnxFile = file) -> tuple[ValueInfo, ...]:
        values = walks[own].values if own in walks else {}
        return tuple(ValueInfo(values[n].dtype.name, values[n].shape) for n in names if n in values)

    def sources(names: Sequence[str], own: OnnxFile = file) -> tuple[str, ...]:
        # Two branches may use one name.
        found = (own.producers[n].name if n in own.producers else makers.get(n) for n in names)
        return tuple(dict.fromkeys(filter(None, found)))

    graph = [
        GraphNode(
            name=makers[name],
            kind="placeholder",
            target=name,
            role="input",
            values=infos([name]),
        )
        for name in file.input_names
    ]
    for own, node in nodes:
        home, bodies = homes.get(node.name), subgraphs.bodies(own, node).values()
        results_inside = (name for body in bodies for name in sources(body.output_names, body))
        described = GraphNode(
            name=node.name,
            kind="call_function",
            target=node.op,
            arguments=_arguments(node)[:_LONGEST_ARGUMENTS],
            inputs=tuple(dict.fromkeys([*sources(node.inputs, own), *results_inside])),
            values=infos(node.outputs, own),
            module=home.module if home else "",
            location=home.location if home else None,
        )
        graph.append(described)
    returned = file.output_names
    name = "output" if "output" not in makers.values() else "outputs of the file"
    return (*graph, GraphNode(name=name, kind="output", target="output", inputs=sources(returned)))


def _merged(stretches: Sequence[Stretch]) -> Iterator[tuple[Stretch, list[Node]]]:
    """Casts and quantization go with the node whose output they round."""
    groups: dict[Stretch, list[Node]] = {}
    for stretch in stretches:
        groups.setdefault(stretch.maker, []).extend(stretch.nodes)
    return iter(groups.items())


def _quiet(stretch: Stretch, **fields: Any) -> Result:
    match = stretch.match
    if match.pinned and is_random(stretch):
        return messages.bypassed(rules.RANDOM, "node", **fields)
    if (
        match.pinned
        and match.error > limits.CLOSE_STRETCH
        and (is_choice(stretch) or not match.lineage.kind)
    ):
        rule = rules.ILL_CONDITIONED if is_choice(stretch) else rules.NOT_LINED_UP
        return messages.bypassed(rule, "node", **fields)
    rounds = match.lineage.kind and match.error > limits.CLOSE_STRETCH
    detail = f"In {match.lineage.kind}, it is {match.error:.1%} off." if rounds else ""
    return messages.passed(rules.NODE_PASS, "node", detail, compared_on=("example",), **fields)


def _arguments(node: Node) -> str:
    plain = (each for each in node.raw.attributes.values() if each.type != ir.AttributeType.GRAPH)
    return ", ".join([*map(name_of, node.raw.inputs), *(f"{a.name} = {a.value!r}" for a in plain)])


def _as_text(node: Node) -> str:
    return f"{', '.join(node.outputs)} = {node.op_type}({_arguments(node)[:_LONGEST_ARGUMENTS]})"
