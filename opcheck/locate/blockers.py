"""What stops an export, in the user's terms: what it means, and what to change."""

import dataclasses
import enum
import inspect
import itertools
import linecache
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from opcheck.exporter.draft import COMPARISONS, NoFakeKernel, Obstacle
from opcheck.exporter.observed import Guard
from opcheck.fx import containers, source
from opcheck.results.base import Location
from opcheck.support.errors import causes


class Kind(enum.Enum):
    """Decides which cures are worth a try."""

    VALUE_IN_PYTHON = enum.auto()
    SIZE_FROM_DATA = enum.auto()
    UNKNOWN_TYPE = enum.auto()
    FROZEN_SIZE = enum.auto()
    DYNAMIC_SHAPES = enum.auto()
    STRIDES = enum.auto()
    OTHER = enum.auto()


@dataclass(frozen=True)
class Blocker:
    """One thing that stops the export. Its own texts hold no values and no source."""

    kind: Kind
    meaning: str
    advice: str
    lines: tuple[Location, ...] = ()
    """Where it stops, then other lines that lead there."""
    error: BaseException | None = None
    stage: str = "capture"
    stack: tuple[Location, ...] = ()

    @property
    def line(self) -> Location | None:
        return next(iter(self.lines), None)

    @property
    def party(self) -> str:
        is_torchs = self.stage == "decomposition" or self.meaning in _SIZED_BY_VALUES
        return "pytorch" if is_torchs else "model"


_READS_VALUES = ("item", "tolist", "__bool__", "__int__", "__float__", "__index__", "is_nonzero")
_TO_NUMPY = ("numpy", "__array__", "__dlpack__", "data_ptr")
_LENGTH = re.compile(r"(?<![\w.])len\(")
_NUMBER = re.compile(r"(?<![\w.])(int|float)\(")
_LOOP = re.compile(r"\bfor\b.+\bin\b|\.(unbind|split|tolist)\(|(?<![\w.])(list|range)\(")

_BRANCH = (
    Kind.VALUE_IN_PYTHON,
    "a branch depends on the data, and a graph holds only one path",
    "Compute both sides and choose with torch.where, or use torch.cond. If it only checks the"
    " data, skip it when torch.compiler.is_exporting().",
)
_OPEN_LOOP = (
    Kind.VALUE_IN_PYTHON,
    "the length of a loop depends on the data, and a graph holds only the steps that were traced",
    "Use torch.while_loop: carry a flag in place of break, and a tensor of the greatest length in"
    " place of a list. Or always run the most steps, and mask those after the end.",
)
_PYTHON_NUMBER = (
    Kind.VALUE_IN_PYTHON,
    "a Python number that depends on the data (from .item(), .tolist(), int() or float()) is"
    " needed during the export, when tensors have no values",
    "Keep it a tensor. If it is a size, pass x.item() on without int(), and state its range with"
    " torch._check. For a loop's length, use torch.while_loop.",
)
_NUMPY = (
    Kind.VALUE_IN_PYTHON,
    "a tensor leaves PyTorch for NumPy, and the graph cannot hold what is computed there",
    "Write that step with torch ops, or move it out of forward.",
)
_SIZE_FROM_DATA = (
    Kind.SIZE_FROM_DATA,
    "the code needs to know a size that depends on the data",
    "Use x.shape[0] instead of len(x), and drop branches and loops on that size. If a condition on"
    " it always holds, say so with torch._check. Or keep the size fixed, with a mask or topk.",
)
_NO_FAKE_KERNEL = (
    Kind.OTHER,
    "a custom op does not say what shapes it returns",
    "Give it a function for that with torch.library.register_fake, and a translation in"
    " custom_translation_table.",
)
_SIZED_BY_VALUES = (
    Kind.OTHER,
    "torch cannot tell the shapes that this op returns without its inputs' values",
    "The model is not at fault. Write the call another way, or run opcheck fix.",
)
_BROKEN_CONSTRAINT = (
    Kind.FROZEN_SIZE,
    "the model does not allow all sizes that dynamic_shapes declares",
    "Narrow the dimension (Dim(name, min=..., max=...), or 2 * Dim(name) for even sizes), or make"
    " the code work at any size.",
)
_CONTROL_FLOW = (
    Kind.OTHER,
    "torch cannot capture a function that was given to torch.cond or torch.while_loop",
    "Such functions must return new tensors of the same dtypes and ranks, change nothing outside"
    " them, and use torch ops only.",
)
AVOID_DATA = "Use the tensor itself or its .detach() in place of .data, and buffers for state."
_CHANGED_CONSTANT = (
    Kind.OTHER,
    "forward writes to a tensor that torch takes for a constant",
    AVOID_DATA,
)
_UNKNOWN = (
    Kind.OTHER,
    "this code runs in PyTorch, but not on the stand-ins without values that an export uses",
    "Write it with torch ops on tensors. A dynamic size is a torch.SymInt there, not an int.",
)


