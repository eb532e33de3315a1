"""Traces a function once for each way through it, and joins the ways in ``cond``s."""

import contextlib
import dis
import functools
import itertools
import operator
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.fx import Node

from . import graph, onnx_exporter, subgraphs
from .forms import form_of
from .graph import Moment, Piece, Unmergeable
from .resized import Resized
from .sequences import as_tensor
from .state import Slot, State

MOST_WAYS = 32
_INTERNAL = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, __file__))
_COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)

assumptions: dict[tuple[str, int, str], None] = {}
"""What the graph takes for granted: a file, a line, and what that line does."""


class TooManyWays(Exception):
    """Each of several tests in a row doubles the ways. They need a function each."""


@dataclass(eq=False)
class _Way:
    answers: list[bool]
    askers: set[CodeType]
    """The functions whose tests make ways."""
    passive: set[CodeType]
    """Those that could not join their own ways, and leave that to this one."""
    spare: int
    resized: Resized
    resizes: bool
    conditions: list[Node] = field(default_factory=list)
    moments: list[Moment] = field(default_factory=list)
    stretches: list[list[Node]] = field(default_factory=list)
    """The nodes before each test, and after the last."""
    inner: set[CodeType] = field(default_factory=set)
    """The functions inside this one that have joined their own ways."""
    is_of_other_sizes: bool = False
    """Whether the example's sizes take another way."""
    known: dict[Any, bool] = field(default_factory=dict)
    result: Any = None
    changes: dict[Slot, Any] = field(default_factory=dict)

    def ask(self, key: Any, condition: Callable[[], Tensor]) -> bool:
        if key not in self.known:
            self.conditions += graph.piece_since(self.moments[-1], [condition()]).outputs
            self.end_stretch()
            if len(self.answers) < len(self.conditions):
                self.answers.append(True)
                self.spare -= 1
            if self.spare < 0:
                raise TooManyWays(f"more than {MOST_WAYS} ways lead through this code")
            self.known[key] = self.answers[len(self.conditions) - 1]
        return self.known[key]

    def ask_size(self, number: Any) -> bool:
        answer = self.ask(test := graph.expression(number), lambda: truth(number))
        if (usual := graph.on_the_example(number)) is not None:
            self.is_of_other_sizes |= bool(usual) != answer
            self.resized.learn(test, answer, self.resizes and bool(usual) != answer)
        return answer

    def end_stretch(self) -> None:
        self.stretches.append(self.moments[-1].nodes_since())
        self.moments.append(Moment())


_running: list[_Way] = []


def branches(function: Callable[[], Any]) -> Callable[[], Any]:
    """During an export, the function's tests of tensors and sizes keep both sides."""
    return functools.partial(_call, function)


def _call(function: Callable[[], Any]) -> Any:
    if not graph.tracer():
        return function()
    if _running and function.__code__ in _running[-1].passive:
        _running[-1].askers.add(function.__code__)
        return function()
    if _running:
        _running[-1].inner.add(function.__code__)
    return every_way(function, [function])


def every_way(run: Callable[[], Any], functions: Sequence[Any], flags: bool = False) -> Any:
    """``run`` calls the ``functions``, in which the tests are."""
    onnx_exporter.prepare()
    state, start = State(functions), Moment()
    askers = {function.__code__ for function in functions}
    passive: set[CodeType] = set()
    first, resizes = None, False
    while True:
        tried: list[_Way] = []
        try:
            ways = _explore(run, askers, passive, state, start, tried, resizes)
            return _joined(ways, state, flags)
        except Exception as error:
            state.undo()
            start.rewind()
            is_apart = isinstance(error, Unmergeable)
            inner = vars(error).get("passive", set()) if is_apart else tried[-1].inner
            vars(error)["passive"] = askers | passive
            if not (is_apart or resizes) and tried[-1].is_of_other_sizes:
                resizes = True
            elif inner <= passive:
                raise error if first is None or is_apart else first from None
            else:
                passive |= inner
            first = first or (None if is_apart else error)


