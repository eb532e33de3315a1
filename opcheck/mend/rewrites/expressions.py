"""Puts ``exportable``'s functions in place of those that need a plain number, list or array."""

import ast
import builtins
import math
from collections.abc import Mapping
from typing import Any

import numpy
import torch
from torch.nn.utils import rnn

from opcheck.mend.rewrites.text import RUNTIME, Text, end_of, start_of

NUMBER = "a number or a length stays in the graph"
LOOP = "a loop runs in the graph"
NUMPY = "NumPy calls are made with torch ops"
PACKED = "packed sequences stay padded, with their lengths"

_SEQUENCES = ("range", "enumerate", "zip", "reversed")
_BUILTINS = (*_SEQUENCES, "len", "int", "float", "round", "sum", "min", "max", "any", "all")
_PARTS = ("split", "chunk", "unbind")
_METHODS = (*_PARTS, "tolist", "equal", "allclose")
_TORCH = (*_PARTS, "stack", "hstack", "vstack", "cat", "tensor", "equal", "allclose")
_PACKING = {each: each.__name__ for each in (rnn.pack_padded_sequence, rnn.pad_packed_sequence)}
_TWINS: dict[Any, str] = {
    **{getattr(builtins, name): name for name in _BUILTINS},
    **{getattr(torch, name): name for name in _TORCH},
    torch.concat: "cat",
    torch.as_tensor: "tensor",
    rnn.pad_sequence: "pad_sequence",
}
_TYPED = {torch.LongTensor: "int64", torch.FloatTensor: "float32", torch.Tensor: "float32"}

Names = Mapping[str, Any]
"""A module's globals."""


def as_argument(text: Text, node: ast.expr) -> str:
    source = text.source(node)
    is_bare = "\n" in source or isinstance(node, ast.Tuple | ast.NamedExpr)
    return f"({source})" if is_bare else source


def as_sequence(text: Text, node: ast.expr) -> str:
    """The text of what a loop goes over."""
    if not isinstance(node, ast.Call):
        return as_argument(text, node)
    keywords = [text.source(keyword) for keyword in node.keywords]
    name, owner = _last_name(node), getattr(node.func, "value", None)
    if owner is None and name in _SEQUENCES:
        arguments = [as_sequence(text, each) for each in node.args]
    elif owner is None and name == "len":
        arguments = [as_argument(text, each) for each in node.args]
    elif owner and name in (*_PARTS, "tolist"):
        given = node.args if ast.unparse(owner) == "torch" else [owner, *node.args]
        arguments = [as_argument(text, each) for each in given]
    else:
        return as_argument(text, node)
    return f"{RUNTIME}.{name}({', '.join([*arguments, *keywords])})"


def collect(text: Text, node: ast.ListComp | ast.GeneratorExp) -> str | None:
    first, *others = node.generators
    if others or first.is_async:
        return None
    target = ast.unparse(first.target).strip("()")

    def function(body: str) -> str:
        if isinstance(first.target, ast.Name):
            return f"lambda {target}: {body}"
        return f"lambda item: (lambda {target}: {body})(*item)"

    tests = " and ".join(f"({text.source(test)})" for test in first.ifs)
    parts = [function(as_argument(text, node.elt)), as_sequence(text, first.iter)]
    call = f"{RUNTIME}.collect({', '.join([*parts, *([function(tests)] if tests else [])])})"
    # A generator that is a call's only argument shares its parentheses.
    is_shared = end_of(node) == end_of(parent := text.ancestors(node)[1])
    text.replace_node(node, f"({call})" if is_shared and isinstance(parent, ast.Call) else call)
    return LOOP


def twin(text: Text, call: ast.Call, names: Names, is_of_tensor: bool) -> str | None:
    function, name = _resolved(call.func, names), _last_name(call)
    if function is len and is_of_tensor and isinstance(call.args[0], ast.Name | ast.Attribute):
        text.replace_node(call, f"{text.source(call.args[0])}.shape[0]")
    elif function is zip and [type(each) for each in call.args] == [ast.Starred]:
        through(text, call, "unzip", call.args[0].value)  # type: ignore[attr-defined]
    elif function in _TWINS:
        if function in (min, max, sum, any, all) and len(call.args) > 1:
            return None
        text.replace_node(call.func, f"{RUNTIME}.{_TWINS[function]}")
    elif function in _TYPED and len(call.args) == 1:
        text.replace_node(call.func, f"{RUNTIME}.tensor")
        text.insert(end_of(call.args[0]), f", {ast.unparse(call.func).removesuffix(name)}")
        text.insert(end_of(call.args[0]), _TYPED[function])
    elif function is not None and function is getattr(math, name, None):
        text.replace_node(call.func, f"{RUNTIME}.math.{name}")
    elif function is list and len(call.args) == 1:
        text.replace_node(call.func, f"{RUNTIME}.collect")
        text.insert(start_of(call.args[0]), "lambda item: item, ")
    elif function is None and name in _METHODS and not _is_rewritten(call):
        _as_function(text, call, name)
    else:
        return None
    return NUMBER


