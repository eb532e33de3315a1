"""From a walk to the nodes that are to blame."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from msgspec import structs

from opcheck.fx import tensors
from opcheck.judge import limits
from opcheck.judge.case import Judged
from opcheck.judge.compare import distance, magnitudes, outside_tolerance, wrong_values
from opcheck.judge.excuses import Excuse
from opcheck.judge.outcome import MATCH, Differs
from opcheck.locate.file.allowance import Allowance, allowance_of
from opcheck.locate.file.comparison import FileComparison
from opcheck.locate.file.ranking import Layer
from opcheck.locate.file.stretches import Stretch, inner_stretches, stretches_of
from opcheck.locate.file.walk import Walk
from opcheck.locate.file.weights import OtherWeight, differing_weight
from opcheck.models.model import as_difference
from opcheck.models.trace import Entry, nearby
from opcheck.onnx_graph import narrow, op_kinds
from opcheck.onnx_graph.arrays import as_float, is_float
from opcheck.onnx_graph.file import Node
from opcheck.onnx_graph.pieces import PieceRunner
from opcheck.onnx_graph.stepping import LARGEST_HALF
from opcheck.results import rules
from opcheck.results.base import Location
from opcheck.results.records import Finding, Level, Mismatch, ValueInfo

_MOST_COSTLY = 3
_MOST_LINES = 6

Ranked = Callable[[Collection[Stretch]], Sequence[Layer]]
"""Gives at least the narrow layers with these stretches, or all, worst first. Each costs a run."""


@dataclass(frozen=True)
class Fault:
    """Nodes of the file that are wrong, or that cost too much."""

    nodes: Sequence[Node]
    principal: Node
    finding: Finding
    module: str = ""
    location: Location | None = None


class Faults:
    """Of one walk. ``labelled`` are the example's stretches, for nodes that this one never ran."""

    def __init__(
        self,
        comparison: FileComparison,
        judged: Judged,
        walk: Walk,
        stage: str,
        plain: Callable[[], PieceRunner],
        labelled: Sequence[Stretch] = (),
    ) -> None:
        # Another runtime may compute in fewer bits than the file says, which is no fault of that.
        is_own = comparison.is_plain or stage != "file"
        self._runner = (lambda: comparison.runner) if is_own else plain
        self._allowances: dict[Stretch, Allowance | None] = {}
        self._comparison, self._judged, self._walk, self._stage = comparison, judged, walk, stage
        self.stretches = stretches_of(walk)
        self._inner = inner_stretches(walk)
        self._homes: dict[Node, Stretch] = {}
        for stretch in (*self.stretches, *self._inner, *labelled):
            for node in stretch.nodes:
                self._homes.setdefault(node, stretch)

    def find(self, ranked: Ranked) -> list[Fault]:
        found = [*self._rejections(), *self.overflows()]
        found += self._wrong_stretches(ranked)
        if not any(fault.finding.level in (self._judged.level, "error") for fault in found):
            found += self._costly_layers(ranked)
        return sorted(map(_with_holders, found), key=lambda fault: fault.principal.place)

    def among(self, counts: Callable[[Stretch], bool]) -> list[Fault]:
        """The wrong stretches of a float32 file that also meet a condition."""
        wrong = (each for each in self.stretches if self._is_wrong(each) and counts(each))
        return [self._of_stretch(stretch, self._difference(stretch)) for stretch in wrong]

    def at(self, nodes: Sequence[Node], principal: Node, outcome: Differs, **fields: Any) -> Fault:
        """A fault of nodes that are not one stretch."""
        homes = [self._homes[node] for node in (principal, *nodes) if node in self._homes]
        lines = [line for home in homes for line in home.locations]
        module = homes[0].module if homes else ""
        if not homes:
            sources = self._walk.lineage_of(principal.outputs[0]).sources
            following = [root for root in nearby(sources) if root not in self._walk.claimed][:1]
            lines = [root.location for root in following if root.location]
            module = following[0].module if following else ""
        fields = {"suspect_locations": tuple(dict.fromkeys(lines))[:_MOST_LINES], **fields}
        return Fault(
            nodes, principal, self._finding(outcome, **fields), module, next(iter(lines), None)
        )

    def _rejections(self) -> Iterator[Fault]:
        whole = self._judged.failure
        for node, failure in rejected_nodes(self._walk, whole).items() if whole else ():
            yield self.at([node], node, failure)

    def overflows(self) -> Iterator[Fault]:
        outer, *inner = (list(self._overflows(walk)) for walk in self._walk.with_inner())
        inside = {fault.principal: fault for each in inner for fault in each}
        opened = {node.outermost for node in inside}
        yield from (fault for fault in outer if fault.principal not in opened)
        yield from inside.values()

    def _overflows(self, walk: Walk) -> Iterator[Fault]:
        file, spoiled = walk.file, defaultdict(list)
        for name, origins in walk.harmful.items():
            for origin in origins:
                spoiled[origin].append(name)
        for origin, exits in spoiled.items():
            carriers = [name for name in walk.beyond if origin in walk.origins.get(name, ())]
            names = (name for name in (origin, *carriers, *exits) if name in file.producers)
            nodes = sorted({file.producers[name] for name in names}, key=lambda node: node.index)
            sizes = np.abs(walk.beyond.get(origin, np.zeros(1)))
            top = float(sizes[np.isfinite(sizes)].max(initial=LARGEST_HALF))
            detail = f"its values reach {top:,.0f}, and the limit is 65,504"
            is_hidden = self._judged.level != "error"
            hidden = "This runtime hides that, as by computing in float32, but a GPU may not."
            yield self.at(
                nodes,
                nodes[0],
                Differs(rules.HALF_OVERFLOW, "overflows float16", detail),
                level=self._judged.case.level,
                attribution=hidden if is_hidden else "",
            )

    def _wrong_stretches(self, ranked: Ranked) -> Iterator[Fault]:
        judged = self._judged
        walks = self._walk.with_inner()
        spoiled = {walk.file.producers.get(name) for walk in walks for name in walk.harmful}
        wrong = [
            stretch
            for stretch in (*self.stretches, *self._inner)
            if not spoiled.intersection(stretch.nodes) and self._is_wrong(stretch)
            if not any(node in self._walk.rejections for node in stretch.nodes)
        ]
        # A node that holds a wrong one is not blamed as well.
        holders = {stretch.principal.holder for stretch in wrong}
        wrong = [stretch for stretch in wrong if not holders.intersection(stretch.nodes)]
        # A tie may be broken either way, so a choice is blamed only for want of anything else.
        wrong = [stretch for stretch in wrong if not is_choice(stretch)] or wrong
        worst = max((stretch.match.error for stretch in wrong), default=0.0)
        costs = {s: layer.db for layer in ranked(wrong) for s in layer.stretches} if wrong else {}
        for stretch in wrong:
            level = judged.level
            if self._comparison.kind and judged.ratios:
                level = self._level_in_noise(stretch, costs.get(stretch, -np.inf))
            if level != "none" and stretch.match.error >= min(
                limits.SURELY_WRONG, limits.SHARE_OF_THE_WORST * worst
            ):
                yield self._of_stretch(stretch, self._difference(stretch), level=level)

    def _level_in_noise(self, stretch: Stretch, db: float) -> Level:
        """``db`` is the outputs' ratio with only this stretch's error."""
        judged, allowance = self._judged, self._allowance(stretch)
        if allowance is None or is_choice(stretch) or judged.case.origin == "unusual":
            grade = min(ratio.grade for ratio in judged.ratios)
            return judged.level if db <= grade + limits.A_QUARTER_DB else "none"
        # Labels that stay as they are say nothing of how near they came to changing.
        is_heard = all(is_float(output.value) for output in self._walk.trace.outputs)
        if is_heard and db > limits.HARMLESS_DB:
            Excuse.HARMLESS_STRETCH.use()
            return "none"
        return "error"

    def _allowance(self, stretch: Stretch) -> Allowance | None:
        if stretch not in self._allowances:
            found = allowance_of(stretch.walk, self._runner(), stretch.value, stretch.match)
            self._allowances[stretch] = found
        return self._allowances[stretch]

    def _is_wrong(self, stretch: Stretch) -> bool:
        match = stretch.match
        has_own_noise = is_random(stretch) and self._comparison.traits.random
        if not match.pinned or has_own_noise or stretch.breaks_a_tie:
            return False
        if stretch.walk.is_adrift(stretch.nodes):
            return False
        if match.error == np.inf:
            return True
        if match.lineage.kind or (self._comparison.kind and self._judged.ratios):
            allowance = self._allowance(stretch)
            is_coarse = match.lineage.kind not in ("", *narrow.HALVES)
            if (allowance and not allowance.is_exceeded) or (not allowance and is_coarse):
                return False
        tolerance = self._comparison.options.tolerance_for(stretch.principal.op, stretch.module)
        return not tolerance or outside_tolerance(0, *_tensors(stretch), tolerance) != MATCH

    def _difference(self, stretch: Stretch) -> Differs:
        match = stretch.match
        actual, expected = match.actual, match.entry.value
        if all(form.value.shape != actual.shape for form in match.entry.forms) and (
            actual.size != expected.size
            or match.error <= limits.SURELY_WRONG
            or match.error == np.inf
        ):
            got, want = (ValueInfo(each.dtype.name, each.shape) for each in (actual, expected))
            return Differs(rules.WRONG_SHAPE, "gives a wrong shape", f"{got} instead of {want}")
        mismatch = _mismatch(stretch)
        if weight := self._other_weight(stretch):
            return Differs(rules.WRONG_WEIGHTS, "has other weights", weight.text, mismatch=mismatch)
        ops = ", ".join(dict.fromkeys(op.op for op in stretch.ops if op.root is op and op.reach))
        if _stops_short(stretch):
            detail = f"the file lacks the reference's {match.entry.root.op} after it"
        else:
            off = f"are {match.error:.2%} off" if np.isfinite(match.error) else "are unlike"
            detail = f"they {off} those of the reference's {ops or match.entry.root.op or 'input'}"
        if match.lineage.kind and (allowance := self._allowances.get(stretch)):
            detail += f", where {match.lineage.kind} explains {allowance.allowed:.2%} at most"
        return Differs(rules.WRONG_VALUES, "gives wrong values", detail, mismatch=mismatch)

    def _other_weight(self, stretch: Stretch) -> OtherWeight | None:
        allowance = self._allowances.get(stretch) if stretch.match.lineage.kind else None
        rounding = allowance.allowed if allowance else 0.0
        return differing_weight(stretch, self._comparison.reference, rounding)

    def _costly_layers(self, ranked: Ranked) -> Iterator[Fault]:
        judged = self._judged
        if judged.level == "none" or not judged.ratios:
            return
        grade, layers = min(ratio.grade for ratio in judged.ratios), ranked(())
        for layer in layers[:_MOST_COSTLY]:
            if layer.measured and layer.db <= min(grade, layers[0].db) + limits.A_QUARTER_DB:
                stretch = layer.worst
                detail = f"with only this layer in {stretch.match.lineage.kind or 'the file'}"
                outcome = Differs(
                    rules.COSTLY_LAYER,
                    "costs much at the output",
                    f"{detail}, the signal-to-noise ratio is {layer.db:.1f} dB",
                )
                advice = layer.why or rules.COSTLY_LAYER.help
                yield self._of_stretch(stretch, outcome, level=judged.level, advice=advice)

    def _of_stretch(self, stretch: Stretch, outcome: Differs, **fields: Any) -> Fault:
        home = stretch.maker
        nodes = list(dict.fromkeys([*home.nodes, *stretch.nodes]))
        if outcome.rule is rules.WRONG_VALUES and _stops_short(stretch):
            root = stretch.match.entry.root
            finding = self._finding(outcome, **fields)
            return Fault(nodes, stretch.principal, finding, root.module, root.location)
        finding = self._finding(outcome, suspect_locations=home.locations[:_MOST_LINES], **fields)
        fault = Fault(nodes, home.principal, finding, home.module, home.location)
        return self._at_weight(fault, stretch) if outcome.rule is rules.WRONG_WEIGHTS else fault

    def _at_weight(self, fault: Fault, stretch: Stretch) -> Fault:
        """In a stretch of several layers, the weight tells which one it is."""
        weight = self._other_weight(stretch)
        layers = [op for op in stretch.ops if op.is_layer and op.reach]
        own = [op for op in layers if weight and weight.counterpart in _weights_read(op)]
        if not (weight and own and len(layers) > 1):
            return fault
        products = [node for node in stretch.nodes if op_kinds.is_product(node.op_type)]
        after = stretch.walk.file.downstream(lambda node: weight.name in node.inputs)
        principal = next((node for node in products if node.outputs[0] in after), fault.principal)
        finding = structs.replace(
            fault.finding, suspect_locations=tuple(filter(None, [own[0].location]))
        )
        return Fault(fault.nodes, principal, finding, own[0].module, own[0].location)

    def _finding(self, outcome: Differs, **fields: Any) -> Finding:
        case = self._judged.case
        common = {"level": self._judged.level, "probe": case.probe, "trigger": case.trigger}
        common["party"] = self._comparison.maker if self._stage == "file" else "runtime"
        return outcome.finding(**{"stage": self._stage, **common, **fields})


