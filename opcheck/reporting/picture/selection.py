"""Which part of a graph to draw, and which of its folds to open."""

import difflib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from opcheck.reporting.picture.outline import Fold, Outline, is_stored
from opcheck.reporting.summary import TROUBLE
from opcheck.results.records import GraphNode
from opcheck.support.errors import InputError

_READABLE_BOXES = 80
_MOST_BOXES_FOR_FAILURES = 200
DEFAULT_RADIUS = 2


class NotInGraphError(InputError):
    """The chosen module or node is not in this model."""


@dataclass(frozen=True, kw_only=True)
class Selection:
    """Which part of a graph to draw, and how far to unfold it."""

    depth: int | None = None
    module: str | None = None
    around: str | None = None
    radius: int | None = None
    parameters: bool = False

    def __post_init__(self) -> None:
        for name in ("depth", "radius"):
            value = getattr(self, name)
            if value is not None and (type(value) is not int or value < 1):
                raise InputError(f"The {name} must be a whole number from 1, not {value!r}.")
        for name, value in (("module", self.module), ("node", self.around)):
            if value is not None and not (isinstance(value, str) and value):
                raise InputError(f"Give the {name} to draw by its name, not as {value!r}.")
        if self.around and (self.module or self.depth):
            raise InputError("The neighbourhood of a node takes a radius, not a module or depth.")
        if self.radius and not self.around:
            raise InputError("A radius needs a node to draw around.")

    def apply(self, outline: Outline) -> tuple[Fold, set[Fold]]:
        """The part to draw, and its open folds."""
        if self.around:
            nodes = _neighbourhood(outline, self.around, self.radius or DEFAULT_RADIUS)
            root = outline.arrange(nodes, whole_subgraphs=False)
            return root, set(root.descendants())
        nodes = _inside(outline, self.module) if self.module else list(outline.by_name.values())
        root = outline.arrange(nodes)
        if self.depth is None:
            return root, worth_opening(root, outline)
        is_path = self.module and self.module not in outline.subgraphs
        depth = self.depth + (len(str(self.module).split(".")) if is_path else 0)
        return root, {fold for fold in root.descendants() if fold.depth < depth}


def worth_opening(root: Fold, outline: Outline) -> set[Fold]:
    """All of a small graph. Of a large one, the way to its failures, or else the top levels."""
    if len(root.nodes) <= _READABLE_BOXES:
        return set(root.descendants())
    return _ways_to_trouble(root, outline.marks) or _top_levels(root)


def _ways_to_trouble(root: Fold, marks: Mapping[str, str]) -> set[Fold]:
    troubled = [node.name for node in root.nodes if marks.get(node.name) in TROUBLE]
    ways: dict[str, list[Fold]] = {name: [] for name in troubled}
    for fold in root.descendants():
        for node in fold.nodes:
            if node.name in ways:
                ways[node.name].append(fold)

    opened: set[Fold] = set()
    boxes = len(root.children)
    for name in sorted(troubled, key=lambda name: TROUBLE.index(marks[name])):
        closed = [fold for fold in ways[name] if fold not in opened]
        if not opened or boxes + _growth(closed) <= _MOST_BOXES_FOR_FAILURES:
            boxes += _growth(closed)
            opened.update(closed)
    return opened


def _top_levels(root: Fold) -> set[Fold]:
    """Like folds open together or not at all, so that the layers of a stack look alike."""
    opened: set[Fold] = set()
    level, boxes = root.folds, len(root.children)
    while level:
        by_size: dict[int, list[Fold]] = {}
        for fold in level:
            by_size.setdefault(len(fold.nodes), []).append(fold)
        level = []
        for size in sorted(by_size, reverse=True):
            alike = by_size[size]
            if size <= _READABLE_BOXES / 2 or boxes + _growth(alike) > _READABLE_BOXES:
                break
            boxes += _growth(alike)
            opened.update(alike)
            level += [inner for fold in alike for inner in fold.folds]
    return opened


def _growth(folds: Sequence[Fold]) -> int:
    return sum(len(fold.children) - 1 for fold in folds)


def _inside(outline: Outline, module: str) -> list[GraphNode]:
    nodes = outline.by_name.values()
    if module in outline.subgraphs:
        return [node for node in nodes if node.name.startswith(f"{module}/")]
    inside = [n for n in nodes if f"{n.module}.".startswith(f"{module}.") and not is_stored(n)]
    if not inside:
        paths = {tuple(node.module.split(".")) for node in nodes if not is_stored(node)}
        known = {".".join(path[:end]) for path in paths for end in range(1, len(path) + 1)}
        raise _not_found("module or subgraph", module, {*known, *outline.subgraphs} - {""})
    return inside


def _neighbourhood(outline: Outline, centre: str, radius: int) -> list[GraphNode]:
    if centre not in outline.by_name:
        raise _not_found("node", centre, outline.by_name)
    near = {centre}
    for neighbours in (outline.sources, outline.users):
        frontier = {centre}
        for _ in range(min(radius, len(neighbours))):
            frontier = {each for name in frontier for each in neighbours[name]} - near
            near |= frontier
    return [node for name, node in outline.by_name.items() if name in near]


def _not_found(kind: str, name: str, known: Collection[str]) -> NotInGraphError:
    """A model has too many names to list them all."""
    ordered = sorted(known, key=lambda each: (len(each), each))
    ending = [each for each in ordered if each.endswith((f".{name}", f"/{name}"))]
    close = ending[:3] or difflib.get_close_matches(name, ordered)
    hint = f"Did you mean {' or '.join(map(repr, close))}?" if close else ""
    hint = hint or (f"It has, for instance, {', '.join(map(repr, ordered[:5]))}." if known else "")
    return NotInGraphError(f"The graph has no {kind} {name!r}. {hint}".strip())
