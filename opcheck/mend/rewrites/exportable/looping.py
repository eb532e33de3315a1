"""Loops whose length the inputs decide, as ``while_loop``s.

A step is first rehearsed, to learn which variables it changes and which of their sizes vary. torch
carries only tensors of one shape, so one that grows travels in a larger one, with its length.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import graph, subgraphs
from .branching import assumptions, every_way, truth
from .forms import UNSET, form_of
from .graph import Moment, Unmergeable
from .sequences import Lazy, as_size, as_tensor, lazy
from .state import Slot, State

BREAK = object()
"""What a step returns in place of ``break``."""

_MOST_REHEARSALS = 6
_MOST_UNROLLED = 16
_FIRST_ROOM = 128


def loop(items: Iterable[Any], step: Callable[[Any], Any], *others: Any) -> None:
    """``for item in items: step(item)``. Its tests are in ``step`` and in the ``others``."""

    def plainly() -> None:
        for item in items:
            if step(item) is BREAK:
                break

    if not graph.tracer():
        return plainly()
    functions = step, *others
    if (sequence := lazy(items)) is not None:
        state, start = State(functions), Moment()
        try:
            return _as_graph(_Loop(functions, lambda: True, step, sequence))
        except Exception:
            if not isinstance(sequence.length, int) or sequence.length > _MOST_UNROLLED:
                raise
        state.undo()
        start.rewind()
    items = list(items)
    every_way(plainly, functions, flags=True)
    return None


def loop_while(test: Callable[[], Any], step: Callable[[], Any]) -> None:
    """``while test(): step()``."""
    if graph.tracer():
        return _as_graph(_Loop((step, test), test, lambda _: step(), None))
    while test() and step() is not BREAK:
        pass
    return None


def collect(make: Callable[[Any], Any], items: Iterable[Any], keep: Any = None) -> Any:
    """``[make(item) for item in items if keep(item)]``."""
    made = []

    def step(item: Any) -> None:
        if keep is None or keep(item):
            made.append(make(item))

    loop(items, step, make, *filter(None, [keep]))
    return made


def _as_graph(one: "_Loop") -> None:
    going = every_way(lambda: truth(one.test()), one.functions, flags=True)
    try:
        one.rehearse()
    except Unmergeable:
        # The first step differs from the others, as where it finds None for a cache.
        going, one.first = one.advance(0), 1
        if one.sequence is None or not isinstance(one.sequence.length, int):
            code = one.functions[0].__code__
            assumptions[code.co_filename, code.co_firstlineno, "loops at least once"] = None
        one.rehearse()
    one.emit(going)


class _Loop:
    def __init__(
        self,
        functions: Sequence[Any],
        test: Callable[[], Any],
        step: Callable[[Any], Any],
        sequence: Lazy | None,
    ) -> None:
        self.functions, self.test, self.step, self.sequence = functions, test, step, sequence
        self.first = 0

    def advance(self, index: Any) -> Tensor:
        """One step. Returns whether another may follow."""
        item = None if self.sequence is None else self.sequence.at(index)
        going: Tensor = every_way(
            lambda: truth(self.step(item) is not BREAK and self.test()), self.functions, flags=True
        )
        return going

    def rehearse(self) -> None:
        self._state = State(self.functions)
        self._samples: list[dict[Slot, Any]] = [{}]
        self._learn()
        for _ in range(_MOST_REHEARSALS):
            start, pattern = Moment(), (self._slots, self._varying, self._dtypes)
            try:
                initial = self._tensors({})
                lengths = [as_tensor(initial[t].shape[axis]) for (t, axis), *_ in self._varying]
                sizes = self._enter(initial, lengths)
                self.advance(self._index(as_tensor(self.first)))
            finally:
                self._samples.append(self._state.undo())
                start.rewind()
            self._learn()
            if pattern == (self._slots, self._varying, self._dtypes):
                with graph.untraced():
                    after = self._tensors(self._samples[-1])
                ends = [after[t].shape[axis] for (t, axis), *_ in self._varying]
                self._growth = list(map(_growth, sizes, ends))
                return
        raise Unmergeable("a loop whose variables keep changing their type")

    def emit(self, going: Tensor) -> None:
        initial = self._tensors({})
        count = None if self.sequence is None else self.sequence.length
        if self._varying and (count is None or None in self._growth):
            room = [self._enough_room(going, initial)] * len(self._varying)
        else:
            room = [count * growth for growth in self._growth]  # type: ignore[operator]
        self._enter(*self._run(going, initial, room)[1:])

    def _learn(self) -> None:
        """The forms of the changed values, and their varying axes, in groups of equal size."""
        self._slots = list(dict.fromkeys(slot for sample in self._samples for slot in sample))
        values = [self._values(sample) for sample in self._samples]
        self._forms = [form_of(each, flags=True) for each in zip(*values, strict=True)]
        histories: list[tuple[Tensor, ...]] = []
        with graph.untraced():
            for form, each in zip(self._forms, zip(*values, strict=True), strict=True):
                taken = (form.tensors(value) for value in each if value is not UNSET)
                histories += zip(*taken, strict=True)
        groups: dict[Any, list[tuple[int, int]]] = {}
        for number, history in enumerate(histories):
            for axis, sizes in enumerate(zip(*(t.shape for t in history), strict=True)):
                key = tuple(map(graph.expression, sizes))
                if len(set(key)) > 1 or not graph.is_known(sizes[0]):
                    groups.setdefault(key, []).append((number, axis))
        self._varying, self._dtypes = list(groups.values()), [each[0].dtype for each in histories]

    def _values(self, changes: dict[Slot, Any]) -> list[Any]:
        return [changes.get(slot, self._state.before(slot)) for slot in self._slots]

    def _tensors(self, changes: dict[Slot, Any]) -> list[Tensor]:
        pairs = zip(self._forms, self._values(changes), strict=True)
        return [tensor for form, value in pairs for tensor in form.tensors(value)]

    def _enter(self, carried: Sequence[Tensor], lengths: Sequence[Tensor]) -> list[Any]:
        """Sets the variables, and returns the varying sizes."""
        tensors, sizes = [tensor.clone() for tensor in carried], list(map(as_size, lengths))
        for group, size in zip(self._varying, sizes, strict=True):
            for number, axis in group:
                tensors[number] = tensors[number].index_select(axis, torch.arange(size))
        rest = iter(tensors)
        values = [form.value(rest) for form in self._forms]
        self._state.write(dict(zip(self._slots, values, strict=True)))
        return sizes

    def _index(self, counter: Tensor) -> Any:
        if self.sequence is None:
            return None
        index = as_size(counter)
        torch._check(index < self.sequence.length)
        return index

    def _run(
        self, going: Tensor, initial: Sequence[Tensor], room: Sequence[Any]
    ) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """Returns whether all has had room, the tensors, and their lengths."""
        firsts = [group[0] for group in self._varying]
        limits = [initial[t].shape[a] + more for (t, a), more in zip(firsts, room, strict=True)]

        def pack(going: Tensor, counter: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
            lengths, fits = [as_tensor(tensors[t].shape[a]) for t, a in firsts], as_tensor(True)
            tensors = list(tensors)
            for group, length, limit in zip(self._varying, lengths, limits, strict=True):
                fits = fits & (length <= limit)
                for number, axis in group:
                    tensors[number] = _padded(tensors[number], axis, limit)
            going = going if self.sequence is None else going & (counter < self.sequence.length)
            return [going & fits if lengths else going, fits, counter, *lengths, *tensors]

        def unpack(carried: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            return carried[3 + len(firsts) :], carried[3 : 3 + len(firsts)]

        def step(carried: list[Tensor]) -> list[Tensor]:
            try:
                self._enter(*unpack(carried))
                going = self.advance(self._index(carried[2]))
            finally:
                changes = self._state.undo()
            return pack(going, carried[2] + 1, self._tensors(changes))

        results = subgraphs.repeat(pack(going, as_tensor(self.first), initial), step)
        return results[1], *unpack(results)

    def _enough_room(self, going: Tensor, initial: Sequence[Tensor]) -> Any:
        """With no bound on the growth, the loop is run with ever more room until all fits."""

        def attempt(carried: list[Tensor]) -> list[Tensor]:
            room = [as_size(carried[1])] * len(self._varying)
            fits, _, lengths = self._run(going, initial, room)
            longest = torch.stack(lengths).amax(0)
            return [~fits, torch.where(fits, carried[1], 4 * longest)]

        return as_size(subgraphs.repeat([as_tensor(True), as_tensor(_FIRST_ROOM)], attempt)[1])


def _growth(before: Any, after: Any) -> int | None:
    """The most that one step adds, if that is a plain number."""
    steps = [each - graph.expression(before) for each in graph.alternatives(after)]
    bounds = list(map(graph.upper_bound, steps))
    return None if None in bounds else max(0, *filter(None, bounds), 0)


def _padded(tensor: Tensor, axis: int, size: Any) -> Tensor:
    filler = tensor.new_zeros(*tensor.shape[:axis], 1, *tensor.shape[axis + 1 :])
    places = torch.arange(size).minimum(as_tensor(tensor.shape[axis]))
    return torch.cat([tensor, filler], axis).index_select(axis, places)
