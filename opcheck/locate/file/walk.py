"""What a walk through a file has found out about each of its values."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from opcheck.locate.file.matching import Counterpart, Lineage
from opcheck.models.trace import Entry, Trace
from opcheck.onnx_graph import op_kinds
from opcheck.onnx_graph.file import Node, OnnxFile
from opcheck.runtimes.protocol import Array, RuntimeFailure

_LONGEST_TAIL = 8


@dataclass(eq=False)
class Walk:
    """All by the name of the value. A value that could not be computed is in none of these."""

    file: OnnxFile
    trace: Trace
    deferred: set[str]
    values: dict[str, Array] = field(default_factory=dict)
    """What the readers are given: the reference's value, where there is a match."""
    matches: dict[str, Counterpart] = field(default_factory=dict)
    lineages: dict[str, Lineage] = field(default_factory=dict)
    claimed: Counter[Entry] = field(default_factory=Counter)
    """The roots that have a match."""
    rejections: dict[Node, RuntimeFailure] = field(default_factory=dict)
    ran_on: dict[Node, str] = field(default_factory=dict)
    """Where a node ran, if not on the device that was asked for."""
    beyond: dict[str, Array] = field(default_factory=dict)
    """In float32, the float16 values that do not fit."""
    origins: dict[str, frozenset[str]] = field(default_factory=dict)
    """For each of those, the values where the overflow began."""
    harmful: dict[str, frozenset[str]] = field(default_factory=dict)
    """The values that would fit, but come out wrong after an overflow; with its origins."""
    inner: dict[Node, list["Walk"]] = field(default_factory=dict)
    """For a node with subgraphs: the branch that it took, or its first turns."""

    def with_inner(self) -> list["Walk"]:
        turns = (turn for each in self.inner.values() for turn in each)
        return [self, *(walk for turn in turns for walk in turn.with_inner())]

    def take(self, name: str, other: "Walk", theirs: str) -> None:
        """A value of another walk becomes an input of this one."""
        if theirs in other.values:
            self.values[name], self.lineages[name] = other.values[theirs], other.lineage_of(theirs)
        if theirs in other.matches:
            self.accept(name, other.matches[theirs])

    def accept(self, name: str, match: Counterpart) -> None:
        self.matches[name] = match
        self.claimed[match.entry.root] += 1

    def lineage_of(self, name: str) -> Lineage:
        if match := self.matches.get(name):
            return Lineage.starting_at(match.entry, match.lineage.reach, self.values[name])
        return self.lineages.get(name, Lineage())

    def is_aligned(self, names: Iterable[str]) -> bool:
        return not any(self.lineage_of(name).computes for name in names if name in self.lineages)

    def is_adrift(self, nodes: Iterable[Node]) -> bool:
        """Whether they read a value from outside their subgraph that may be wrong itself."""
        read = {name for node in nodes for name in node.inputs if name not in self.file.producers}
        return not self.is_aligned(name for name in read if self.lineage_of(name).reach)

    def stretch(self, name: str) -> list[Node]:
        """The nodes that compute the value from those that were lined up before."""

        def follow(read: str) -> bool:
            return read not in self.matches

        nodes = self.file.behind([name], follow)
        if not any(node.op_type in op_kinds.SIZE_QUERIES for node in nodes):
            return nodes
        needed, kept = {name}, []
        for node in reversed(nodes):
            if needed.intersection(node.outputs):
                kept.append(node)
                needed.update(() if node.op_type in op_kinds.SIZE_QUERIES else node.inputs)
        return kept[::-1]

    def tail(self, name: str) -> list[Node]:
        """The nodes that give the value a bias or a scale, if nothing else reads it."""
        file, tail = self.file, list[Node]()
        value = name
        while len(readers := file.readers.get(value, [])) == 1 and len(tail) < _LONGEST_TAIL:
            node = readers[0]
            idle = node.op_type in op_kinds.ROUNDINGS | op_kinds.RESHAPES
            others = [each for each in node.inputs if each != value and each not in file.fixed]
            if others or not (idle or node.op_type in op_kinds.ARITHMETIC):
                break
            tail.append(node)
            value = node.outputs[0]
        while tail and tail[-1].op_type not in op_kinds.ARITHMETIC:
            tail.pop()
        return tail

    def forget_from(self, position: int) -> None:
        for node in self.file.nodes[position:]:
            self.rejections.pop(node, None)
            for name in node.outputs:
                if match := self.matches.get(name):
                    self.claimed -= Counter([match.entry.root])
                for found in (self.values, self.matches, self.lineages, self.beyond):
                    found.pop(name, None)
                self.origins.pop(name, None)
                self.harmful.pop(name, None)
