"""A cure as Python that needs no opcheck."""

import keyword
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.export.graph_signature import InputKind

from opcheck.exporter.private import OpOverload
from opcheck.fx import tensors
from opcheck.fx.call import Call, Slot, op_name
from opcheck.fx.graph import Graph

_MOST_LINES = 40
_WHERE_TENSORS_GO = ("device", "layout", "pin_memory")
_MOST_NUMBERS = 64


class _NotPrintable(Exception):
    """The graph holds something that has no short Python form."""


def stand_in(call: Call, captured: torch.export.ExportedProgram) -> str:
    """A function of the call's tensors, to be called in its place. Empty if it would be long."""
    try:
        parameters, lines = _parameters(call), list(_body(captured, _parameters(call)))
    except _NotPrintable:
        return ""
    if len(lines) > _MOST_LINES:
        return ""
    text = "\n".join(f"    {line}" for line in lines)
    imports = [f"import {name}" for name in ("math", "operator", "torch") if f"{name}." in text]
    name = f"{call.family.rpartition('.')[2].strip('_')}_for_onnx"
    header = f"# Call this in place of {call.family}, for inputs like the example's."
    return "\n".join([*imports, "", "", header, f"def {name}({', '.join(parameters)}):", text])


def without_translation(call: Call) -> str:
    return f"del custom_translation_table[torch.ops.{call.op}]"


def _parameters(call: Call) -> list[str]:
    names = [f"input_{slot}" for slot in range(len(call.inputs))]
    for name, argument in call.named().items():
        if isinstance(argument, Slot) and name.isidentifier() and not keyword.iskeyword(name):
            names[argument.index] = "input" if name == "self" else name
    return names if len(set(names)) == len(names) else [f"input_{i}" for i in range(len(names))]


def _body(captured: torch.export.ExportedProgram, parameters: list[str]) -> Iterator[str]:
    names: dict[torch.fx.Node, str] = {}
    given = iter(parameters)
    specs = {spec.arg.name: spec for spec in captured.graph_signature.input_specs}

    def text(value: Any) -> str:
        if isinstance(value, torch.fx.Node):
            return names[value]
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(text, value))}]"
        if isinstance(value, float) and not math.isfinite(value):
            return f'float("{value}")'
        return f'"{value}"' if isinstance(value, torch.device) else repr(value)

    graph = Graph(captured.graph_module)
    read = graph.upstream(graph.nodes[-1:])
    for node in graph.nodes:
        names[node] = f"{node.name}_" if node.name in parameters else node.name
        if node.op == "placeholder" and specs[node.name].kind == InputKind.USER_INPUT:
            names[node] = next(given)
        elif node.op == "placeholder":
            constant = captured.constants.get(specs[node.name].target or "")
            if not isinstance(constant, torch.Tensor) or not 0 < constant.numel() <= _MOST_NUMBERS:
                raise _NotPrintable
            yield f"{names[node]} = torch.tensor({text(constant.tolist())}, dtype={constant.dtype})"
        elif node.op == "output":
            yield f"return {', '.join(map(text, tensors.leaves(node.args)))}"
        elif node.op != "call_function":
            raise _NotPrintable
        elif (name := op_name(node.target)).startswith(("aten.lift_fresh", "aten.detach")):
            names[node] = names[node.args[0]]
        elif node in read or getattr(getattr(node.target, "_schema", None), "is_mutable", False):
            prefix = "torch.ops." if isinstance(node.target, OpOverload) else ""
            keywords = {k: v for k, v in node.kwargs.items() if k not in _WHERE_TENSORS_GO}
            arguments = [*map(text, node.args), *(f"{k}={text(v)}" for k, v in keywords.items())]
            yield f"{names[node]} = {prefix}{name}({', '.join(arguments)})"
