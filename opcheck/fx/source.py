"""Where in the user's code a node, or an exception, comes from."""

import functools
import inspect
import itertools
import linecache
import os
import re
import sys
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

import sympy
import torch

from opcheck.results.base import Location
from opcheck.support.errors import causes

EXACT_STACK = "opcheck_stack"
"""The key, in a node's meta, of a stack that has the helpers' frames too."""

_FRAME = re.compile(r'File "(.+?)", line (\d+), in (\S+)\n?(?:    (.*))?')
_TORCH = os.path.dirname(torch.__file__) + os.sep
_OPCHECK = os.path.dirname(os.path.dirname(__file__)) + os.sep
_COMMANDS = tuple(os.path.join(_OPCHECK, part, "") for part in ("cli", "batch"))
# torch reasons about sizes with it.
_SYMPY = os.path.dirname(sympy.__file__) + os.sep
_LAYERS = os.path.join(_TORCH, "nn", "")
_START_OF_CAPTURE = os.path.join(_TORCH, "export", "_trace.py")
_GENERATED = ("<eval_with_key>", "<frozen ", "fx_generated_")
_INSTALLED = re.compile(r".*[\\/](?:site|dist)-packages[\\/][^\\/]+")
# How a decorator calls what it wraps.
_HANDS_ON = re.compile(r"(?<![\w.])\w+\((?:\w+, )*\*\w+, \*\*\w+\)")
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


def stack_of(node: torch.fx.Node) -> tuple[Location, ...]:
    """Innermost frame first. A node that the exporter added takes its reader's stack."""
    if exact := node.meta.get(EXACT_STACK):
        return tuple(exact)
    return parse(_with_meta(node, "stack_trace").meta.get("stack_trace") or "")


def location_of(node: torch.fx.Node) -> Location | None:
    return own_line(stack_of(node))


def location_in(stack_trace: str) -> Location | None:
    return own_line(parse(stack_trace))


def running_location(frame: FrameType | None) -> Location | None:
    """The innermost line of the model's own code that is running now."""
    frames = traceback.walk_stack(frame) if frame else ()
    inner = (location_at(*each) for each in frames if is_own(each[0].f_code.co_filename))
    stack: list[Location] = []
    for location in inner:
        stack.append(location)
        if location.function == "forward":
            break
    return own_line(stack)


def module_of(node: torch.fx.Node) -> str:
    stack = _with_meta(node, "nn_module_stack").meta.get("nn_module_stack")
    path = str(list(stack.values())[-1][0]) if stack else ""
    return "" if "_empty_nn_module_stack" in path else path


def called_function(node: torch.fx.Node, op: str) -> str:
    """What the user's code called, if the op's name does not say so already."""
    recorded = node.meta.get("torch_fn")
    name = str(recorded[1]).rpartition(".")[2] if recorded else ""
    if name == "default" or "OpOverload" in str(recorded):
        name = str(recorded[0]).split(".")[0] if recorded else ""
    return "" if op.startswith("operator.") or name.strip("_") in op or name == "__get__" else name


def stack_of_error(error: BaseException) -> tuple[Location, ...]:
    """The traceback that reaches the model's code, or one that torch quotes. Innermost first."""
    for cause in reversed(causes(error)):
        frames = reversed(list(traceback.walk_tb(cause.__traceback__)))
        stack = (*parse(str(cause)), *_model_frames(frames))
        if own_line(stack):
            return stack
    return ()


def location_of_error(error: BaseException) -> Location | None:
    return own_line(stack_of_error(error))


def is_raised_by_model(error: BaseException) -> bool:
    """Rather than inside torch."""
    frames = traceback.extract_tb(error.__traceback__)
    return bool(frames) and is_own(frames[-1].filename)


def live_stack() -> tuple[Location, ...]:
    """Where the model that is being captured has got to, helpers included. Innermost first."""
    return tuple(_model_frames(traceback.walk_stack(sys._getframe())))


def own_line(stack: Iterable[Location]) -> Location | None:
    """The innermost line of the model's code, not of a decorator or of a library that it calls."""
    frames = [frame for frame in stack if is_own(frame.path) and not _is_glue(frame)]
    # A library may wrap a function in a module, whose forward then only hands on.
    frames = [f for f in frames if not (is_installed(f) and _HANDS_ON.search(f.code))] or frames
    forward = next((frame for frame in frames if frame.function == "forward"), None)
    homes = (None, forward and _package_of(forward))
    in_the_model = (frame for frame in frames if _package_of(frame) in homes)
    return next(in_the_model, next(iter(frames), None))


