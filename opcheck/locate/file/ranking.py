"""What each narrow layer costs at the output, when it alone is narrow."""

import heapq
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from opcheck.judge import limits
from opcheck.locate.file.stretches import Stretch
from opcheck.models.trace import Entry
from opcheck.onnx_graph import narrow
from opcheck.onnx_graph.arrays import as_float, is_float
from opcheck.onnx_graph.file import Node
from opcheck.onnx_graph.quantized import Unit
from opcheck.runtimes.protocol import Array
from opcheck.support.progress import OnProgress

_LEAST_RUNS, _MOST_RUNS = 24, 64
_AFFORDABLE_ELEMENTS = 2e9
"""Of activations and weights, over all runs."""
_SHARE_ALONE = 0.5


@dataclass(eq=False)
class Layer:
    """The stretches of one module and line that round."""

    maker: Stretch
    """The first of them that computes something."""
    stretches: list[Stretch] = field(default_factory=list)
    db: float = np.inf
    """The output's ratio with only this layer narrow. Of a layer that was not run alone, a share
    of its group's noise."""
    measured: bool = False
    unit: Unit | None = None
    """Where the file itself was run with this layer alone narrow."""
    cause: str = ""
    why: str = ""
    """The cause, in words."""

    @property
    def worst(self) -> Stretch:
        return max(self.stretches, key=lambda stretch: stretch.match.error)

    @property
    def title(self) -> str:
        module, node = self.maker.module, self.unit.node if self.unit else self.maker.principal
        if not module:
            return narrow.name_before_quantization(node)
        is_own = any(op.is_layer for op in self.maker.ops)
        return module if is_own else f"{module} ({node.op_type})"

    @property
    def nodes_to_exclude(self) -> list[Node]:
        own = [node for stretch in self.stretches for node in stretch.narrow_nodes]
        return [self.unit.node] if self.unit else own

    @property
    def names_to_exclude(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(map(narrow.name_before_quantization, self.nodes_to_exclude)))

    def errors(self) -> dict[Entry, Array]:
        """A value that is rounded again and again on one grid is off only once."""
        found: dict[Entry, Array] = {}
        rounded: set[Entry] = set()
        for stretch in sorted(self.stretches, key=lambda each: -each.match.error):
            entry, lineage = stretch.match.entry.root, stretch.match.lineage
            only_rounds = not (lineage.computes or lineage.has_layer)
            if only_rounds and entry in rounded:
                continue
            rounded.update([entry] if only_rounds else ())
            with np.errstate(all="ignore"):
                error = as_float(stretch.match.actual).reshape(-1) - as_float(entry.value).reshape(
                    -1
                )
            error = np.nan_to_num(error, posinf=0, neginf=0)
            if entry.masked is not None:
                error[entry.masked] = 0
            found[entry] = found.get(entry, 0) + error
        return found


def layers_of(stretches: Sequence[Stretch]) -> list[Layer]:
    layers: dict[object, Layer] = {}
    first: dict[Entry, Stretch] = {}
    for stretch in stretches:
        match, maker = stretch.match, stretch.maker
        if not (maker.match.lineage.computes or maker.match.lineage.has_layer):
            maker = first.get(match.entry.root, maker)
        first.setdefault(match.entry.root, maker)
        comparable = is_float(match.actual) and match.actual.size == match.entry.value.size
        if match.error > limits.LINED_UP and comparable and match.entry.root.key is not None:
            place = maker.module, maker.location, maker.principal.op_type
            key = place if maker.module or maker.location else maker
            layers.setdefault(key, Layer(maker)).stretches.append(stretch)
    return list(layers.values())


def runs_affordable(entries: Sequence[Entry]) -> int:
    elements = sum(e.value.size for e in entries if e.root is e and e.op and not e.weight)
    weights = {w.weight: w.value.size for entry in entries for w in entry.inputs if w.weight}
    return int(
        np.clip(
            _AFFORDABLE_ELEMENTS / (1 + elements + sum(weights.values())), _LEAST_RUNS, _MOST_RUNS
        )
    )


def rank(
    layers: Sequence[Layer],
    cost: Callable[[Sequence[Layer]], float],
    most_runs: int,
    progress: OnProgress,
) -> list[Layer]:
    """Worst first. The number of runs is bounded, so that the cost grows as the model does.

    The layers that are furthest off run alone. The others run together, and the noisiest group
    is halved for as long as runs are left.
    """
    ordered = sorted(layers, key=lambda layer: -layer.worst.match.error)
    alone = len(ordered) if len(ordered) <= most_runs else int(most_runs * _SHARE_ALONE)
    groups: list[tuple[float, int, list[Layer]]] = []
    numbers = itertools.count()

    def measure(group: list[Layer]) -> None:
        progress("Ranking the layers", number := next(numbers), min(most_runs, len(ordered)))
        db = cost(group)
        powers = np.clip([layer.worst.match.error for layer in group], limits.LINED_UP, 1e3) ** 2
        for layer, share in zip(group, powers / powers.sum(), strict=True):
            layer.db, layer.measured = db - 10 * float(np.log10(share)), len(group) == 1
        if len(group) > 1:
            heapq.heappush(groups, (db, number, group))

    for group in filter(None, [*([layer] for layer in ordered[:alone]), ordered[alone:]]):
        measure(group)
    for _ in range((most_runs - alone - 1) // 2):
        if groups:
            for half in _halves(heapq.heappop(groups)[2]):
                measure(half)
    return sorted(layers, key=lambda layer: layer.db)


def _halves(group: list[Layer]) -> Iterator[list[Layer]]:
    yield group[: len(group) // 2]
    yield group[len(group) // 2 :]
