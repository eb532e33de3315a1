"""The boxes, frames and arrows that one view of a graph shows."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from opcheck.reporting.picture.outline import Fold, Outline, is_stored, title_of
from opcheck.results.records import GraphNode

# Graphviz adds a hidden node for each rank that an arrow crosses. With a mask that every layer
# reads, those make the layout take minutes, and bury the picture under parallel lines.
_LONGEST_ARROW = 40
_LONGEST_ARROW_FROM_HUB = 3
_HUB_USERS = 6


@dataclass(frozen=True)
class Pointer:
    """Stands for nodes that are outside the view, or too far away for an arrow."""

    direction: Literal["from", "to"]
    names: Sequence[str]
    node: str
    """The first of those nodes."""

    def __str__(self) -> str:
        more = f" and {len(self.names) - 2} more" if len(self.names) > 2 else ""
        return f"{self.direction} {', '.join(self.names[:2])}{more}"


Box = GraphNode | Fold | Pointer


@dataclass(eq=False)
class Frame:
    """An open fold."""

    fold: Fold
    outer: "Frame | None" = None
    boxes: list[int] = field(default_factory=list)
    frames: list["Frame"] = field(default_factory=list)

    def outwards(self) -> Iterator["Frame"]:
        yield self
        if self.outer:
            yield from self.outer.outwards()


class Scene:
    """The boxes, frames and arrows of one view."""

    def __init__(
        self, outline: Outline, root: Fold, opened: Collection[Fold], *, parameters: bool = False
    ) -> None:
        self.boxes: list[Box] = []
        self.arrows: list[tuple[int, int]] = []
        self.frame = Frame(root)
        self._outline = outline
        self._frames: list[Frame] = []
        self._box_of: dict[str, int] = {}
        self._place(root, self.frame, opened)
        self._join_inner_boxes()
        self._point_outside(root)
        if parameters:
            self._add_stored(root)

    def add_stored(self, node: GraphNode) -> None:
        """Show a parameter, buffer or constant by its first reader."""
        if node.name not in self._box_of:
            users = [self._box_of[u] for u in self._outline.users[node.name] if u in self._box_of]
            box = self._box_of[node.name] = self._add(
                node, self._frames[users[0]] if users else self.frame
            )
            self.arrows += [(box, user) for user in dict.fromkeys(users)]

    def _add(self, box: Box, frame: Frame) -> int:
        frame.boxes.append(len(self.boxes))
        self.boxes.append(box)
        self._frames.append(frame)
        return frame.boxes[-1]

    def _frame_above(self, box: int) -> Frame:
        """The one that also holds the box before. An inner one would grow into the ranks of its
        neighbour and be pushed aside, which turns a stack of layers into a staircase."""
        before = list(self._frames[box - 1].outwards()) if box else [self.frame]
        return next(frame for frame in self._frames[box].outwards() if frame in before)

    def _place(self, fold: Fold, frame: Frame, opened: Collection[Fold]) -> None:
        for child in fold.children:
            if not isinstance(child, Fold):
                self._box_of[child.name] = self._add(child, frame)
            elif child not in opened:
                names = (node.name for node in child.nodes)
                self._box_of.update(dict.fromkeys(names, self._add(child, frame)))
            elif child.kind == "stretch":
                self._place(child, frame, opened)
            else:
                frame.frames.append(Frame(child, frame))
                self._place(child, frame.frames[-1], opened)

    def _join_inner_boxes(self) -> None:
        # Boxes are in the graph's order, so a source's rank is known before its users need it.
        ranks = [0] * len(self.boxes)
        users: dict[int, dict[int, str]] = {}
        for name, box in self._box_of.items():
            for source in self._outline.sources[name]:
                if (start := self._box_of.get(source, box)) != box:
                    users.setdefault(start, {}).setdefault(box, source)
                    ranks[box] = max(ranks[box], ranks[start] + 1)

        far: dict[int, list[tuple[int, str]]] = {}
        for start, ends in users.items():
            longest = _LONGEST_ARROW_FROM_HUB if len(ends) >= _HUB_USERS else _LONGEST_ARROW
            nearest = min(ranks[end] for end in ends)
            for end, source in ends.items():
                if ranks[end] - nearest < longest:
                    self.arrows.append((start, end))
                else:
                    far.setdefault(end, []).append((start, source))
        for end, starts in far.items():
            boxes = [self.boxes[start] for start, _ in starts]
            names = [
                title_of(box).rpartition(".")[2] for box in boxes if not isinstance(box, Pointer)
            ]
            pointer = self._add(Pointer("from", names, starts[0][1]), self._frame_above(end))
            self.arrows.append((pointer, end))

    def _point_outside(self, root: Fold) -> None:
        outline = self._outline
        before: dict[int, dict[str, None]] = {}
        after: dict[int, dict[str, None]] = {}
        for node in root.nodes:
            for found, neighbours in ((before, outline.sources), (after, outline.users)):
                for name in neighbours[node.name]:
                    if name not in self._box_of and not is_stored(outline.by_name[name]):
                        found.setdefault(self._box_of[node.name], {})[name] = None
        shared: dict[tuple[str, ...], int] = {}
        for box, names in before.items():
            if (key := tuple(names)) not in shared:
                shared[key] = self._add(Pointer("from", key, key[0]), self._frame_above(box))
            self.arrows.append((shared[key], box))
        for box, names in after.items():
            key = tuple(names)
            self.arrows.append((box, self._add(Pointer("to", key, key[0]), self._frames[box])))

    def _add_stored(self, root: Fold) -> None:
        """Those that a visible node reads and, in a view of everything, those that none does."""
        outline = self._outline
        visible = {box.name for box in self.boxes if isinstance(box, GraphNode)}
        whole = any(node.kind == "output" and "/" not in node.name for node in root.nodes)
        for name, node in outline.by_name.items():
            users = outline.users[name]
            if is_stored(node) and (not visible.isdisjoint(users) or (whole and not users)):
                self.add_stored(node)