def from_obstacle(obstacle: Obstacle) -> Blocker:
    functions = [function for function, _ in obstacle.origins] or [obstacle.function]
    if obstacle.function in _TO_NUMPY:
        texts = _NUMPY
    elif obstacle.function in COMPARISONS:
        texts = _BRANCH
    elif obstacle.error:
        texts = _texts_for(obstacle.error)
    elif not any(function in _READS_VALUES for function in functions):
        texts = _SIZE_FROM_DATA
    else:
        in_python = obstacle.function in ("", *_READS_VALUES)
        texts = _BRANCH if in_python and obstacle.is_condition else _PYTHON_NUMBER
    lines = lines_of(obstacle.stack, *(line for _, line in obstacle.origins))
    is_torchs = texts[0] is Kind.OTHER and not isinstance(obstacle.error, NoFakeKernel)
    texts = _for_loops(texts, lines)
    return Blocker(*texts, lines, obstacle.error if is_torchs else None, stack=obstacle.stack)


def from_export(stage: str, error: BaseException) -> Blocker:
    return from_error(error) if stage == "capture" else from_decomposition(error)


def from_error(error: BaseException) -> Blocker:
    stack = source.stack_of_error(error)
    lines = lines_of(stack)
    return Blocker(*_for_loops(_texts_for(error), lines), lines, error, stack=stack)


def _for_loops(texts: tuple[Kind, str, str], lines: Sequence[Location]) -> tuple[Kind, str, str]:
    """A test that ends a loop, and a number of steps, need other advice than a branch."""
    if texts not in (_BRANCH, _PYTHON_NUMBER) or not lines:
        return texts
    head, *rest = linecache.getlines(lines[0].path)[lines[0].line - 1 :] or [""]
    inner = re.compile(rf"\s{{{len(head) - len(head.lstrip()) + 1}}}")
    block = "".join([head, *itertools.takewhile(inner.match, rest)])
    ends_loop = re.search(r"\A\s*(while|for)\b|[\s:]break\s*(#.*)?$", block, re.MULTILINE)
    return _OPEN_LOOP if ends_loop else texts


def from_decomposition(error: BaseException) -> Blocker:
    kind, meaning = Kind.OTHER, "torch fails to rewrite a call in simpler ops"
    advice = "The model is not at fault. Write the call another way, or run opcheck fix."
    if re.search(r"Cannot view a tensor|view size is not compatible", _text_of(error)):
        kind = Kind.STRIDES
        meaning = "torch makes a reshape into a view, which the tensor's strides do not allow"
        advice = (
            "The model is not at fault. Put .clone(memory_format=torch.contiguous_format) before"
            " the reshape, or run opcheck fix."
        )
    elif _is_data_dependent(error):
        kind, meaning, advice = _SIZE_FROM_DATA
    lines = lines_of(source.stack_of_error(error))
    return Blocker(kind, meaning, advice, lines, error, "decomposition")