def rejected_nodes(walk: Walk, whole: Differs) -> dict[Node, Differs]:
    """An error that every piece has, such as too new an opset, is no node's."""
    words = set(re.split(r"[\s()'\",]+|Node:", whole.summary))
    if not walk.rejections:
        # A false declaration, say, which no piece of the file has.
        named = [node for node in walk.file.nodes if words & {node.name, *node.outputs}]
        return dict.fromkeys(named[:1], whole)
    refused = {node: as_difference(own) for node, own in walk.rejections.items()}
    return {
        node: own
        for node, own in refused.items()
        if own.rule is not rules.RUNTIME_ERROR or own != whole or words & {node.name, node.op_type}
    }


def _with_holders(fault: Fault) -> Fault:
    """A subgraph is mended by way of the node that holds it."""
    nodes = dict.fromkeys([*fault.nodes, *(node.outermost for node in fault.nodes)])
    return replace(fault, nodes=list(nodes))


def _weights_read(op: Entry) -> list[str]:
    return [each.weight for each in op.inputs]


def is_choice(stretch: Stretch) -> bool:
    return any(node.op_type in op_kinds.CHOICES for node in stretch.nodes)


def is_random(stretch: Stretch) -> bool:
    return any(node.is_random for node in stretch.nodes)


def _stops_short(stretch: Stretch) -> bool:
    """Whether it gives the input of an op that the file leaves out, and gives that rightly."""
    match = stretch.match
    known = {source.root for source in match.lineage.sources}
    before = (each.root for each in match.entry.root.inputs if each.root not in known)
    return any(each.error_of(match.actual) <= limits.LINED_UP for each in before)


def _tensors(stretch: Stretch) -> tuple[Any, Any]:
    actual, expected = stretch.match.actual, stretch.match.entry.value
    convert = as_float if is_float(expected) else lambda array: array.astype(np.int64)
    return tensors.from_array(convert(actual)), tensors.from_array(
        convert(expected).reshape(actual.shape)
    )


def _mismatch(stretch: Stretch) -> Mismatch | None:
    actual, expected = _tensors(stretch)
    relative = (
        min(limits.SURELY_WRONG, stretch.match.error / 4) if expected.is_floating_point() else 0.0
    )
    sizes, rms = magnitudes(expected, expected.dtype)
    allowed, criterion = relative * (sizes + rms), f"{relative:.2g} * (|expected| + rms)"
    found = wrong_values(0, actual, expected, distance(actual, expected), allowed, criterion)
    return found.mismatch if isinstance(found, Differs) else None
