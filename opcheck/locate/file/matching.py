"""Finding the reference's value that a value of the file stands for. Values decide, not names."""

import functools
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from opcheck.judge import limits
from opcheck.models.trace import Entry, Trace, between, is_distinctive, layers_before, nearby
from opcheck.onnx_graph import narrow
from opcheck.onnx_graph.arrays import is_float
from opcheck.runtimes.protocol import Array

_MOST_COMPARED = 4


@dataclass(frozen=True)
class Lineage:
    """What lies between a value of the file and the last values that were lined up."""

    sources: frozenset[Entry] = frozenset()
    reach: int = 0
    """As in ``Entry``."""
    depth: int = 0
    """The longest chain of nodes."""
    kind: str = ""
    """The coarsest narrow kind."""
    has_layer: bool = False
    computes: bool = False
    """Whether any node does more than to move or to round."""

    @classmethod
    def starting_at(cls, entry: Entry, reach: int, stored: Array) -> "Lineage":
        """The file may hold even the reference's value in fewer bits."""
        is_quantized = is_float(entry.value) and not is_float(stored)
        kind = (
            f"int{min(16, 8 * stored.itemsize)}" if is_quantized else narrow.kind_of_array(stored)
        )
        return cls(frozenset([entry]), reach, kind=kind)

    @classmethod
    def joined(cls, lineages: Iterable["Lineage"]) -> "Lineage":
        parts = list(lineages)
        reach = 0
        for part in parts:
            reach |= part.reach
        return cls(
            frozenset().union(*(part.sources for part in parts)),
            reach,
            max((part.depth for part in parts), default=0),
            narrow.coarsest(part.kind for part in parts),
            any(part.has_layer for part in parts),
            any(part.computes for part in parts),
        )


@dataclass(frozen=True)
class Counterpart:
    """A value of the file, lined up."""

    entry: Entry
    error: float
    actual: Array
    """What the file's nodes gave, from the reference's values."""
    lineage: Lineage
    pinned: bool = False
    """It is further off than rounding explains, or too far to be recognised but by experiment."""


class Matcher:
    def __init__(self, trace: Trace, slack: float) -> None:
        self._trace = trace
        self._slack = slack
        self._nearby = functools.lru_cache(maxsize=64)(nearby)

    def tolerance(self, lineage: Lineage) -> float:
        return max(self._slack, limits.WITHIN_SIGHT[lineage.kind])

    def best(
        self, array: Array, lineage: Lineage, claimed: Collection[Entry]
    ) -> Counterpart | None:
        if not lineage.reach and not (is_float(array) and array.size > 1 and is_distinctive(array)):
            return None
        estimates = self._trace.alike(array)
        only_rounds = lineage.kind and not lineage.computes and not lineage.has_layer
        if not only_rounds and min(
            estimates.values(), default=math.inf
        ) > limits.SAMPLE_SLACK * self.tolerance(lineage):
            return None
        near = self._nearby(lineage.sources)
        if lineage.kind and not lineage.reach:
            # A quantized table of positions has no source to be near.
            near = {root: 1 for root in estimates if not root.reach}
        from_afar = [
            root for root, estimate in estimates.items() if estimate < limits.ALIKE_FROM_AFAR
        ]
        roots = {root for root in near if root in estimates}
        roots.update(from_afar if from_afar and is_distinctive(array) else ())

        def closeness(root: Entry) -> tuple[bool, bool, int, int]:
            taken = root in claimed and (lineage.computes or near.get(root) != 0)
            return root.reach != lineage.reach, taken, near.get(root, len(near)), root.index

        likely = sorted(
            roots, key=lambda root: (max(limits.LINED_UP, estimates[root]), closeness(root))
        )
        most = 3 * max(
            self.tolerance(lineage), *(estimates[root] for root in likely[:1]), limits.TIED_ERROR
        )
        errors = {r: r.error_of(array) for r in likely[:_MOST_COMPARED] if estimates[r] <= most}
        least = min(errors.values(), default=math.inf)
        if least <= limits.LINED_UP:
            # A batch norm with fresh statistics moves a value by less than rounding may, yet shows.
            root = min(
                (r for r in errors if errors[r] <= max(limits.TIED_ERROR, 2 * least)), key=closeness
            )
            return Counterpart(form_of(root, array.shape, lineage), errors[root], array, lineage)
        if not is_float(array):
            return None

        sources = {source.root for source in lineage.sources}
        tied = [r for r in errors if r in near and errors[r] <= limits.TIED_IN_NOISE * least]
        if len(tied) > 1:
            tied.sort(key=lambda root: (_needs_more(root, sources, claimed), errors[root]))
        if only_rounds:
            # Nothing else was done to its source, however little is left of that.
            tied += (root for root in sources if root in estimates)
            errors |= {root: root.error_of(array) for root in tied if root not in errors}
        for root in tied:
            if self._is_rounded(root, errors[root], lineage, claimed):
                form, is_lost = form_of(root, array.shape, lineage), errors[root] == math.inf
                return Counterpart(form, errors[root], array, lineage, pinned=is_lost)
        return None

    def _is_rounded(
        self, root: Entry, error: float, lineage: Lineage, claimed: Collection[Entry]
    ) -> bool:
        if any(source.root is root for source in lineage.sources):
            only_rounds = lineage.kind and not lineage.computes and not lineage.has_layer
            return bool(only_rounds) and len(lineage.sources) == 1
        # Half-way through a norm or a residual, a value is still much like an earlier one.
        if error > self.tolerance(lineage) or (lineage.computes and root in claimed):
            return False
        return lineage.has_layer or not layers_before(root, claimed)


def _needs_more(root: Entry, sources: Collection[Entry], claimed: Collection[Entry]) -> bool:
    """Whether the reference computes it from a value that the file's nodes did not read."""
    read = (each.root for op in between(claimed, root) for each in op.inputs if each.reach)
    return root not in sources and any(each in claimed and each not in sources for each in read)


def form_of(root: Entry, shape: tuple[int, ...], lineage: Lineage) -> Entry:
    """Of the equal entries, the one that the file's value is most likely to mean."""
    last = max((each.index for each in lineage.sources if each.root is root), default=-1)
    return min(
        root.forms,
        key=lambda form: (
            form.value.shape != shape,
            form.reach != lineage.reach,
            form.index <= last,
        ),
    )
