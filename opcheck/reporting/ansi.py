"""Styled lines for a terminal. Users' text can hold no escape sequence of its own."""

import os
import re
import sys
from collections.abc import Iterable
from typing import TextIO

Line = tuple[tuple[str, str], ...]
"""Pieces of text, each with its style, such as ``bold red``."""

_CODES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "blue": 34, "cyan": 36}
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f]")


def line(text: str, style: str = "") -> Line:
    return ((printable(text), style),)


def printable(text: str) -> str:
    return encodable(_CONTROL_CHARACTERS.sub(" ", text))


def encodable(text: str) -> str:
    """A file name that is not UTF-8 leaves halves of characters in Python's texts."""
    return text.encode(errors="backslashreplace").decode()


def is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"


def print_lines(lines: Iterable[Line], stream: TextIO | None) -> None:
    # Windows' old console shows the codes instead of obeying them.
    obeys = sys.platform != "win32" or bool({"WT_SESSION", "TERM_PROGRAM"} & os.environ.keys())
    coloured = os.environ.get("FORCE_COLOR") or (obeys and is_terminal(stream))
    if os.environ.get("NO_COLOR"):
        coloured = False
    text = "\n".join(
        "".join(_styled(piece, style) if coloured and style else piece for piece, style in each)
        for each in lines
    )
    encoding = getattr(stream, "encoding", None) or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def _styled(text: str, style: str) -> str:
    codes = ";".join(str(_CODES[word]) for word in style.split())
    return f"\x1b[{codes}m{text}\x1b[0m"
