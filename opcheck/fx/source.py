"""Where in the user's code a node, or an exception, comes from."""

import functools
import inspect
import linecache
import os
import re
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Any

import torch

from opcheck.results.base import Location
from opcheck.support.errors import causes

_FRAME = re.compile(r'File "(.+?)", line (\d+), in (\S+)\n?(?:    (.*))?')
_NOT_THE_MODEL = tuple(
    folder + os.sep
    for folder in (os.path.dirname(torch.__file__), os.path.dirname(os.path.dirname(__file__)))
)
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


def stack_of(node: torch.fx.Node) -> tuple[Location, ...]:
    """Innermost frame first. A node that the exporter added takes its reader's stack."""
    return _parse(_with_meta(node, "stack_trace").meta.get("stack_trace") or "")


def location_of(node: torch.fx.Node) -> Location | None:
    return _own_frame(stack_of(node))


def location_in(stack_trace: str) -> Location | None:
    return _own_frame(_parse(stack_trace))


def running_location(frame: FrameType | None) -> Location | None:
    """The innermost line of the model's own code that is running now."""
    while frame is not None and not _is_own(frame.f_code.co_filename):
        frame = frame.f_back
    return frame and _location(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)


def module_of(node: torch.fx.Node) -> str:
    stack = _with_meta(node, "nn_module_stack").meta.get("nn_module_stack")
    return str(list(stack.values())[-1][0]) if stack else ""


def called_function(node: torch.fx.Node, op: str) -> str:
    """What the user's code called, if the op's name does not say so already."""
    recorded = node.meta.get("torch_fn")
    name = str(recorded[1]).rpartition(".")[2] if recorded else ""
    if name == "default" or "OpOverload" in str(recorded):
        name = str(recorded[0]).split(".")[0] if recorded else ""
    return "" if op.startswith("operator.") or name.strip("_") in op or name == "__get__" else name


def location_of_error(error: BaseException) -> Location | None:
    """The model's innermost frame in the traceback, or in one that torch quotes."""
    for cause in reversed(causes(error)):
        frames = traceback.extract_tb(cause.__traceback__)
        stack = [_location(f.filename, f.lineno or 1, f.name) for f in reversed(frames)]
        if found := _own_frame([*_parse(str(cause)), *stack]):
            return found
    return None


def origin_of(model: Any, builder: Location | None = None) -> Location | None:
    """The model's ``forward`` if it is the user's code, else its builder, else opcheck's caller."""
    callers = [
        _location(frame.f_code.co_filename, line, frame.f_code.co_name)
        for frame, line in traceback.walk_stack(None)
    ]
    forward = definition_of(getattr(model, "forward", None))
    return _own_frame(filter(None, [forward, builder, *callers]))


def definition_of(function: Any) -> Location | None:
    code = getattr(inspect.unwrap(function), "__code__", None) if callable(function) else None
    return code and _location(code.co_filename, code.co_firstlineno, code.co_name)


def _with_meta(node: torch.fx.Node, key: str) -> torch.fx.Node:
    start = node
    while not node.meta.get(key) and node.users:
        node = next(iter(node.users))
    if node.meta.get(key):
        return node
    return next((source for source in start.all_input_nodes if source.meta.get(key)), start)


@functools.lru_cache(maxsize=4096)
def _parse(trace: str) -> tuple[Location, ...]:
    return tuple(
        _location(path, int(line), function, code)
        for path, line, function, code in reversed(_FRAME.findall(trace))
        if not path.startswith("<eval_with_key>") and int(line) > 0
    )


def _location(path: str, line: int, function: str, code: str = "") -> Location:
    code = code or linecache.getline(path, line)
    return Location(os.path.abspath(path), line, function, code.strip())


def _own_frame(stack: Iterable[Location]) -> Location | None:
    return next((frame for frame in stack if _is_own(frame.path)), None)


def _is_own(path: str) -> bool:
    standard = path.startswith(_STANDARD_LIBRARY) and "-packages" not in path
    generated = os.path.basename(path).startswith(("<eval_with_key>", "<frozen "))
    return not (path.startswith(_NOT_THE_MODEL) or standard or generated)
