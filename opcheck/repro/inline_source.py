"""The source of the user's functions and classes, with the imports and constants that they need."""

import ast
import builtins
import inspect
import sys
import textwrap
from collections.abc import Iterable
from typing import Any

import onnxscript

_AVAILABLE = {"torch", "onnxscript", "onnx", "onnx_ir", "numpy", *sys.stdlib_module_names}


class NotStandalone(Exception):
    """The code needs something that a reproduction cannot bring along."""


def source_of(objects: Iterable[Any]) -> str:
    """Code that defines each object under its own name."""
    pieces: dict[str, str] = {}
    for each in objects:
        _define(name_of(each), each, pieces)
    imports = [text for text in pieces.values() if text.startswith(("import ", "from "))]
    rest = [text for text in pieces.values() if text and text not in imports]
    return "\n\n\n".join(filter(None, ["\n".join(sorted(imports)), *rest]))


def name_of(definition: Any) -> str:
    name = getattr(_unwrapped(definition), "__name__", "")
    if not name.isidentifier():
        raise NotStandalone(f"{definition!r} has no name")
    return name


def _unwrapped(definition: Any) -> Any:
    return definition.function if isinstance(definition, onnxscript.OnnxFunction) else definition


def _define(name: str, value: Any, pieces: dict[str, str]) -> None:
    if name in pieces:
        return
    pieces[name] = ""
    text = _definition(name, _unwrapped(value), pieces)
    # Moved to the end, after what it needs.
    del pieces[name]
    pieces[name] = text


def _definition(name: str, value: Any, pieces: dict[str, str]) -> str:
    home = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None) or ""
    available = home.split(".")[0] in _AVAILABLE - {"__main__"}
    if isinstance(value, onnxscript.values.Opset):
        if value.domain == "":
            return f"from onnxscript import opset{value.version} as {name}"
        _define("onnxscript", onnxscript, pieces)
        return f"{name} = onnxscript.values.Opset({value.domain!r}, {value.version})"
    if inspect.ismodule(value) and available:
        return "" if name == home == "torch" else f"import {home}" + f" as {name}" * (name != home)
    if value is None or type(value) in (bool, int, float, str):
        return f"{name} = {value!r}"
    if not (inspect.isfunction(value) or inspect.isclass(value)):
        raise _cannot_carry(name)
    if available:
        return f"from {home} import {value.__name__}" + f" as {name}" * (name != value.__name__)
    if name != value.__name__:
        raise _cannot_carry(name)
    try:
        text = textwrap.dedent(inspect.getsource(value)).strip()
        tree = ast.parse(text)
    except (OSError, TypeError, SyntaxError) as error:
        raise NotStandalone(f"the source of {name} is not available") from error

    scope = vars(sys.modules[home]) if inspect.isclass(value) else dict(value.__globals__)
    if inspect.isfunction(value):
        scope.update(inspect.getclosurevars(value).nonlocals)
    names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
    local = {node.id for node in names if isinstance(node.ctx, ast.Store)}
    local |= {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
    for used in dict.fromkeys(node.id for node in names if node.id not in local):
        if used in scope:
            _define(used, scope[used], pieces)
        elif not hasattr(builtins, used):
            raise _cannot_carry(used)
    return text


def _cannot_carry(name: str) -> NotStandalone:
    return NotStandalone(f"its code uses `{name}`, which a script cannot carry")
