"""A scene in Graphviz's language. The caller says what each box and frame looks like."""

import html
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence

from opcheck.reporting.picture.scene import Frame, Scene

Attributes = Mapping[str, object]

_NOT_IN_XML = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
_LAYOUT = {"nodesep": 0.3, "ranksep": 0.3, "newrank": "true"}
# Stops the search for fewer crossings and straighter arrows early.
_QUICK_LAYOUT = {"nslimit": 2, "nslimit1": 2, "mclimit": 0.3}
_MOST_BOXES_FOR_BEST_LAYOUT = 300


class Markup(str):
    """An HTML-like label. Users' text goes in through ``escaped``, and nowhere else."""


def escaped(text: str) -> str:
    # Even in an HTML-like label, Graphviz replaces \N, \G and the like.
    return html.escape(_NOT_IN_XML.sub(" ", text), quote=False).replace("\\", "\\\\")


def source(
    scene: Scene,
    *,
    ids: Sequence[str],
    boxes: Sequence[Attributes],
    frame_style: Callable[[Frame], Attributes],
    defaults: Mapping[str, Attributes],
) -> str:
    """Frames are numbered in the order in which ``frames_of`` gives them."""
    numbers = itertools.count()

    def contents(frame: Frame, indent: str) -> Iterator[str]:
        for box in frame.boxes:
            yield f'{indent}"{ids[box]}" [{_listed(boxes[box])}]'
        for inner in frame.frames:
            yield f"{indent}subgraph cluster_{next(numbers)} {{"
            yield f"{indent}  graph [{_listed(frame_style(inner))}]"
            yield from contents(inner, indent + "  ")
            yield f"{indent}}}"

    quick = _QUICK_LAYOUT if len(scene.boxes) > _MOST_BOXES_FOR_BEST_LAYOUT else {}
    lines = [
        "digraph model {",
        f"  graph [{_listed({**_LAYOUT, **quick})}]",
        *(f"  {kind} [{_listed(attributes)}]" for kind, attributes in defaults.items()),
        *contents(scene.frame, "  "),
        *(f'  "{ids[start]}" -> "{ids[end]}"' for start, end in scene.arrows),
        "}\n",
    ]
    return "\n".join(lines)


def frames_of(frame: Frame) -> Iterator[Frame]:
    for inner in frame.frames:
        yield inner
        yield from frames_of(inner)


def _listed(attributes: Attributes) -> str:
    return ", ".join(
        f"{key}=<{value}>" if isinstance(value, Markup) else f'{key}="{value}"'
        for key, value in attributes.items()
    )