def frozen_size(guard: Guard, name: str, example: int) -> Blocker:
    lines = lines_of(guard.stack)
    code = lines[0].code if lines else ""
    cause, advice = "this line", "Make the line work at any size, or leave the dimension static."
    if _LENGTH.search(code):
        cause, advice = "len()", "Write x.shape[0] instead of len(x): it stays dynamic."
    elif number := _NUMBER.search(code):
        cause = f"{number[1]}()"
        advice = f"Leave out {cause}, and use // or torch.sym_{number[1]} on sizes instead."
    elif _LOOP.search(code):
        cause = "a Python loop or list"
        advice = "Work on the whole tensor at once, or use torch.while_loop."
    elif example < 2:
        cause = f"an example of size {example}"
        advice = f"torch treats sizes 0 and 1 apart: export with an example of {name} >= 2."
    meaning = f"{cause} freezes {name} at {example}, though it is declared dynamic"
    return Blocker(Kind.FROZEN_SIZE, meaning, advice, lines)


def is_branch(line: Location) -> bool:
    return bool(re.search(r"(?<![\w.])(if|elif|while|and|or|min|max|bool)\b", line.code))


def unknown_type(kind: type, holder: str, line: Location | None) -> Blocker:
    """``holder`` is "the output", or names an input."""
    advice = (
        f"Call {registration(kind)} before the export, or"
        " wrap the model so that only tensors, tuples and dicts go in and out."
    )
    if kind is np.ndarray:
        advice = "Use a tensor instead."
    meaning = f"{holder} has the type {kind.__name__}, which torch.export does not know"
    return Blocker(Kind.UNKNOWN_TYPE, meaning, advice, (line,) if line else ())


def registration(kind: type) -> str:
    is_dataclass = dataclasses.is_dataclass(kind)
    function = "torch.export.register_dataclass" if is_dataclass else "opcheck.register_container"
    is_installed = "-packages" in getattr(inspect.getmodule(kind), "__file__", "")
    return f"{function}({containers.qualified_name(kind) if is_installed else kind.__name__})"


def unfit_dynamic_shapes(problem: str, named: dict[str, Any], line: Location | None) -> Blocker:
    """``named`` are the arguments, by the names that ``forward`` gives them."""
    entries = ", ".join(f"{name} ({_outline(value)})" for name, value in named.items())
    advice = (
        "Give it one entry for each argument, in this order or by these names, nested as the"
        f" argument is, with None for what is static: {entries}."
    )
    meaning = f"dynamic_shapes does not fit the inputs, since {problem}"
    return Blocker(Kind.DYNAMIC_SHAPES, meaning, advice, (line,) if line else ())


def lines_of(stack: Sequence[Location], *others: Location | None) -> tuple[Location, ...]:
    """Where the line is a library's, the user's own call of that library follows."""
    line = source.own_line(stack)
    caller = source.own_line(frame for frame in stack if not source.is_installed(frame))
    return tuple(dict.fromkeys(filter(None, [line, *others, caller])))


def _texts_for(error: BaseException) -> tuple[Kind, str, str]:
    text = _text_of(error)
    if _is_data_dependent(error):
        return _PYTHON_NUMBER if "specialized integer" in text else _BRANCH
    if re.search(r"\.numpy\(\)|Cannot access data pointer", text):
        return _NUMPY
    if re.search(r"no fake (kernel|impl)|fake impl or Meta kernel", text):
        return _NO_FAKE_KERNEL
    if any(type(cause).__name__ == "DynamicOutputShapeException" for cause in causes(error)):
        return _SIZED_BY_VALUES
    if re.search(r"Constant \S+ is mutated", text):
        return _CHANGED_CONSTANT
    if re.search(r"Constraints violated|user-specified", text):
        return _BROKEN_CONSTRAINT
    return _CONTROL_FLOW if re.search(r"torch\.(cond|while_loop)|higher.?order", text) else _UNKNOWN


def _is_data_dependent(error: BaseException) -> bool:
    return any(isinstance(cause, GuardOnDataDependentSymNode) for cause in causes(error))


def _text_of(error: BaseException) -> str:
    return "\n".join(map(str, causes(error)))


def _outline(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"a tensor of shape {list(value.shape)}"
    if isinstance(value, dict):
        return f"a dict with the keys {', '.join(map(str, value))}"
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    count = len(containers.flatten(value)[0])
    return f"a {type(value).__name__}, as a list for its {count} tensors" if count else "no tensor"
