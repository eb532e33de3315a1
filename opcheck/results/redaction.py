"""A run without tensor values or source text, for sharing."""

import math
import re
from typing import Any

from msgspec.structs import replace

from opcheck.results import messages
from opcheck.results.base import Number, Record
from opcheck.results.records import Finding, Mismatch, Result, Run

REDACTED = "redacted"
"""The key in a run's options that says so."""

# By name, in whichever record they stand.
_EMPTIED = {
    *("code", "new_code", "snippet", "arguments", "onnx", "texts"),
    *("elements", "reproduction", "reproduction_note", "refused"),
    *("text", "expected_answer", "actual_answer", "replay_command"),
}
_QUOTED = {"quoted_error", "attribution_error", "input_error"}
_EXCEPTION_CLASS = re.compile(r"[A-Z]\w*(?:Error|Exception|Node|Unsupported)(?=:|$)")
_OWN_WORDS = re.compile(r"while [^:]*: ")
_LEFT_OUT = "(text left out)"


def redacted(run: Run) -> Run:
    """Errors lose their text too, since one can quote an index, a constant or a line of code."""
    bare: Run = _redacted(run)
    errors = tuple(map(_own_error, run.errors))
    return replace(bare, options={**run.options, REDACTED: True}, errors=errors)


def _redacted(value: Any, name: str = "") -> Any:
    if name in _EMPTIED:
        return type(value)()
    if name in _QUOTED:
        return value and _error(value)
    if isinstance(value, tuple):
        return tuple(map(_redacted, value))
    if not isinstance(value, Record):
        return value
    fields = {name: _redacted(getattr(value, name), name) for name in value.__struct_fields__}
    match bare := replace(value, **fields):
        case Mismatch():
            # Where the runtime gives 0, the exact difference is the value itself.
            return replace(bare, max_error=_coarse(bare.max_error), excess=_coarse(bare.excess))
        case Finding():
            return messages.summarized(bare)
        case Result():
            return messages.worded(bare)
    return bare


def _coarse(value: Number) -> Number:
    """The next power of ten."""
    if isinstance(value, str) or not 0 < value < 1e308:
        return value
    return float(f"1e{math.ceil(math.log10(value))}")


def _error(text: str) -> str:
    """Keeps the exception's class."""
    named = _EXCEPTION_CLASS.match(text.removesuffix(f" {_LEFT_OUT}"))
    return f"{named[0]} {_LEFT_OUT}" if named else _LEFT_OUT


def _own_error(text: str) -> str:
    """Also keeps opcheck's words on what it was doing."""
    doing = found[0] if (found := _OWN_WORDS.match(text)) else ""
    return doing + _error(text.removeprefix(doing))
