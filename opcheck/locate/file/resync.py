"""Finding the way again after a fault, whose output may be like nothing in the reference.

The test is an experiment: put a value of the reference in place of a suspect, and see whether the
nodes after it are right then.
"""

import heapq
from collections import ChainMap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from opcheck.judge import limits
from opcheck.locate.file.matching import Counterpart, Lineage, Matcher, form_of
from opcheck.locate.file.stepping import FileStepper
from opcheck.locate.file.walk import Walk
from opcheck.models.trace import Entry, is_distinctive, layers_before, nearby
from opcheck.onnx_graph import op_kinds
from opcheck.onnx_graph.arrays import is_float
from opcheck.onnx_graph.file import Node

_LOOKAHEAD = 24
"""A fused op may be a dozen nodes in the file, and three times that with quantization."""
_ONLY_MOVE = op_kinds.MOVES | {"Gather"}
_SHARE_OF_A_MOVE = 0.25
_MOST_SUSPECTS = 48
_MOST_CONSIDERED = 64
_MOST_LAYERS_FUSED = 3
_MOST_BY_LIKENESS, _MOST_BY_DISTANCE = 2, 3


@dataclass(frozen=True)
class Pin:
    """A value of the file that should be this entry, in this shape."""

    name: str
    entry: Entry
    shape: tuple[int, ...]


