"""The nodes between lined-up values, with the reference's module and lines for them."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile

import numpy as np

from opcheck.judge import limits
from opcheck.judge.nearness import error_against
from opcheck.locate.file.matching import Counterpart
from opcheck.locate.file.walk import Walk
from opcheck.models.trace import Entry, between
from opcheck.onnx_graph import narrow, op_kinds
from opcheck.onnx_graph.arrays import is_float
from opcheck.onnx_graph.file import Node
from opcheck.results.base import Location

_IDLE = op_kinds.MOVES | op_kinds.ROUNDINGS | op_kinds.SIZE_QUERIES


@dataclass(frozen=True)
class Stretch:
    """One node, or a few that cannot be told apart, and how near they come to the reference."""

    walk: Walk
    value: str
    match: Counterpart = field(compare=False)

    @cached_property
    def nodes(self) -> list[Node]:
        return self.walk.stretch(self.value)

    @cached_property
    def principal(self) -> Node:
        return principal_of(self.nodes, self.walk)

    @cached_property
    def ops(self) -> list[Entry]:
        """What the reference does instead."""
        known = {source.root for source in self.match.lineage.sources}
        return between(known, self.match.entry)

    @property
    def module(self) -> str:
        if len(layers := [op for op in self.ops if op.is_layer and op.reach]) == 1:
            return layers[0].module
        levels = zip(*(op.module.split(".") for op in self._computing), strict=False)
        return ".".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))

    @property
    def location(self) -> Location | None:
        layers = [op for op in self._computing if op.is_layer]
        return (layers if len(layers) == 1 else self._computing)[-1].location

    @property
    def locations(self) -> tuple[Location, ...]:
        # A mask or a position may follow from sizes alone.
        sized = [op for op in self.ops if not op.reach and not is_float(op.value)]
        found = (self.location, *(op.location for op in reversed([*sized, *self._computing])))
        return tuple(dict.fromkeys(filter(None, found)))

    @property
    def breaks_a_tie(self) -> bool:
        """Whether these are the very same top values, by other indices or in a free order."""
        node = self.walk.file.producers[self.value]
        if node.op_type != "TopK" or self.match.actual.shape != self.match.entry.value.shape:
            return False
        sides = [self.match.actual, self.match.entry.value]
        axis = node.raw.attributes.get_int("axis", -1)
        if self.value != node.outputs[0]:
            scores = self.walk.values.get(node.input(0))
            if scores is None or not self.walk.is_aligned([node.input(0)]):
                return False
            if max(int(np.abs(each).max(initial=0)) for each in sides) >= scores.shape[axis]:
                return False
            sides = [np.take_along_axis(scores, each, axis) for each in sides]
        if not node.raw.attributes.get_int("sorted", 1):
            sides = [np.sort(each, axis) for each in sides]
        return error_against(sides[0], sides[1], None) <= limits.LINED_UP

    @property
    def only_rounds(self) -> bool:
        return all(node.op_type in op_kinds.ROUNDINGS for node in self.nodes)

    @cached_property
    def maker(self) -> "Stretch":
        """Users know a cast or a quantization by the stretch whose output it rounds."""
        read = self.nodes[0].inputs[0] if self.only_rounds and self.match.lineage.kind else ""
        if read in self.walk.matches and read in self.walk.file.producers:
            return Stretch(self.walk, read, self.walk.matches[read]).maker
        return self

    @property
    def narrow_nodes(self) -> list[Node]:
        """The nodes that a converter must leave alone for this stretch not to round."""
        file, kind = self.walk.file, self.match.lineage.kind
        own = [node for node in self.nodes if node.op_type not in op_kinds.ROUNDINGS]
        own = [node for node in own if node.outputs[0] not in file.fixed]
        if kind in narrow.HALVES:
            return [node for node in own if self.walk.lineage_of(node.outputs[0]).reach]
        if own:
            return [self.principal]
        # A value is quantized for the sake of the node before it and of those after it.
        before = [file.producers.get(node.inputs[0]) for node in self.nodes[:1]]
        return [*filter(None, before), *file.readers.get(self.value, ())]

    @cached_property
    def _computing(self) -> list[Entry]:
        if self.match.pinned and not (root := self.match.entry.root).op:
            # An input that the file spoils is known by its first use.
            uses = (each for form in root.forms for each in form.readers if each.root is not root)
            if first := next(uses, None):
                return [first]
        varying = [op for op in self.ops if op.reach] or self.ops
        return [op for op in varying if op.root is op] or varying[-1:]


def stretches_of(walk: Walk) -> list[Stretch]:
    """In the order of the graph."""
    return [
        Stretch(walk, name, walk.matches[name])
        for node in walk.file.nodes
        for name in node.outputs
        if name in walk.matches
    ]


def inner_stretches(walk: Walk) -> list[Stretch]:
    """Those in the subgraphs of the walk's nodes, however deep."""
    return [stretch for inner in walk.with_inner()[1:] for stretch in stretches_of(inner)]


def principal_of(nodes: list[Node], walk: Walk) -> Node:
    """The node that a user would know the others by."""

    def weight(node: Node) -> tuple[bool, bool, bool, int]:
        varies = any(walk.lineage_of(name).reach for name in node.outputs)
        is_layer = op_kinds.is_product(node.op_type) or node.op_type == "Gather"
        return varies, varies and is_layer, node.op_type not in _IDLE, node.index

    return max(nodes, key=weight)
