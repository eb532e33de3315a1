"""opcheck's exceptions, and short texts for other people's."""

import difflib
import re
from collections.abc import Iterable

_COLOUR_CODES = re.compile(r"\x1b\[[0-9;]*m")
_LONGEST_TEXT = 400


class InputError(ValueError):
    """Bad usage or input. The command prints the message and exits with status 2."""


class UnsupportedTorchError(RuntimeError):
    """The installed torch has moved a private name that opcheck needs."""


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    choices = sorted(known)
    close = difflib.get_close_matches(name, choices, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return InputError(f"Unknown {kind} {name!r}.{hint} Available: {', '.join(choices)}.")


def causes(error: BaseException) -> list[BaseException]:
    """The exception and its explicit causes, outermost first."""
    chain = [error]
    while chain[-1].__cause__ is not None and chain[-1].__cause__ not in chain:
        chain.append(chain[-1].__cause__)
    return chain


def one_line(text: str) -> str:
    paragraph = _COLOUR_CODES.sub("", text).strip().split("\n\n")[0]
    line = " ".join(paragraph.split())
    return line if len(line) <= _LONGEST_TEXT else line[:_LONGEST_TEXT] + "..."


def root_cause(error: BaseException) -> str:
    root = causes(error)[-1]
    return one_line(f"{type(root).__name__}: {root}").removesuffix(":")