def truth(value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        return _size_test(value) if isinstance(value, graph.SYMBOLIC) else as_tensor(bool(value))
    value = value if value.dtype is torch.bool else value != 0
    test: Tensor = value.reshape(()) if value.ndim else value
    return test


def _size_test(value: Any) -> Tensor:
    """In tensors, since torch would settle it by what it has assumed on one of the ways."""
    node = graph.node_of(value)
    if node and node.target in _COMPARISONS:
        sides = (graph.value_of(side) if isinstance(side, Node) else side for side in node.args)
        return truth(node.target(*map(as_tensor, sides)))
    return truth(as_tensor(value))


def _explore(
    run: Callable[[], Any],
    askers: set[CodeType],
    passive: set[CodeType],
    state: State,
    start: Moment,
    tried: list[_Way],
    resizes: bool,
) -> list[_Way]:
    ways: list[_Way] = []
    waiting: list[list[bool]] = [[]]
    refusals: list[Exception] = []
    while waiting:
        given = waiting.pop()
        spare = MOST_WAYS - 1 - len(ways) - len(waiting)
        start.resume()
        way = _Way(list(given), set(askers), passive, spare, Resized(), resizes, moments=[Moment()])
        tried.append(way)
        try:
            with _asking(way), way.resized:
                way.result = run()
            way.end_stretch()
            ways.append(way)
        except Exception as error:
            if not (way.answers and (place := _raised_on_purpose(error))):
                raise
            refusals.append(error)
            way.moments[0].rewind()
            assumptions[*place, f"never raises {type(error).__name__}"] = None
        way.changes = state.undo()
        waiting += [[*way.answers[:at], False] for at in range(len(given), len(way.answers))]
    if not ways:
        raise refusals[0]
    return ways


def _raised_on_purpose(error: Exception) -> tuple[str, int] | None:
    """The ``raise`` or ``assert`` that it comes from."""
    last: Any = error.__traceback__
    while last.tb_next:
        last = last.tb_next
    code = last.tb_frame.f_code
    is_raise = dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    is_own = not code.co_filename.startswith(_INTERNAL)
    return (code.co_filename, last.tb_lineno) if is_raise and is_own else None


def _joined(ways: list[_Way], state: State, flags: bool) -> Any:
    first = ways[0]
    answers = zip(*(way.answers for way in ways), strict=False)
    shared = sum(1 for _ in itertools.takewhile(lambda each: len(set(each)) == 1, answers))
    same = _repeated(ways)
    slots = list(dict.fromkeys(slot for way in ways for slot in way.changes))
    values = [[way.result, *(way.changes.get(s, state.before(s)) for s in slots)] for way in ways]
    ends = [way.moments[-1] for way in ways]

    def identity(tensor: Tensor) -> Any:
        node = next(filter(None, (end.node_of(tensor) for end in ends)), None)
        return same.get(node, node) if node else id(tensor)

    first.moments[shared + 1].resume()
    forms = [form_of(each, flags, identity) for each in zip(*values, strict=True)]
    pieces = {}
    for way, end, own in zip(ways, ends, values, strict=True):
        end.resume()
        pairs = zip(forms, own, strict=True)
        piece = graph.piece_since(Moment(), (t for f, value in pairs for t in f.tensors(value)))
        pieces[way] = Piece(piece.nodes, [same.get(node, node) for node in piece.outputs])
    for again, node in same.items():
        again.replace_all_uses_with(node)
    graph.erase(same)
    first.moments[shared + 1].resume()
    outputs = map(graph.value_of, _tree(ways, 0, pieces).outputs)
    result, *merged = (form.value(outputs) for form in forms)
    state.write(dict(zip(slots, merged, strict=True)))
    return result


def _repeated(ways: list[_Way]) -> dict[Node, Node]:
    """Each way was traced from the start. Gives the first node for each that was traced again."""
    same, stretches = {}, dict[tuple[bool, ...], list[Node]]()
    for way in ways:
        for depth, nodes in enumerate(way.stretches):
            if (firsts := stretches.setdefault(tuple(way.answers[:depth]), nodes)) is nodes:
                continue
            if [node.op for node in firsts] != [node.op for node in nodes]:
                raise Unmergeable("the code does something else when it is run again")
            for again, node in zip(nodes, firsts, strict=True):
                graph.identify(again, node)
                same[again] = node
    return same


def _tree(ways: list[_Way], depth: int, pieces: dict[_Way, Piece]) -> Piece:
    first = ways[0]
    if depth == len(first.answers):
        rest = pieces[first]
    else:
        groups = ([way for way in ways if way.answers[depth] is side] for side in (True, False))
        rest, *other = (_tree(group, depth + 1, pieces) for group in groups if group)
        rest = subgraphs.choose(first.conditions[depth], rest, *other) if other else rest
    return Piece([*first.stretches[depth], *rest.nodes], rest.outputs)


@contextlib.contextmanager
def _asking(way: _Way) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for owner, name, replace in () if _running else _REPLACED:
            new = replace(getattr(owner, name), name)
            stack.enter_context(mock.patch.object(owner, name, new))
        # torch would look for the node of an assigned buffer, which may have moved into a branch.
        hooks = torch.nn.modules.module._global_buffer_registration_hooks
        stack.enter_context(mock.patch.dict(hooks, clear=True))
        _running.append(way)
        stack.callback(_running.pop)
        yield


def _is_asker(frame: FrameType, through_torch: bool = False) -> bool:
    for each, _ in traceback.walk_stack(frame):
        code = each.f_code
        if code in _running[-1].askers:
            return True
        is_internal = code.co_filename.startswith(_INTERNAL)
        if not (through_torch if is_internal else code.co_name.startswith("<")):
            break
    return False


def _tensor_test(plain: Any, name: str) -> Any:
    def test(tensor: Tensor) -> Any:
        if graph.tracer() and _is_asker(sys._getframe(1), True) and (node := graph.node_of(tensor)):
            return _running[-1].ask((node, tensor._version), lambda: truth(tensor))
        return plain(tensor)

    return test


def _number_test(plain: Any, name: str) -> Any:
    def test(number: Any) -> Any:
        if graph.expression(number).free_symbols and _is_asker(sys._getframe(1)):
            return _running[-1].ask_size(number)
        return plain(number)

    return test


def _comparison(plain: Any, name: str) -> Any:
    """torch takes every size to be above 0, and answers ``size == 0`` itself."""

    def compare(size: Any, other: Any) -> Any:
        result, test = plain(size, other), getattr(operator, name)
        is_about_zero = type(other) is int and test(0, other) != test(1, other)
        is_open = is_about_zero and graph.expression(size).free_symbols
        if is_open and _is_asker(sys._getframe(1)) and _is_settled(result):
            key = graph.expression(size), name, other
            return _running[-1].ask(key, lambda: test(as_tensor(size), other))
        return result

    return compare


def _is_settled(result: Any) -> bool:
    return not getattr(graph.expression(result), "free_symbols", None)


def _requirement(plain: Any, name: str) -> Any:
    """torch would take it for true of all sizes, and then find that the example is not."""

    def require(shapes: Any, condition: Any, *args: Any, **kwargs: Any) -> Any:
        if any(way.is_of_other_sizes for way in _running) and graph.fails_on_the_example(condition):
            raise RuntimeError(f"an op needs {condition}, which the example's sizes do not give")
        return plain(shapes, condition, *args, **kwargs)

    return require


def _assignment(plain: Any, name: str) -> Any:
    """torch reads ``x[index]`` at a symbolic index, but does not write it."""

    def assign(tensor: Tensor, index: Any, value: Any) -> None:
        parts = index if isinstance(index, tuple) else (index,)
        is_one = [isinstance(p, torch.SymInt) or getattr(p, "ndim", 1) == 0 for p in parts]
        if not (any(is_one) and graph.tracer()):
            plain(tensor, index, value)
        elif any(isinstance(p, Tensor | list) > one for p, one in zip(parts, is_one, strict=True)):
            pairs = zip(parts, is_one, strict=True)
            plain(tensor, tuple(as_tensor(p)[None] if one else p for p, one in pairs), value)
        else:
            target, value = tensor[index], as_tensor(value)
            target.copy_(value.reshape(value.shape[max(value.ndim - target.ndim, 0) :]))

    return assign


def _formatting(plain: Any, name: str) -> Any:
    """For the text of a warning or an error."""
    return lambda value, spec: "?" if spec else plain(value, spec)


_REPLACED = (
    (Tensor, "__bool__", _tensor_test),
    (Tensor, "__setitem__", _assignment),
    (graph.ShapeEnv, "guard_or_defer_runtime_assert", _requirement),
    *((kind, "__bool__", _number_test) for kind in graph.SYMBOLIC),
    *((torch.SymInt, f"__{test.__name__}__", _comparison) for test in _COMPARISONS),
    *((kind, "__format__", _formatting) for kind in (Tensor, *graph.SYMBOLIC)),
)
