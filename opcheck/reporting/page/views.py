"""The views of a graph that the page can show: the overview, and the inside of each folded box.

Graphviz only places the boxes, and the page's script draws them. Boxes have fixed sizes, so the
layers of a stack share one layout, and none of the user's text reaches Graphviz.
"""

import json
from collections.abc import Mapping
from typing import Any

from opcheck.reporting import summary
from opcheck.reporting.picture import dot, engine
from opcheck.reporting.picture.outline import Fold, Outline
from opcheck.reporting.picture.scene import Box, Frame, Pointer, Scene
from opcheck.reporting.picture.selection import Selection, worth_opening
from opcheck.reporting.summary import counted

_POINTS_PER_INCH = 72
_BOX = {"width": 3.1, "height": 0.64}
_POINTER = {"width": 2.3, "height": 0.28}
_DEFAULTS: Mapping[str, dot.Attributes] = {
    "node": {"shape": "box", "fixedsize": "true", "label": ""},
    "edge": {"arrowhead": "none"},
}
# The label only reserves room for the frame's title.
_FRAME = {"label": ".", "fontsize": 10, "margin": 10}


class Views:
    """Gathers the views of all runs, so that one call of Graphviz lays them out."""

    def __init__(self) -> None:
        self._sources: dict[str, int] = {}

    def of(self, outline: Outline, numbers: Mapping[str, int]) -> list[dict[str, Any]]:
        """The overview first. ``numbers`` are the nodes' places in the page's data."""
        root, opened = Selection().apply(outline)
        waiting: list[tuple[Fold, int | None]] = [(root, None)]
        views: list[dict[str, Any]] = []
        for fold, parent in waiting:
            scene = Scene(outline, fold, worth_opening(fold, outline) if views else opened)
            boxes = [_box(box, outline, numbers) for box in scene.boxes]
            frames = list(dot.frames_of(scene.frame))
            for frame in (scene.frame, *frames):
                for number in frame.boxes:
                    if isinstance(box := scene.boxes[number], Fold):
                        boxes[number].update(view=len(waiting), label=_label(box, frame))
                        waiting.append((box, len(views)))
            view = {
                "title": fold.title,
                "parent": parent,
                "layout": self._layout_number(scene),
                "boxes": boxes,
                "frames": [_label(frame.fold, frame.outer) for frame in frames],
            }
            views.append(view)
        return views

    def layouts(self) -> list[dict[str, Any]]:
        """Raises ``LayoutError``."""
        return [_layout(json.loads(each)) for each in engine.render(list(self._sources), "json0")]

    def _layout_number(self, scene: Scene) -> int:
        source = dot.source(
            scene,
            ids=list(map(str, range(len(scene.boxes)))),
            boxes=[_POINTER if isinstance(box, Pointer) else _BOX for box in scene.boxes],
            frame_style=lambda frame: _FRAME,
            defaults=_DEFAULTS,
        )
        return self._sources.setdefault(source, len(self._sources))


def _label(fold: Fold, frame: Frame | None) -> str:
    """Without what the frame round it says already, unless only an index would be left."""
    said = f"{frame.fold.title}." if frame else ""
    if fold.kind != "module" or not fold.title.startswith(said):
        return fold.title
    label = fold.title.removeprefix(said)
    return f"{said.split('.')[-2]}.{label}" if said and label[:1].isdigit() else label


def _box(box: Box, outline: Outline, numbers: Mapping[str, int]) -> dict[str, Any]:
    if isinstance(box, Pointer):
        return {"pointer": str(box), "node": numbers[box.node]}
    if not isinstance(box, Fold):
        return {"node": numbers[box.name]}
    counts = outline.tally(box)
    words = summary.in_words(counts) or counted(len(box.nodes), "node")
    return {"title": box.title, "mark": summary.gravest(counts), "summary": words}


def _layout(placed: dict[str, Any]) -> dict[str, Any]:
    """Rectangles as left, top, width and height, and arrows as the points of their curves."""
    _, _, width, height = _numbers(placed["bb"])
    boxes, frames = {}, {}
    for part in placed.get("objects", ()):
        if part["name"].startswith("cluster_"):
            left, bottom, right, top = _numbers(part["bb"])
            number = int(part["name"].removeprefix("cluster_"))
            frames[number] = [left, height - top, right - left, top - bottom]
        else:
            x, y = _numbers(part["pos"])
            wide, high = (round(float(part[k]) * _POINTS_PER_INCH) for k in ("width", "height"))
            boxes[int(part["name"])] = [x - wide // 2, height - y - high // 2, wide, high]
    curves = (
        map(_numbers, edge["pos"].split()) for edge in placed.get("edges", ()) if "pos" in edge
    )
    return {
        "size": [width, height],
        "boxes": [boxes[number] for number in sorted(boxes)],
        "frames": [frames[number] for number in sorted(frames)],
        "arrows": [[value for x, y in curve for value in (x, height - y)] for curve in curves],
    }


def _numbers(text: str) -> list[int]:
    return [round(float(number)) for number in text.split(",")]