def through(text: Text, node: ast.AST, name: str, *parts: ast.expr | str) -> str | None:
    """Replaces the node by a call of that function."""
    arguments = (part if isinstance(part, str) else as_argument(text, part) for part in parts)
    text.replace_node(node, f"{RUNTIME}.{name}({', '.join(arguments)})")
    return NUMBER


def without_packing(text: Text, function: ast.FunctionDef, names: Names) -> str | None:
    called = (node.func for node in ast.walk(function) if isinstance(node, ast.Call))
    packing = [each for each in called if _resolved(each, names) in _PACKING]
    for each in packing:
        text.replace_node(each, f"{RUNTIME}.{_PACKING[_resolved(each, names)]}")
    return PACKED if packing else None


def recurrent(text: Text, call: ast.Call) -> str | None:
    if _is_rewritten(call) or not call.args:
        return None
    text.insert(start_of(call.func), f"{RUNTIME}.recurrent(")
    text.replace(end_of(call.func), text.find(rb"\(", end_of(call.func)), ", ")
    return PACKED


def tensors_for_floats(text: Text, function: ast.FunctionDef) -> str | None:
    """Some ops take a tensor where they do not take the result of ``item``."""
    calls = _method_calls(function, "item")
    for call in calls:
        _as_function(text, call, "item")
    return NUMBER if calls else None


def without_numpy(text: Text, node: ast.AST, names: Names) -> str | None:
    """In the whole function, since arrays go from call to call."""

    def uses(scope: ast.AST) -> tuple[list[ast.AST], list[ast.AST], list[ast.Call]]:
        named = [n for n in ast.walk(scope) if isinstance(n, ast.Name | ast.Attribute)]
        modules: list[ast.AST] = [n for n in named if _resolved(n, names) is numpy]
        returns: list[ast.AST] = [n for n in named if _resolved(n, names) is torch.from_numpy]
        return modules, returns, _method_calls(scope, "numpy")

    if not any(uses(node)):
        return None
    modules, returns, calls = uses(text.function_of(node))
    for module in modules:
        text.replace_node(module, f"{RUNTIME}.np")
    for each in returns:
        text.replace_node(each, f"{RUNTIME}.from_numpy")
    for call in calls:
        _as_function(text, call, "to_numpy")
    return NUMPY


def _method_calls(scope: ast.AST, name: str) -> list[ast.Call]:
    calls = (node for node in ast.walk(scope) if isinstance(node, ast.Call))
    methods = (call for call in calls if isinstance(call.func, ast.Attribute))
    return [call for call in methods if _last_name(call) == name and not _is_rewritten(call)]


def _as_function(text: Text, call: ast.Call, name: str) -> None:
    """``x.name(y)`` becomes ``exportable.name(x, y)``."""
    assert isinstance(call.func, ast.Attribute)
    line, column = text.find(rb"\.", end_of(call.func.value))
    text.insert(start_of(call), f"{RUNTIME}.{name}(")
    comma = ", " if call.args or call.keywords else ""
    text.replace((line, column - 1), text.find(rb"\(", end_of(call.func)), comma)


def _is_rewritten(call: ast.Call) -> bool:
    return ast.unparse(call.func) == f"{RUNTIME}.{_last_name(call)}"


def _last_name(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", getattr(call.func, "id", "")))


def _resolved(node: ast.AST, names: Names) -> Any:
    """The function or module that a dotted name stands for, if it starts with a global."""
    found = None
    if isinstance(node, ast.Name) and node.id != RUNTIME:
        found = names.get(node.id, getattr(builtins, node.id, None))
    elif isinstance(node, ast.Attribute):
        owner = _resolved(node.value, names)
        found = vars(owner).get(node.attr) if isinstance(owner, type(math)) else None
    return found if isinstance(found, type(math) | type(len) | type(_resolved) | type) else None