class Resync:
    def __init__(self, walk: Walk, stepper: FileStepper, matcher: Matcher) -> None:
        self._walk, self._file = walk, walk.file
        self._stepper, self._matcher = stepper, matcher
        self._tried: dict[str, int] = {}
        self._pinned: set[str] = set()

    def after(self, node: Node) -> Pin | None:
        """Looks only when the node could not run, or nothing was recognised for long."""
        walk = self._walk
        lost = [n for n in node.outputs if n in walk.lineages and n not in walk.matches]
        if any(name not in walk.values for name in lost):
            return self.find(lost, node.index)
        depth = max((walk.lineages[name].depth for name in lost), default=0)
        if depth < 2 * _LOOKAHEAD or depth % (_LOOKAHEAD // 2):
            return None
        return self.find(lost, node.index, deepest=depth - _LOOKAHEAD)

    def behind(self, name: str) -> Pin | None:
        """A fault among the values of a stretch that has just ended further off than it should."""
        return self.find([name], self._file.producers[name].index, doubts_matches=False)

    def find(
        self,
        lost: Sequence[str],
        last: int,
        deepest: float = float("inf"),
        doubts_matches: bool = True,
    ) -> Pin | None:
        """The earliest value behind the lost ones whose replacement puts later ones right."""
        walk = self._walk
        nodes = {node for name in lost for node in walk.stretch(name)}
        read = {name for node in nodes for name in node.inputs}
        suspects = [
            name
            for name in read.union(lost)
            if name in walk.values and name in self._file.producers
            if name not in self._tried and name not in self._pinned and self._is_suspect(name)
            if (doubts_matches if name in walk.matches else walk.lineages[name].depth <= deepest)
        ]
        suspects.sort(key=self._turn)
        for name in suspects[:_MOST_SUSPECTS]:
            self._tried[name] = self._file.producers[name].index
            for pin in self._guesses(name):
                if not self._comes_later(pin) and (confirmed := self._confirmed(pin, last)):
                    self._pinned.add(confirmed.name)
                    return confirmed
        return None

    def forget_from(self, position: int) -> None:
        self._tried = {name: index for name, index in self._tried.items() if index < position}

    def _turn(self, name: str) -> tuple[int, bool, str]:
        """In noise, a product would pass the test without its bias, so the sum goes first."""
        walk = self._walk
        tail = walk.tail(name) if walk.lineages[name].kind and name not in walk.matches else []
        return [self._file.producers[name], *tail][-1].index, bool(tail), name

    def _is_suspect(self, name: str) -> bool:
        walk = self._walk
        if name not in walk.matches:
            return bool(walk.lineages[name].reach)
        # It is a value of the reference, but maybe not the one that its readers should get.
        outputs = (each for reader in self._file.readers[name] for each in reader.outputs)
        return bool(walk.lineages[name].reach) and not any(each in walk.matches for each in outputs)

    def _comes_later(self, pin: Pin) -> bool:
        """Whether the value is right as it is, and a later one is already much like the entry.

        A norm gives the same on its own output, so the experiment would pass all the same.
        """
        walk, root = self._walk, pin.entry.root
        match = walk.matches.get(pin.name)
        if (
            match is None
            or match.entry.root is root
            or root.error_of(match.actual) < limits.NEAR_AFTER_A_FAULT
        ):
            return False
        later = (
            name
            for node in self._following(pin.name, len(self._file.nodes) - 1)
            for name in node.outputs
        )
        values = (self._stepper.real(n, walk.values[n]) for n in later if n in walk.values)
        return any(root.error_of(value) < limits.NEAR_AFTER_A_FAULT for value in values)

    def _guesses(self, name: str) -> Iterator[Pin]:
        walk = self._walk
        match, lineage = walk.matches.get(name), walk.lineages[name]
        real = self._stepper.real(name, walk.values[name])
        if match and all(form.value.shape != real.shape for form in match.entry.forms):
            yield from self._in_shapes(name, match.entry.root, real.shape, lineage)
        near = nearby([*lineage.sources, *([match.entry] if match else [])])
        free = [
            root
            for root in near
            if root not in walk.claimed and is_float(root.value) == is_float(real)
            # Not an op's by-product, such as a norm's statistics.
            if any(form.readers or form in walk.trace.outputs for form in root.forms)
        ]
        # In a model of equal blocks, any block's values would pass the test.
        own = sum(
            op_kinds.is_product(n.op_type) or "Gather" in n.op_type or "Embed" in n.op_type
            for node in walk.stretch(name)
            for n in op_kinds.nested(node.raw)
        )
        most = 1 if match else _MOST_LAYERS_FUSED * own
        free = [
            root for root in free[:_MOST_CONSIDERED] if layers_before(root, walk.claimed) <= most
        ]
        estimates = walk.trace.alike(real)
        alike = sorted((root for root in free if root in estimates), key=estimates.__getitem__)
        nearest = sorted(free, key=lambda root: (near[root] + (root not in estimates), root.index))
        # A node may spoil a value that it should leave alone, as a scale of ones does.
        same = [each.root for each in lineage.sources if each.root in estimates and not match]
        same = same if len(lineage.sources) == 1 and lineage.depth <= 2 and not own else []
        roots = [*alike[:_MOST_BY_LIKENESS], *nearest[:_MOST_BY_DISTANCE], *same]
        # Where nothing is left of a value, a later layer's may be more like it by chance.
        roots.sort(
            key=lambda root: (
                layers_before(root, walk.claimed) > max(own, 1)
                and estimates.get(root, 1) > limits.NEAR_AFTER_A_FAULT
            )
        )
        for root in dict.fromkeys(roots):
            yield from self._in_shapes(name, root, real.shape, lineage)

    def _in_shapes(
        self, name: str, root: Entry, shape: tuple[int, ...], lineage: Lineage
    ) -> Iterator[Pin]:
        form = form_of(root, shape, lineage)
        if form.value.shape == shape:
            yield Pin(name, form, shape)
            return
        same_rank = {each.value.shape: each for each in root.forms if each.value.ndim == len(shape)}
        yield from (Pin(name, each, own) for own, each in same_rank.items())
        if root.value.size == self._walk.values[name].size and name not in self._walk.matches:
            yield Pin(name, root, shape)

    def _confirmed(self, pin: Pin, last: int) -> Pin | None:
        walk, stepper, root = self._walk, self._stepper, pin.entry.root
        right = stepper.stored_like(pin.name, root.value.reshape(pin.shape), walk.values[pin.name])
        values = ChainMap({pin.name: right}, walk.values)
        lineages = {pin.name: Lineage.starting_at(pin.entry, walk.lineages[pin.name].reach, right)}
        is_near = (
            root.error_of(stepper.real(pin.name, walk.values[pin.name])) < limits.NEAR_AFTER_A_FAULT
        )
        moves_agree = False
        for node in self._following(pin.name, last):
            needs = stepper.needs(node)
            if not all(name in values for name in needs):
                continue
            outputs = stepper.run(node, values, {}).outputs
            inputs = [lineages.get(name) or walk.lineage_of(name) for name in needs]
            lineage = stepper.lineage(node, inputs, outputs)
            values.update(outputs)
            for name, array in outputs.items():
                lineages[name] = lineage
                match = self._matcher.best(stepper.real(name, array), lineage, walk.claimed)
                if match is None or not self._improves_lineup(name, match):
                    continue
                if match.entry.root is root:
                    passes_on = node.op_type not in op_kinds.MOVES | op_kinds.ROUNDINGS
                    if (passes_on or node.op_type == "Identity") and match.error <= limits.LINED_UP:
                        pin = self._moved(pin, name, match, array.shape)
                elif lineage.computes:
                    return pin
                else:
                    moves_agree = True
        return pin if moves_agree and is_near and pin.name not in walk.matches else None

    def _moved(self, pin: Pin, name: str, match: Counterpart, shape: tuple[int, ...]) -> Pin:
        """A node that leaves the right value alone is the one that should have made it."""
        sole = [each.outputs for each in self._file.readers[pin.name]] == [(name,)]
        return Pin(name, match.entry, shape) if sole and name not in self._pinned else pin

    def _improves_lineup(self, name: str, match: Counterpart) -> bool:
        walk = self._walk
        if match.entry.root in walk.claimed or not is_distinctive(match.actual):
            return False
        if name not in walk.values:
            return True
        before = match.entry.error_of(self._stepper.real(name, walk.values[name]))
        return before > limits.TIMES_BETTER * match.error

    def _following(self, name: str, last: int) -> Iterator[Node]:
        """In order, the nearest nodes that depend on the value and that the walk has passed."""
        file, walk = self._file, self._walk
        waiting = sorted({node.index for node in file.readers.get(name, ())})
        seen, counted = set(waiting), 0.0
        while waiting and waiting[0] <= last and counted < _LOOKAHEAD:
            node = file.nodes[heapq.heappop(waiting)]
            if self._stepper.runs_alone(node):
                if any(walk.lineage_of(each).reach for each in node.outputs):
                    counted += _SHARE_OF_A_MOVE if node.op_type in _ONLY_MOVE else 1
                yield node
            for output in node.outputs:
                for reader in () if output in walk.matches else file.readers.get(output, ()):
                    if reader.index not in seen:
                        seen.add(reader.index)
                        heapq.heappush(waiting, reader.index)