def is_installed(location: Location) -> bool:
    return _package_of(location) is not None


def origin_of(model: Any, builder: Location | None = None) -> Location | None:
    """The model's ``forward`` if it is the user's code, else its builder, else opcheck's caller."""
    frames = (location_at(frame, line) for frame, line in traceback.walk_stack(None))
    # Beyond opcheck's own command lies only what starts it.
    callers = itertools.takewhile(lambda place: not place.path.startswith(_COMMANDS), frames)
    forward = definition_of(getattr(model, "forward", None))
    places = (place for place in [forward, builder, *callers] if place and is_own(place.path))
    return next(places, None)


def definition_of(function: Any) -> Location | None:
    code = getattr(inspect.unwrap(function), "__code__", None) if callable(function) else None
    if code is None:
        return None
    # The code of a decorated function starts at its first decorator.
    lines = enumerate(linecache.getlines(code.co_filename), 1)
    starts = (n for n, text in lines if n >= code.co_firstlineno and text.lstrip()[:4] == "def ")
    line = code.co_firstlineno if code.co_name == "<lambda>" else next(starts, code.co_firstlineno)
    return _location(code.co_filename, line, code.co_name)


def location_at(frame: FrameType, line: int | None) -> Location:
    return _location(frame.f_code.co_filename, line or 1, frame.f_code.co_name)


def _model_frames(frames: Iterable[tuple[FrameType, int]]) -> Iterator[Location]:
    for frame, line in frames:
        path = frame.f_code.co_filename
        if path == _START_OF_CAPTURE:
            return
        if isinstance(module := _generated_module(frame), torch.fx.GraphModule):
            yield from _stack_behind(module, linecache.getline(path, line))
        elif is_own(path) or (frame.f_code.co_name == "forward" and path.startswith(_LAYERS)):
            location = location_at(frame, line)
            if not _is_glue(location):
                yield location


def _generated_module(frame: FrameType) -> Any:
    return frame.f_locals.get("self") if _is_generated(frame.f_code.co_filename) else None


def _stack_behind(module: torch.fx.GraphModule, code: str) -> tuple[Location, ...]:
    """A branch of ``cond`` runs as generated code, each line of which stands for a node."""
    name = re.split(r"[ :]", code.strip())[0]
    return parse(next((n.stack_trace or "" for n in module.graph.nodes if n.name == name), ""))


def _with_meta(node: torch.fx.Node, key: str) -> torch.fx.Node:
    start = node
    while not node.meta.get(key) and node.users:
        node = next(iter(node.users))
    if node.meta.get(key):
        return node
    return next((source for source in start.all_input_nodes if source.meta.get(key)), start)


@functools.lru_cache(maxsize=4096)
def parse(trace: str) -> tuple[Location, ...]:
    """The frames in the text of a traceback, innermost first."""
    return tuple(
        _location(path, int(line), function, code)
        for path, line, function, code in reversed(_FRAME.findall(trace))
        if not _is_generated(path) and int(line) > 0
    )


def _location(path: str, line: int, function: str, code: str = "") -> Location:
    code = code or linecache.getline(path, line)
    return Location(os.path.abspath(path), line, function, code.strip())


def is_own(path: str) -> bool:
    standard = path.startswith(_STANDARD_LIBRARY) and "-packages" not in path
    return not (path.startswith((_TORCH, _SYMPY, _OPCHECK)) or standard or _is_generated(path))


def _is_generated(path: str) -> bool:
    # torch's passes sign the nodes that they add with a relative path.
    return os.path.basename(path).startswith(_GENERATED) or path.startswith("torch/fx/")


def _is_glue(frame: Location) -> bool:
    """A decorator, or code made by ``exec``. Under ``python -c``, a forward has that file too."""
    made_up = os.path.basename(frame.path) == "<string>"
    return frame.function != "forward" and (made_up or bool(_HANDS_ON.search(frame.code)))


def _package_of(frame: Location) -> str | None:
    found = _INSTALLED.match(frame.path)
    return found[0] if found else None
