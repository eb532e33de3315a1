"""A graph's nodes as a tree of the modules and subgraphs that can be folded."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from opcheck.reporting.summary import tally
from opcheck.results.records import GraphNode

_MOST_CHILDREN = 60
_STRETCH_LENGTH = 25
_DEEPEST_PATH = 32


@dataclass(frozen=True, eq=False)
class Fold:
    """Nodes that follow each other in the graph, so that folding them makes no cycle.

    A module that is called twice is two folds. A stretch is a piece of a fold that would
    otherwise have too many children to open.
    """

    kind: Literal["graph", "module", "subgraph", "stretch"]
    title: str
    depth: int
    children: Sequence["Fold | GraphNode"]

    @cached_property
    def nodes(self) -> list[GraphNode]:
        return [
            node
            for child in self.children
            for node in (child.nodes if isinstance(child, Fold) else [child])
        ]

    @cached_property
    def folds(self) -> list["Fold"]:
        return [child for child in self.children if isinstance(child, Fold)]

    def descendants(self) -> Iterator["Fold"]:
        for fold in self.folds:
            yield fold
            yield from fold.descendants()


def is_stored(node: GraphNode) -> bool:
    """A parameter, a buffer or a constant."""
    return node.role not in ("", "input")


class Outline:
    """A graph's nodes as a tree of modules, with their marks."""

    def __init__(self, graph: Sequence[GraphNode], marks: Mapping[str, str]) -> None:
        self.marks = marks
        self.by_name = {node.name: node for node in graph}
        self._members: dict[str, list[GraphNode]] = {}
        # The nodes of an ONNX file have slashes in their names, and no subgraphs.
        is_nested = any(node.subgraph for node in graph)
        for node in self.by_name.values():
            self._members.setdefault(_prefix(node) if is_nested else "", []).append(node)
        self.subgraphs = [prefix.removesuffix("/") for prefix in self._members if prefix]

        self.sources = {name: self._sources(node) for name, node in self.by_name.items()}
        self.users: dict[str, list[str]] = {name: [] for name in self.by_name}
        for name, sources in self.sources.items():
            for source in sources:
                if not self._stands_for_subgraph(self.by_name[name]):
                    self.users[source].append(name)

    def tally(self, fold: Fold) -> dict[str, int]:
        return tally(self.marks.get(node.name, "") for node in fold.nodes)

    def arrange(self, nodes: Sequence[GraphNode], *, whole_subgraphs: bool = True) -> Fold:
        """The nodes as a tree. Stored tensors are left out: a scene puts them by their readers."""
        unplaced = {node.subgraph for node in self.by_name.values()} if whole_subgraphs else set()
        unplaced &= self._members.keys() - {""}
        owned = tuple(node.subgraph for node in nodes if node.subgraph in unplaced)
        outermost = [node for node in nodes if not node.name.startswith(owned)]
        return Fold("graph", "", 0, self._children(outermost, 0, unplaced))

    def _sources(self, node: GraphNode) -> list[str]:
        """A subgraph is drawn in place of its get_attr node, so edges leave from its output."""
        known = [self.by_name[name] for name in node.inputs if name in self.by_name]
        sources = [
            self._members[each.subgraph][-1] if self._stands_for_subgraph(each) else each
            for each in known
        ]
        if node.subgraph and node.subgraph in self._members:
            sources.append(self._members[node.subgraph][-1])
        return list(dict.fromkeys(source.name for source in sources))

    def _stands_for_subgraph(self, node: GraphNode) -> bool:
        return node.kind == "get_attr" and bool(node.subgraph) and node.subgraph in self._members

    def _children(
        self, nodes: Sequence[GraphNode], depth: int, unplaced: set[str]
    ) -> list[Fold | GraphNode]:
        def path_to_child(node: GraphNode) -> list[str]:
            parts = self._module(node).split(".", _DEEPEST_PATH)
            return parts[: depth + 1] if parts[0] and len(parts) > depth else []

        children: list[Fold | GraphNode] = []
        computed = (node for node in nodes if not is_stored(node))
        for path, members in itertools.groupby(computed, path_to_child):
            if path:
                inner = self._children(list(members), depth + 1, unplaced)
                alone = len(inner) < 2
                children += inner if alone else [Fold("module", ".".join(path), len(path), inner)]
                continue
            for node in members:
                if node.subgraph in unplaced:
                    children.append(self._subgraph(node.subgraph, depth + 1, unplaced))
                if not self._stands_for_subgraph(node):
                    children.append(node)
        return _in_stretches(children, depth)

    def _subgraph(self, prefix: str, depth: int, unplaced: set[str]) -> Fold:
        unplaced.remove(prefix)
        children = self._children(self._members[prefix], 0, unplaced)
        return Fold("subgraph", prefix.removesuffix("/"), depth, children)

    def _module(self, node: GraphNode) -> str:
        """A subgraph belongs to the module that runs it."""
        users = (
            self.users[self._members[node.subgraph][-1].name]
            if self._stands_for_subgraph(node)
            else ()
        )
        return self.by_name[users[0]].module if users else node.module


def title_of(part: Fold | GraphNode) -> str:
    return part.title if isinstance(part, Fold) else part.name


def _prefix(node: GraphNode) -> str:
    return node.name[: node.name.rfind("/") + 1]


def _in_stretches(children: list[Fold | GraphNode], depth: int) -> list[Fold | GraphNode]:
    while len(children) > _MOST_CHILDREN:
        count = math.ceil(len(children) / _STRETCH_LENGTH)
        ends = [len(children) * index // count for index in range(count + 1)]
        pieces = [children[start:end] for start, end in itertools.pairwise(ends)]
        children = [Fold("stretch", _span(piece), depth, piece) for piece in pieces]
    return children


def _span(piece: Sequence[Fold | GraphNode]) -> str:
    first, last = title_of(piece[0]).split(" … ")[0], title_of(piece[-1]).split(" … ")[-1]
    return f"{first} … {last}"
