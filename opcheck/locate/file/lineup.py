"""Walking through a file, and putting the reference's value in wherever one is recognised.

Each stretch between two such values then runs on right inputs, so its error is its own.
"""

import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from opcheck.judge import limits
from opcheck.judge.nearness import relative_error
from opcheck.locate.file.allowance import allowance_of
from opcheck.locate.file.matching import Counterpart, Lineage, Matcher
from opcheck.locate.file.moved_scales import is_undone_later
from opcheck.locate.file.resync import Pin, Resync
from opcheck.locate.file.stepping import FileStepper
from opcheck.locate.file.walk import Walk
from opcheck.models.trace import Entry, Trace
from opcheck.onnx_graph import op_kinds, subgraphs
from opcheck.onnx_graph.arrays import as_float, is_float
from opcheck.onnx_graph.file import Node
from opcheck.onnx_graph.stepping import NodeRun, overflows
from opcheck.runtimes.protocol import Array
from opcheck.support.progress import OnProgress


class LineUp:
    def __init__(
        self,
        stepper: FileStepper,
        trace: Trace,
        inputs: Mapping[str, tuple[Array, int]],
        outputs: Mapping[str, Entry],
        *,
        slack: float = limits.LINED_UP,
        file_runs: bool = True,
    ) -> None:
        """``inputs`` are the feeds, each with its position among the reference's."""
        self._stepper, self._file, self._outputs = stepper, stepper.file, outputs
        self._file_runs, self._slack = file_runs, slack
        self._matcher = Matcher(trace, slack)
        self.walk = walk = Walk(self._file, trace, stepper.deferred, ran_on=stepper.ran_on)
        self._resync = Resync(walk, stepper, self._matcher)
        self._pins: dict[str, Pin] = {}
        self._judges = self._searches = False
        self._earlier_fault: Pin | None = None
        self._inherited: Counter[Entry] = Counter()
        """For a subgraph, what had been claimed when it began."""
        for name, (array, position) in inputs.items():
            walk.values[name] = array
            lineage = Lineage(reach=1 << position)
            if entry := trace.inputs.get(position):
                walk.accept(name, Counterpart(entry, 0.0, array, lineage))
            else:
                walk.lineages[name] = lineage

    def run(self, search: bool, seconds: float, progress: OnProgress) -> Walk:
        """With ``search``, look for the fault wherever the values stop being recognised."""
        nodes, position, deadline = self._file.nodes, 0, time.monotonic() + seconds
        self._judges = search
        while True:
            self._searches = search = search and time.monotonic() < deadline
            if position == len(nodes):
                lost = [*self._lost_outputs(), *self._loose_ends()]
                pin = self._resync.find(lost, position - 1) if search else None
                if pin is None:
                    break
            else:
                progress("Lining up the nodes", position, len(nodes))
                node = nodes[position]
                self._visit(node)
                pin, self._earlier_fault = self._earlier_fault, None
                pin = pin or (self._resync.after(node) if search else None)
            position += 1
            if pin:
                self._pins[pin.name] = pin
                position = self._file.producers[pin.name].index
                self.walk.forget_from(position)
                self._resync.forget_from(position)
        for name in self._lost_outputs() if search else ():
            self._pin_output(name)
        for node in nodes if self._file_runs else ():
            if node.outputs and node.outputs[0] in self.walk.values:
                self._look_inside(node, max(0, deadline - time.monotonic()), progress)
        return self.walk

    def _look_inside(self, node: Node, seconds: float, progress: OnProgress) -> None:
        """Lines up the branch that the node took, or its first turns, on the same inputs."""
        walk, turns = self.walk, list[Walk]()
        if not subgraphs.bodies(self._file, node):
            return
        search = self._judges
        earlier = (n for each in self._file.nodes[: node.index] for n in each.outputs)
        claimed = Counter(walk.matches[n].entry.root for n in earlier if n in walk.matches)

        def run(turn: subgraphs.Turn) -> Mapping[str, Array] | None:
            ends = {n: walk.matches[o].entry for n, o in turn.results.items() if o in walk.matches}
            stepper = FileStepper(self._stepper.runner.on(turn.file))
            lineup = LineUp(stepper, walk.trace, {}, ends, slack=self._slack)
            inner = lineup.walk
            inner.claimed.update(turns[-1].claimed if turns else self._inherited + claimed)
            lineup._inherited = Counter(inner.claimed)
            for name, theirs in turn.outer.items():
                inner.take(name, walk, theirs)
            for name, theirs in turn.carried.items():
                inner.take(name, turns[-1], theirs)
            inner.values.update(turn.own)
            inner.lineages.update((n, walk.lineage_of(whole)) for n, whole in turn.sliced.items())
            turns.append(lineup.run(search, seconds, progress))
            made = (inner.matches[name] for name in inner.matches.keys() & turn.file.producers)
            return None if any(each.pinned for each in made) else inner.values

        is_right = all(n in walk.matches and not walk.matches[n].pinned for n in node.outputs)
        most = limits.TURNS_OF_A_RIGHT_LOOP if is_right or not search else limits.LOOP_TURNS
        subgraphs.run_turns(self._file, node, walk.values, run, most)
        walk.inner[node] = turns

    def _loose_ends(self) -> list[str]:
        """The outputs of a subgraph that nothing was known of, and that were not recognised."""
        walk = self.walk
        inner = (
            n
            for n in self._file.output_names
            if n in self._file.producers and self._file.producers[n].holder
        )
        return [
            n
            for n in inner
            if n not in self._outputs and n in walk.values and n not in walk.matches
        ]

    def _visit(self, node: Node) -> None:
        walk, stepper = self.walk, self._stepper
        if not stepper.runs_alone(node):
            return
        needs = stepper.needs(node)
        if any(name not in walk.values for name in needs if name in self._file.producers):
            return
        step = stepper.run(node, walk.values, walk.beyond)
        if step.rejection and self._file_runs and not step.outputs and walk.is_aligned(needs):
            # Its outputs are no tensors, or it needs its neighbours.
            stepper.deferred.update(node.outputs)
            return
        if step.rejection and not self._file_runs:
            walk.rejections[node] = step.rejection
            step = step if step.outputs else stepper.past_rejection(node, walk.values, step)
        lineage = stepper.lineage(node, [walk.lineage_of(name) for name in needs], step.outputs)
        self._note_overflow(node, needs, step)
        for name in node.outputs:
            walk.lineages[name] = lineage
            if name in step.outputs:
                self._place(name, step, lineage)

    def _place(self, name: str, step: NodeRun, lineage: Lineage) -> None:
        walk, stepper = self.walk, self._stepper
        walk.values[name] = array = step.outputs[name]
        real = step.unbounded.get(name, stepper.real(name, array))
        # An Identity may be what is left of an op, so it goes with the node after it.
        is_idle = self._file.producers[name].op_type == "Identity" and name not in self._outputs
        match = None if is_idle else self._matcher.best(real, lineage, walk.claimed)
        if match and match.error > limits.LINED_UP and self._is_early(name, match):
            match = None
        pin, shape = self._pins.get(name), array.shape
        if pin and not (match and match.entry.root is pin.entry.root and shape == pin.shape):
            match = Counterpart(pin.entry, pin.entry.error_of(real), real, lineage, pinned=True)
            shape = pin.shape
        elif match and not match.pinned:
            match = self._scrutinised(name, match)
        if match:
            walk.accept(name, match)
            if match.error or match.pinned:
                right = match.entry.value.reshape(shape)
                if match.entry.masked is not None and not match.pinned:
                    right = np.where(match.entry.masked.reshape(shape), real, right)
                real = right
                walk.values[name] = stepper.stored_like(name, real, array)
        if array.dtype == np.float16 and (match or name in step.unbounded) and overflows(real):
            walk.beyond[name] = as_float(real)
        elif name in step.unbounded and not match:
            walk.values[name] = stepper.stored_like(name, real, array)

    def _share_of_allowance(self, name: str, match: Counterpart) -> float:
        if not (self._judges and match.lineage.kind):
            return 0.0
        allowance = allowance_of(self.walk, self._stepper.runner, name, match)
        return allowance.error / allowance.allowed if allowance else 0.0

    def _scrutinised(self, name: str, match: Counterpart) -> Counterpart | None:
        """Pinned if rounding does not explain it. None if it is not meant to be this entry."""
        share = self._share_of_allowance(name, match)
        if share > 1 and (
            self.walk.tail(name)
            or is_undone_later(self.walk, self._stepper, self._matcher, name, match)
        ):
            return None
        if (
            share > limits.SUSPICIOUS_SHARE
            and match.error > limits.OUTPUT_SHARE[4]
            and self._searches
        ):
            # A finer node in front of the coarse ones may be wrong, and be drowned in their noise.
            self._earlier_fault = self._resync.behind(name)
        return replace(match, pinned=share > 1)

    def _is_early(self, name: str, match: Counterpart) -> bool:
        """Whether a bias or a scale is still to come, which is too small to tell by the error."""
        values, before = {name: self.walk.values[name]}, match.error
        lineage, has_computed = match.lineage, False
        for node in self.walk.tail(name):
            value = node.outputs[0]
            values |= self._stepper.run(node, values, {}).outputs
            if value not in values:
                return False
            if not is_float(real := self._stepper.real(value, values[value])):
                continue
            error = match.entry.error_of(real)
            if node.op_type in op_kinds.ARITHMETIC:
                has_computed = True
                later = self._matcher.best(real, lineage, self.walk.claimed)
                if (
                    later
                    and later.entry.root is match.entry.root
                    and error <= limits.NO_WORSE * before
                ):
                    return True
            elif not has_computed:
                before = error
        return False

    def _note_overflow(self, node: Node, needs: list[str], step: NodeRun) -> None:
        """An infinite mask does no harm. What counts is the first value that fits again."""
        walk = self.walk
        origins = frozenset().union(*(walk.origins[n] for n in needs if n in walk.beyond))
        for name, wide in step.unbounded.items():
            natural = step.outputs[name]
            if natural.dtype == np.float16 and overflows(wide):
                walk.origins[name] = origins or frozenset([name])
                if name in self._outputs:
                    walk.harmful[name] = walk.origins[name]
            elif relative_error(as_float(natural), as_float(wide)) > limits.WITHIN_SIGHT["float16"]:
                walk.harmful[name] = origins
        for name in node.outputs:
            walk.origins.setdefault(name, frozenset([name]))

    def _lost_outputs(self) -> list[str]:
        def is_lost(name: str, entry: Entry) -> bool:
            if name not in self.walk.values or self.walk.values[name].shape != entry.value.shape:
                return True
            match = self.walk.matches.get(name)
            if match is None or match.entry.root is entry.root:
                return match is None
            return entry.error_of(match.actual) > self._matcher.tolerance(match.lineage)

        return [name for name, entry in self._outputs.items() if is_lost(name, entry)]

    def _pin_output(self, name: str) -> None:
        walk, entry = self.walk, self._outputs[name]
        if name in walk.values and name in self._file.producers:
            earlier = walk.matches.get(name)
            lineage = earlier.lineage if earlier else walk.lineages[name]
            actual = earlier.actual if earlier else walk.beyond.get(name, walk.values[name])
            error = entry.error_of(actual) if actual.shape == entry.value.shape else np.inf
            match = Counterpart(entry, error, actual, lineage)
            pinned = (
                error > self._matcher.tolerance(lineage)
                or self._share_of_allowance(name, match) > 1
            )
            walk.accept(name, replace(match, pinned=pinned))
