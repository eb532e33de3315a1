"""The branch that an If takes and the turns of a Loop or a Scan, each as a file that can run."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
import onnx_ir as ir

from opcheck.onnx_graph import op_kinds
from opcheck.onnx_graph.building import GraphBuilder, declare_like
from opcheck.onnx_graph.file import Node, OnnxFile, name_of, own_values, reads
from opcheck.runtimes.protocol import Array

_OPENED = ("If", "Loop", "Scan")
_IDLE = op_kinds.MOVES | {"Constant"}
_SCAN_LAYOUT = ("scan_input_axes", "scan_input_directions")
_bodies: WeakKeyDictionary[OnnxFile, dict[Node, dict[str, OnnxFile]]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Turn:
    """One run of a subgraph. All is by the names inside it."""

    file: OnnxFile
    outer: Mapping[str, str]
    """The inputs that are values of the graph round it, with their names there."""
    carried: Mapping[str, str]
    """Those that are outputs of the turn before."""
    own: Mapping[str, Array]
    """The others: a counter, or a slice of the outer value that ``sliced`` names."""
    sliced: Mapping[str, str]
    results: Mapping[str, str]
    """The outputs that are known to be the node's own, with their names outside."""


def bodies(file: OnnxFile, node: Node) -> dict[str, OnnxFile]:
    """By the name of the attribute. A branch that computes nothing is left out."""
    if node.op_type not in _OPENED:
        return {}
    known = _bodies.setdefault(file, {})
    if node not in known:
        known[node] = {
            name: _as_file(file, node, name, each.value)
            for name, each in node.raw.attributes.items()
            if each.type == ir.AttributeType.GRAPH
            if any(inner.op_type not in _IDLE for inner in each.value)
        }
    return known[node]


def all_nodes(file: OnnxFile) -> list[tuple[OnnxFile, Node]]:
    """Each with its own file. The nodes of a subgraph come before the node that holds them."""
    found: list[tuple[OnnxFile, Node]] = []
    for node in file.nodes:
        for body in bodies(file, node).values():
            found += (pair for pair in all_nodes(body) if pair[1].outputs[0] not in file.producers)
        found.append((file, node))
    return found


def run_turns(
    file: OnnxFile,
    node: Node,
    values: Mapping[str, Array],
    run: Callable[[Turn], Mapping[str, Array] | None],
    most: int,
) -> None:
    """``run`` gives the values of a turn, or None to stop."""

    def given(slot: int) -> Array | None:
        name = node.input(slot)
        return file.stored[name].numpy() if name in file.stored else values.get(name)

    opened, first = bodies(file, node), given(0)
    if node.op_type == "If":
        branch = None if first is None else opened.get("then_branch" if first else "else_branch")
        if branch:
            results = zip(branch.output_names, map(name_of, node.raw.outputs), strict=False)
            run(
                Turn(branch, {name: name for name in branch.input_names}, {}, {}, {}, dict(results))
            )
        return
    if not (body := opened.get("body")) or node.raw.attributes.keys() & _SCAN_LAYOUT:
        return
    names = [name_of(each) for each in node.raw.attributes["body"].as_graph().inputs]
    slots = {name: slot for slot, name in enumerate(names)}
    around = {name: name for name in body.input_names if name not in slots}
    is_loop = node.op_type == "Loop"
    scanned = names[len(names) - node.raw.attributes.get_int("num_scan_inputs", 0) :]
    states = names[1:] if is_loop else names[: len(names) - len(scanned)]
    sources = {name: given(slots[name]) for name in scanned}
    counts = [most, *(0 if each is None else len(each) for each in sources.values())]
    if is_loop and node.input(0):
        counts.append(0 if first is None else int(first.item()))
    goes_on = given(1) if is_loop and node.input(1) else np.array(True)
    outer = {name: node.input(slots[name]) for name in states if node.input(slots[name]) in values}
    own = {n: a for n in states if n not in outer and (a := given(slots[n])) is not None}
    carried: dict[str, str] = {}
    for count in range(min(counts)):
        if goes_on is None or not goes_on:
            return
        own |= {name: np.asarray(each[count]) for name, each in sources.items() if each is not None}
        own |= {names[0]: np.array(count), names[1]: np.array(True)} if is_loop else {}
        sliced = {name: node.input(slots[name]) for name in scanned}
        if (made := run(Turn(body, around | outer, carried, own, sliced, {}))) is None:
            return
        goes_on = made.get(body.output_names[0]) if is_loop and node.input(1) else goes_on
        outer, own, carried = {}, {}, dict(zip(states, body.output_names, strict=False))


def _as_file(file: OnnxFile, holder: Node, attribute: str, graph: ir.Graph) -> OnnxFile:
    """What is the same in every run is copied in. All else that it reads becomes an input."""
    built, own = GraphBuilder(), {name_of(value): value for value in own_values(graph)}
    read = [*(name for node in graph for name in reads(node)), *map(name_of, graph.outputs)]
    outer = [name for name in dict.fromkeys(read) if name not in own]
    fixed = file.behind(file.fixed.intersection(outer), lambda name: True)
    for name in (*outer, *(name for node in fixed for name in node.inputs)):
        if name in file.stored:
            built.store(name, file.stored[name])
    for node in fixed:
        built.copy(node.raw).name = node.name
    counts = Counter(node.name for node in file.model.graph.all_nodes())
    for index, raw in enumerate(graph):
        is_unique = raw.name and counts[raw.name] == 1
        label = f"{holder.name}/{attribute}/{raw.name or raw.op_type}#{index}"
        built.copy(raw).name = raw.name if is_unique else label
    for name, value in own.items():
        declare_like(built.value(name), value)
        if value.is_initializer() and value.const_value is not None:
            built.store(name, value.const_value)
    inputs = [*map(name_of, graph.inputs), *(name for name in outer if name not in file.fixed)]
    return OnnxFile(file.path, built.model(file.model, inputs, map(name_of, graph.outputs)), holder)
