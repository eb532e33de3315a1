"""Pairing the results of two runs one to one, by place, from the strictest likeness down."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass

from opcheck.results.identity import Place, operator_of, place_of
from opcheck.results.records import Result, Run

_Likeness = Callable[[Result, Place], Hashable]

_SAME_PLACE: tuple[_Likeness, ...] = (
    lambda result, place: (place, result.inputs),
    lambda result, place: place,
)
_MOVED: tuple[_Likeness, ...] = (
    # The module was renamed, or the sample renumbered.
    lambda result, place: (operator_of(result), place.code, result.inputs),
    lambda result, place: (operator_of(result), place.code),
    # The line was edited.
    lambda result, place: (place.sample, place.module),
)


@dataclass(frozen=True)
class ResultMatcher:
    """A place that passes in the other run has not moved, so it is never paired loosely."""

    old_passes: frozenset[tuple[str | None, Place]] = frozenset()
    new_passes: frozenset[tuple[str | None, Place]] = frozenset()

    @classmethod
    def between(cls, old: Run, new: Run) -> "ResultMatcher":
        # Another torch numbers its samples differently, so a pass there proves nothing.
        if new.sweep and old.versions.get("torch") != new.versions.get("torch"):
            return cls()
        return cls(_passing_places(old, new), _passing_places(new, old))

    def take_pairs(
        self, old: dict[int, Result], new: dict[int, Result], kind: Callable[[Result], Hashable]
    ) -> dict[int, Result]:
        """Remove the pairs of one kind from both sides. Gives the old partner by the new index."""
        partners: dict[int, Result] = {}
        for likeness in (*_SAME_PLACE, *_MOVED):
            if not old or not new:
                break
            loose = likeness in _MOVED
            waiting: defaultdict[Hashable, deque[int]] = defaultdict(deque)
            for index, result, place in _placed(old, self.new_passes if loose else frozenset()):
                waiting[kind(result), likeness(result, place)].append(index)
            for index, result, place in _placed(new, self.old_passes if loose else frozenset()):
                if queue := waiting.get((kind(result), likeness(result, place))):
                    partners[index] = old.pop(queue.popleft())
                    del new[index]
        return partners


def _placed(
    results: Mapping[int, Result], excluded: frozenset[tuple[str | None, Place]]
) -> list[tuple[int, Result, Place]]:
    return [
        (index, result, place)
        for index, result in results.items()
        if (result.op, place := place_of(result)) not in excluded
    ]


def _passing_places(run: Run, other: Run) -> frozenset[tuple[str | None, Place]]:
    in_question = {result.op for result in other.results if result.verdict != "pass"}
    # A pass has no location of its own.
    locations = {node.name: node.location for node in run.graph}
    return frozenset(
        (result.op, place_of(result, locations.get(result.node or "")))
        for result in run.nodes
        if result.verdict == "pass" and result.op in in_question
    )
