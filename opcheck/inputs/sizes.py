"""The whole model at other sizes: near the example, at its bounds, and far from it."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from functools import cached_property

from opcheck.fx import tensors
from opcheck.inputs.clues import Clues
from opcheck.inputs.knife_edges import knife_edges
from opcheck.inputs.materialized import seed_with
from opcheck.inputs.ordinary import with_new_rows
from opcheck.inputs.shapes import Axis
from opcheck.inputs.symbols import Sizes
from opcheck.judge import limits
from opcheck.judge.case import Case, Origin

Budget = tuple[float, float]
"""Seconds and bytes."""


class SizeCases:
    """The example, cut or repeated. Sizes that the reference rejects are left out."""

    def __init__(self, clues: Clues, example: Case, seed: int) -> None:
        self._clues, self._reference, self.axes = clues, clues.reference, clues.axes
        self._example, self._seed = example, seed
        self._tried: list[Sizes] = []
        self._costs: dict[Axis, tuple[int, Budget]] = {}
        """For each dimension, its largest size so far, and what that cost."""
        self.caveats: list[str] = []

    def all(self) -> Iterator[Case]:
        if not (dimensions := self.axes.dimensions):
            return
        yield from self.near
        for dimension in dimensions:
            yield from self._at_bounds(dimension)
        clued = itertools.islice(self._clues.sizes(self._tried), 2 * limits.AIMED_SIZES)
        yield from itertools.islice(_each(map(self._aimed, clued)), limits.AIMED_SIZES)
        for dimension in dimensions:
            yield from self._far(dimension)
        yield from self._past_integers()
        yield from itertools.islice(_each(self._on_knife_edges()), limits.MOST_KNIFE_EDGES)
        if not self._tried:
            self.caveats.append("The model rejects every other size that was tried.")

    @cached_property
    def near(self) -> list[Case]:
        return list(_each(map(self.first, self.axes.other_sizes())))

    @cached_property
    def emptied(self) -> list[Case]:
        cases = (self.first(each, "edge", "unusual") for each in self.axes.empty_sizes())
        return list(_each(cases))

    def tried(self, cases: Iterable[Case]) -> dict[str, tuple[int, ...]]:
        """By dimension, with the example's."""
        seen = [case.sizes for case in cases if case.sizes]
        return {
            dimension.name: tuple(sorted({self._size(dimension, each) for each in (None, *seen)}))
            for dimension in (self.axes.dimensions if seen else ())
        }

    def first(
        self,
        candidates: Iterable[Sizes],
        probe: str = "shapes",
        origin: Origin = "derived",
        mixes: bool = False,
    ) -> Case | None:
        """The first that the reference accepts, unless an earlier one was tried before."""
        for sizes in itertools.takewhile(lambda each: each not in self._tried, candidates):
            if case := self.at(sizes, probe, origin, mixes):
                self._tried += [sizes] * (origin == "derived")
                return case
        return None

    def at(
        self, sizes: Sizes, probe: str = "shapes", origin: Origin = "derived", mixes: bool = False
    ) -> Case | None:
        trigger = self.axes.describe(sizes)
        seed_with(self._seed, trigger)
        inputs = self.axes.resize(self._example.inputs, sizes)
        if mixes:
            inputs = list(map(with_new_rows, inputs, self._example.inputs))
        case = Case(probe, [inputs], origin, trigger, sizes)
        if origin == "unusual" and not self._clues.can_take(case.steps)[0]:
            return None
        return None if self._reference.accepted(case) is None else case

    def is_within(self, budget: Budget, sizes: Sizes) -> bool:
        seconds, size = self._cost(self._example)
        for dimension in self.axes.dimensions:
            wanted, example = self._size(dimension, sizes), self._size(dimension)
            if wanted > example:
                # From the largest run so far, since a small one is mostly overhead.
                known, cost = self._costs.get(dimension, (example, (seconds, size)))
                growth = max(1.0, wanted / max(known, 1))
                exponent = limits.COST_EXPONENT if dimension.axis else 1
                seconds = max(seconds, cost[0]) * growth**exponent
                size = max(size, cost[1]) * growth
        return seconds <= budget[0] and size <= budget[1] and self.axes.is_affordable(sizes)

    def _at_bounds(self, dimension: Axis) -> Iterator[Case]:
        """With the other dimensions as in the example."""
        declared, with_size = dimension.declared, self.axes.with_size
        if declared.states_lower:
            yield from _each([self.first(with_size(dimension, declared.lower))])
        else:
            yield from self._empty_cache(dimension)
        if declared.states_upper:
            yield from _each([self._aimed(with_size(dimension, declared.upper))])

    def _empty_cache(self, dimension: Axis) -> Iterator[Case]:
        """An empty batch or an empty text is of no use, but every generation has an empty past.

        It is one if the model still answers, and either adds to that size or has a path for it.
        """
        own = {(axis.leaf, axis.axis) for axis in self.axes.axes if axis.size == dimension.size}
        has_others = len(tensors.tensors_in(list(self._example.inputs))) > len(dict(own))
        is_meant = dimension.declared.may_state_lower or (has_others and dimension.axis)
        for case in _each(map(self.at, self.axes.with_size(dimension, 0)[: bool(is_meant)])):
            outputs = tensors.tensors_in(self._reference.expected(case))
            if all(each.numel() and each.isfinite().all() for each in outputs) and (
                any(own & habits.joined for habits in self._clues.habits())
                or self._clues.has_path_for_empty(dimension, case)
            ):
                self._tried += filter(None, [case.sizes])
                yield case

    def _far(self, dimension: Axis) -> Iterator[Case]:
        """In long steps, for as far as this dimension's share of the budget goes."""
        seconds, most_bytes = limits.FAR_BUDGET
        seconds /= len(self.axes.dimensions)
        size = self._size(dimension)
        has_grown = any(self._size(dimension, sizes) > size for sizes in self._tried)
        while size < limits.FAR_SIZE:
            # One that takes only multiples of its example has to grow once, whatever that costs.
            budget = (seconds, most_bytes) if has_grown else limits.AIMED_BUDGET
            steps = range(limits.FAR_GROWTH if has_grown else 2, 1, -1)
            wanted = (min(times * max(size, 2), limits.FAR_SIZE) for times in steps)
            fitting = [n for n in wanted if self._fits(dimension, n, budget)]
            # Not a round size, if it can be helped. A table of positions may end before the first.
            tries = [fitting[0] + 3, fitting[0], fitting[len(fitting) // 2]] if fitting else []
            aims = [each for n in tries for each in self.axes.with_size(dimension, n)]
            mixes = not (self._clues.is_lossy or self._clues.has_foreign_ops)
            case = (mixes and self.first(aims, mixes=True)) or self.first(aims)
            if case is None or case.sizes is None:
                return
            size, has_grown = self._size(dimension, case.sizes), True
            self._costs[dimension] = size, self._cost(case)
            seconds -= self._cost(case)[0]
            yield case

    def _past_integers(self) -> Iterator[Case]:
        """On both sides of each that the model or the file holds a size or a position against."""
        habits = self._clues.habits()
        bounds = {n for each in habits for n in each.bounds if n >= limits.SMALLEST_BOUND}
        cuts = {n for each in habits for n in each.cuts}
        dimensions = [each for each in self.axes.dimensions if each.axis] or self.axes.dimensions
        for dimension in dimensions:
            reach = max(self._size(dimension, each) for each in (self.axes.example, *self._tried))
            near = [size for n in sorted(bounds) if n < reach for size in (n, n + 1)]
            for size in near[: limits.AIMED_SIZES]:
                yield from _each([self._aimed(self.axes.with_size(dimension, size))])
            # What starts at a size stays, so the largest one that can be tried does for all.
            beyond = sorted(n for n in bounds | cuts if n + 2 > reach)[: limits.AIMED_SIZES]
            fits = functools.partial(self._fits, dimension, budget=limits.AIMED_BUDGET)
            wanted = (
                size
                for n in reversed(beyond)
                for size in (n + n // 4 + 2, n + 2)
                if fits(size) or (n in bounds and size == n + 2)
            )
            cases = (self._aimed(self.axes.with_size(dimension, size)) for size in wanted)
            yield from itertools.islice(_each(cases), 1)

    def _on_knife_edges(self) -> Iterator[Case | None]:
        """The input of a resize is taken to grow in step with the same axis of the model's."""
        tries = (
            (dimension, size * self._size(dimension) // resize.before)
            for resize in dict.fromkeys(self._reference.habits.resizes)
            for dimension in self.axes.dimensions
            if dimension.axis == resize.axis and resize.before
            # One that goes to the size of another tensor keeps its ratio.
            if resize.factor
            or resize.after % resize.before
            or resize.before == self._size(dimension)
            for size in knife_edges(resize)
        )
        for dimension, size in itertools.islice(tries, 2 * limits.MOST_KNIFE_EDGES):
            if self._fits(dimension, size, limits.AIMED_BUDGET):
                yield self.first(self.axes.with_size(dimension, size))

    def _aimed(self, candidates: list[Sizes]) -> Case | None:
        affordable = [sizes for sizes in candidates if self.is_within(limits.AIMED_BUDGET, sizes)]
        if candidates and not affordable:
            sizes = self.axes.describe(candidates[0])
            self.caveats += [
                f"The model or its bounds name a size near {sizes}, which costs too much to try."
                " Give such an input with --inputs to get it checked."
            ] * (len(self.caveats) < 3)
        return self.first(affordable)

    def _fits(self, dimension: Axis, size: int, budget: Budget) -> bool:
        return any(
            self.is_within(budget, each) for each in self.axes.with_size(dimension, size)[:1]
        )

    def _cost(self, case: Case) -> Budget:
        outputs = self._reference.expected(case)
        return self._reference.answer(case).seconds, tensors.byte_size([*case.inputs, *outputs])

    def _size(self, dimension: Axis, sizes: Sizes | None = None) -> int:
        return self.axes.size_of(dimension, sizes or self.axes.example)


def _each(cases: Iterable[Case | None]) -> Iterator[Case]:
    return (case for case in cases if case is not None)
