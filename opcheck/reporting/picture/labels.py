"""What the boxes of a picture say, and how they look."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from opcheck.reporting import summary
from opcheck.reporting.picture.dot import Attributes, Markup, escaped
from opcheck.reporting.picture.outline import Fold, Outline, is_stored
from opcheck.reporting.picture.scene import Box, Frame, Pointer
from opcheck.reporting.summary import counted, shortened
from opcheck.results.base import Location
from opcheck.results.records import GraphNode, ValueInfo
from opcheck.support.paths import pure

_LONGEST_LINE = 72
_MOST_VALUES = 6
_INK, _MUTED, _LINE = "#1c2230", "#525c6e", "#8a94a6"
_FONT = "Helvetica,Arial,sans-serif"

DEFAULTS: Mapping[str, Attributes] = {
    "node": {"shape": "box", "fontname": _FONT, "fontsize": 10, "margin": "0.1,0.05"},
    "edge": {"color": _LINE, "arrowsize": 0.6},
}


@dataclass(frozen=True)
class _Look:
    """Each mark has its own outline as well as its word, for those who cannot tell the colours."""

    colour: str
    fill: str
    line: str = "solid"
    width: float = 1


_LOOKS = {
    "fail": _Look("#b3261e", "#fde3e0", width=3.5),
    "suspect": _Look("#7b35b8", "#f1e6fb", "dashed", 3),
    "warning": _Look("#8a5a00", "#fdf0cc", width=2),
    "known": _Look("#7d5248", "#f3ebe8", "dotted", 2),
    "bypass": _Look("#2b62a8", "#e6effb", "dashed"),
    "pass": _Look("#1d7442", "#e9f6ee"),
    "": _Look(_LINE, "#ffffff"),
}


def box_style(box: Box, outline: Outline, notes: Mapping[str, Sequence[str]]) -> Attributes:
    if isinstance(box, Pointer):
        return {"label": _table([_line(str(box), _MUTED)]), "shape": "plain"}
    if isinstance(box, Fold):
        counts = outline.tally(box)
        mark = summary.gravest(counts)
        kind = "" if box.kind == "stretch" else f"{box.kind} of "
        texts = [kind + counted(len(box.nodes), "node"), summary.in_words(counts)]
        lines = [_heading(box.title, mark), *(_line(text, _MUTED) for text in texts if text)]
        return {**_outlined(lines, mark), "shape": "folder"}

    mark = outline.marks.get(box.name, "")
    lines = [_heading(box.name, mark), *_node_lines(box, outline, notes.get(box.name, ()))]
    if is_stored(box):
        return {**_outlined(lines, mark), "shape": "note", "fillcolor": "#f1f3f6"}
    return _outlined(lines, mark, "rounded")


def frame_style(frame: Frame) -> Attributes:
    is_subgraph = frame.fold.kind == "subgraph"
    title = f"subgraph {frame.fold.title}" if is_subgraph else frame.fold.title
    return {
        "label": _table([_line(title, _MUTED)]),
        "labeljust": "l",
        "style": "rounded,dashed" if is_subgraph else "rounded",
        "color": _LINE if is_subgraph else "#c5cbd6",
    }


def caption_style(title: str, sentences: Sequence[str]) -> Attributes:
    heading = f'<font point-size="14"><b>{_text(title)}</b></font>'
    lines = [*([heading] if title else []), *(_line(text, _MUTED, 160) for text in sentences)]
    return {
        "label": _table([*lines, " "]),
        "labelloc": "t",
        "labeljust": "l",
        "fontname": _FONT,
        "fontsize": 10,
        "pad": 0.25,
    }


def _node_lines(node: GraphNode, outline: Outline, notes: Sequence[str]) -> Iterator[str]:
    kind = f"{node.role} ({node.kind})" if node.role else node.kind
    is_own_name = node.target == node.name.rpartition("/")[2] and not node.kind.startswith("call")
    yield _line(kind if is_own_name else f"{kind}  {node.target}", _INK)
    if node.arguments:
        wrapped = textwrap.wrap(f"args: {node.arguments}", _LONGEST_LINE, max_lines=4)
        yield from (_line(text, _MUTED) for text in wrapped)
    for value in node.values[:_MOST_VALUES]:
        yield _line(with_stride(value), _MUTED)
    if len(node.values) > _MOST_VALUES:
        yield _line(f"and {counted(len(node.values) - _MOST_VALUES, 'more output')}", _MUTED)
    yield from (_line(note, _MUTED) for note in notes)
    users = counted(len(outline.users[node.name]), "user")
    if node.kind != "output":
        yield _line(f"{users}, in {node.module}" if node.module else users, _MUTED)
    if node.location:
        yield _line(f"{file_and_line(node.location)}  {node.location.code}", _MUTED)


def _outlined(lines: Sequence[str], mark: str, *styles: str) -> Attributes:
    look = _LOOKS[mark]
    return {
        "label": _table(lines),
        "style": ",".join(["filled", look.line, *styles]),
        "color": look.colour,
        "fillcolor": look.fill,
        "penwidth": look.width,
        "class": mark or "unchecked",
    }


def _heading(title: str, mark: str) -> str:
    word = f"{mark.upper()}  " if mark else ""
    colour = _LOOKS[mark].colour if mark else _INK
    return f'<font color="{colour}" point-size="11"><b>{word}{_text(title)}</b></font>'


def _line(text: str, colour: str, longest: int = _LONGEST_LINE) -> str:
    return f'<font color="{colour}">{_text(text, longest)}</font>'


def _text(text: str, longest: int = _LONGEST_LINE) -> str:
    # An empty element is a syntax error to Graphviz.
    return escaped(shortened(text.strip(), longest)) or " "


def _table(lines: Sequence[str]) -> Markup:
    rows = "".join(f'<tr><td align="left">{line}</td></tr>' for line in lines)
    return Markup(f'<table border="0" cellspacing="0" cellpadding="1">{rows}</table>')


def file_and_line(location: Location) -> str:
    return f"{pure(location.path).name}:{location.line}"


def with_stride(value: ValueInfo) -> str:
    stride = ", ".join(map(str, value.stride))
    return f"{value} stride ({stride})" if stride else str(value)
