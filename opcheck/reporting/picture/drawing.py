"""A picture of one model's graph, and its way to a file."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from opcheck.reporting import summary
from opcheck.reporting.headlines import conclusion, coverage_sentence
from opcheck.reporting.picture import dot, engine, labels
from opcheck.reporting.picture.outline import Outline, is_stored, title_of
from opcheck.reporting.picture.scene import Pointer, Scene
from opcheck.reporting.picture.selection import Selection
from opcheck.results.records import GraphNode, Run
from opcheck.support.errors import InputError
from opcheck.support.files import require_writable, write_atomically

_SUFFIXES = (".svg", ".png", ".pdf", ".dot")
# A larger picture is scaled down: viewers refuse a PDF above 200 inches, and a PNG fills memory.
_LARGEST_INCHES = 190
_MOST_CAPTIONED_RUNS = 4


@dataclass(frozen=True)
class Figure:
    """What there is to draw."""

    title: str
    graph: Sequence[GraphNode]
    marks: Mapping[str, str] = field(default_factory=dict)
    notes: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Further lines for the nodes, by name."""
    caption: Sequence[str] = ()

    @classmethod
    def of(cls, runs: Sequence[Run]) -> "Figure":
        """One model, with each node's gravest verdict on any runtime."""
        graph = next((run.graph for run in runs if run.graph), ())
        caption = [
            f"On {run.runtime}: {conclusion(run)} {coverage_sentence(run)}"
            for run in runs[:_MOST_CAPTIONED_RUNS]
        ]
        if not graph:
            caption.append("There is no graph to draw.")
        title = runs[0].model if runs else ""
        return cls(title, graph, summary.node_marks(runs), caption=caption)


class Drawing:
    """A picture of a graph. It shows itself in a notebook."""

    def __init__(self, figure: Figure, selection: Selection) -> None:
        self._figure = figure
        self._selection = selection if figure.graph else Selection()
        self._outline = Outline(figure.graph, figure.marks)
        root, opened = self._selection.apply(self._outline)
        self._scene = Scene(self._outline, root, opened, parameters=selection.parameters)
        centre = self._outline.by_name.get(selection.around or "")
        if centre and is_stored(centre):
            self._scene.add_stored(centre)

    @cached_property
    def subgraphs(self) -> Mapping[str, "Drawing"]:
        """A picture for each subgraph, by its name."""
        parameters = self._selection.parameters
        return {
            name: Drawing(self._figure, Selection(module=name, parameters=parameters))
            for name in self._outline.subgraphs
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the picture in the format that the suffix names: svg, png, pdf or dot."""
        file = Path(path)
        require_picture_path(file)
        write_atomically(file, self._encode(file.suffix.lower().removeprefix(".")))

    def _repr_svg_(self) -> str:
        return self._encode("svg").decode()

    def __repr__(self) -> str:
        return f"<Drawing of {self._figure.title!r} with {len(self._scene.boxes)} boxes>"

    def _encode(self, file_format: str) -> bytes:
        figure, scene = self._figure, self._scene
        part = self._selection.module or self._selection.around
        title = f"{figure.title}: {part}" if part else figure.title
        limit = {"size": _LARGEST_INCHES} if file_format in ("png", "pdf") else {}
        source = dot.source(
            scene,
            ids=_readable_ids(scene),
            boxes=[labels.box_style(box, self._outline, figure.notes) for box in scene.boxes],
            frame_style=labels.frame_style,
            defaults={
                "graph": {**labels.caption_style(title, figure.caption), **limit},
                **labels.DEFAULTS,
            },
        )
        if file_format == "dot":
            return source.encode()
        try:
            return engine.render([source], file_format)[0]
        except engine.LayoutError as error:
            raise InputError(
                f"{error} The picture has {len(scene.boxes):,} boxes: choose a smaller depth, a"
                " module or the neighbourhood of a node, or write a .dot file."
            ) from error


def require_picture_path(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise InputError(f"Cannot write {path}: a picture's name ends in {', '.join(_SUFFIXES)}.")
    require_writable(path)


def _readable_ids(scene: Scene) -> list[str]:
    """For people who edit the DOT file, and for the tips that an SVG viewer shows."""
    ids: dict[str, None] = {}
    for index, box in enumerate(scene.boxes):
        title = box.direction if isinstance(box, Pointer) else title_of(box)
        plain = re.sub(r"[^\w./]+", "_", title[:200], flags=re.ASCII)
        ids[plain if plain and plain not in ids else f"{plain} {index}"] = None
    return list(ids)
