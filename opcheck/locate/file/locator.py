"""Placing a fault of a file by lining the file up with its reference."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from msgspec import structs
from torch import Tensor

from opcheck.inputs.data.stream import Stream
from opcheck.judge import limits, snr
from opcheck.judge.case import Case, Judged, Source
from opcheck.judge.outcome import Differs
from opcheck.judge.snr import Ratio
from opcheck.locate.failure import Failure, add_failure
from opcheck.locate.file import costs
from opcheck.locate.file.bench import Bench
from opcheck.locate.file.choices import settled
from opcheck.locate.file.comparison import FileComparison
from opcheck.locate.file.diagnosis import (
    EVIDENCE,
    Diagnosis,
    Ranks,
    diagnose,
    lowest_grade,
    stage_of,
)
from opcheck.locate.file.faults import Fault
from opcheck.locate.file.ranking import Layer
from opcheck.locate.file.stretches import Stretch
from opcheck.locate.locator import Notebook, gravest_first
from opcheck.locate.names import crossed_in_file
from opcheck.models import escapes
from opcheck.models.model import Model
from opcheck.models.module_reference import ModuleReference
from opcheck.models.recording import TooMuchToRecord
from opcheck.onnx_graph import narrow, op_kinds
from opcheck.onnx_graph.pieces import PieceRunner
from opcheck.results import rules
from opcheck.results.base import Location, number
from opcheck.results.precision import Exclusion, LayerCost, PrecisionLoss
from opcheck.results.records import Finding
from opcheck.support.cpu import cpu_name
from opcheck.support.progress import OnProgress

_MOST_NAMED = 5
_MOST_LINES = 6
NOISE = (rules.TOO_NOISY, rules.ANSWERS_CHANGE)
_NOT_NOISE = (rules.WRONG_VALUES.id, rules.WRONG_SHAPE.id, rules.WRONG_WEIGHTS.id)


class FileLocator:
    """It lines up a right file too, which gives each node a result."""

    def __init__(
        self,
        comparison: FileComparison,
        plain: Callable[[], PieceRunner],
        record: Notebook,
        progress: OnProgress,
        ranks: Ranks,
    ) -> None:
        """``plain`` gives the file in ONNX Runtime on the CPU."""
        self._comparison, self._plain, self._record = comparison, plain, record
        self._progress, self._ranks = progress, ranks
        self.diagnoses: list[Diagnosis] = []
        self.faults: list[Fault] = []
        self.unchecked = rules.OWN_ERROR
        """Why a node that is in no stretch was not compared."""
        self.stream = Stream((), comparison.reference)
        """The user's cases. It keeps a sample of those that have been judged."""
        self.exclusion: Exclusion | None = None
        self.saturates = False

    def settle(self, judged: Judged, model: Model) -> Judged:
        return settled(self._comparison, judged, self._progress)

    def locate(self, judged: Sequence[Judged]) -> list[Failure]:
        comparison, failed = self._comparison, gravest_first(judged)
        worst = next(iter(failed), None)
        crossed = crossed_in_file(comparison, comparison.model(), worst) if worst else None
        # A cache that is wired to the wrong layer also gets its step and its node.
        if worst and crossed and worst.case.probe != "steps":
            self.unchecked = rules.NOT_LINED_UP
            return [crossed]
        noisy = [e for e in failed if isinstance(e.outcome, Differs) and e.outcome.rule in NOISE]
        bench = self._bench(noisy)
        saturates = bool(noisy and comparison.kind) and bench.is_saturation_the_cause
        stage = stage_of(comparison, worst, self._plain) if worst and not saturates else "file"

        def on_a_bench(stretches: Sequence[Stretch]) -> list[Layer] | None:
            if self.stream.was_stopped:
                return []
            return costs.ranked_on(bench, stretches, bool(noisy), self._progress)

        lines: list[Location] = []
        with self._record.guard("looking for the nodes at fault"):
            try:
                self._diagnose(judged, worst, stage, on_a_bench)
                self.unchecked = rules.NOT_LINED_UP
            except TooMuchToRecord:
                self.unchecked = rules.TOO_LARGE
            shows_later = judged[0].level == "none" and stage == "file"
            if worst and shows_later and isinstance(comparison.reference, ModuleReference):
                lines = self._baked_lines(comparison.reference, worst.case)
        self.faults = self._faults(lines)
        with self._record.guard("choosing the layers to keep wide"):
            self._advise(bench, bool(noisy) and stage == "file")
        failures: list[Failure] = []
        for each in failed:
            assert isinstance(each.outcome, Differs)
            own = next((known for known in self.diagnoses if known.judged is each), None)
            finding = _finding(each, stage, comparison.maker, own, lines if each is worst else ())
            if saturates and each.outcome.rule in NOISE:
                finding = costs.as_saturation(each, bench)
            add_failure(failures, Failure(finding, each.outcome, case=each.case))
        return [*self._wrong_nodes(failures), *failures, *([crossed] if crossed else [])]

    def _bench(self, noisy: Sequence[Judged]) -> Bench:
        comparison = self._comparison
        others = [e.case for e in noisy if not (e.case.is_real or e.case.probe == "steps")]
        others = [*([] if self.stream.sample else [comparison.example]), *others[:1]]
        own = (replace(case, sources=[Source(0)]) for case in others if comparison.kind)
        return Bench(comparison, [*self.stream.sample, *own])

    def _advise(self, bench: Bench, is_noisy: bool) -> None:
        """A saturated sum is no fault of its node, and a wrong node is mended before all noise."""

        def is_a_sum(fault: Fault) -> bool:
            has_product = any(op_kinds.is_product(node.op_type) for node in fault.nodes)
            return has_product and fault.finding.rule_id == rules.WRONG_VALUES.id

        if not self._comparison.kind:
            return
        if (is_noisy or any(map(is_a_sum, self.faults))) and bench.without_saturation:
            self.saturates, self.faults = True, [f for f in self.faults if not is_a_sum(f)]
            if is_noisy and bench.is_saturation_the_cause:
                return
            self._record.caveats.append(" ".join(costs.saturation(bench)))
        is_noisy &= not any(fault.finding.rule_id in _NOT_NOISE for fault in self.faults)
        layers = self.layers if is_noisy else ()
        self.exclusion = costs.exclusion(bench, layers, self.faults, self._progress)
        names = list(self.exclusion.nodes if self.exclusion else ())
        advice = f"Keep these nodes in float32: node_block_list={names}."
        self.faults = [
            replace(fault, finding=structs.replace(fault.finding, advice=advice))
            if fault.finding.rule_id == rules.HALF_OVERFLOW.id
            else fault
            for fault in self.faults
        ]

    @property
    def layers(self) -> Sequence[Layer]:
        return next(filter(None, (each.layers for each in self.diagnoses)), ())

    def _diagnose(
        self,
        judged: Sequence[Judged],
        failed: Judged | None,
        stage: str,
        on_a_bench: Callable[[Sequence[Stretch]], list[Layer] | None],
    ) -> None:
        """The example, the gravest failure, and the user's inputs that may hide a fault."""
        comparison, example = self._comparison, judged[0]
        own_stage = stage if example is failed else "file"
        ranks = self._ranks, on_a_bench
        first = diagnose(comparison, example, own_stage, self._plain, self._progress, None, *ranks)
        self.diagnoses.append(first)
        heard = [each for each in judged[1:] if each.case.sources and each.ratios]
        heard.sort(key=lambda each: lowest_grade(each.ratios))
        grades = [lowest_grade(each.ratios) for each in heard]
        stands_out = heard and grades[0] < grades[len(grades) // 2] - limits.CLEARLY_NEARER_DB
        for each in judged[1:]:
            common = self._plain, self._progress, first
            if each is failed:
                self.diagnoses.append(diagnose(comparison, each, stage, *common, *ranks))
            elif (each.case.sources and comparison.kind in narrow.HALVES) or (
                stands_out and not failed and each is heard[0]
            ):
                self.diagnoses.append(diagnose(comparison, each, "file", *common, "never"))

    def _baked_lines(self, reference: ModuleReference, case: Case) -> list[Location]:
        """Only if the file goes wrong as a trace does. Else its own branch or mask is at fault."""
        comparison = self._comparison
        if any(fault.principal.holder for each in self.diagnoses for fault in each.faults):
            return []
        lines = escapes.baked_lines(reference, case.inputs)
        traced = escapes.traced_outputs(reference, case.inputs) if lines else None
        if (
            traced is None
            or comparison.traits.random
            or len(traced) != len(reference.expected(case))
        ):
            return lines
        traced, expected = comparison.pairing.expected(traced), comparison.expected(case)

        def db(first: Sequence[Tensor], second: Sequence[Tensor]) -> float:
            return min(each.db for each in snr.ratios(comparison.traits.names, first, second))

        if isinstance(actual := comparison.model().run(case.inputs), Differs):
            return lines if db(expected, traced) < limits.ROUGHLY_EQUAL_DB else []
        return lines if db(traced, actual) > db(expected, actual) + limits.CLEARLY_NEARER_DB else []

    def _faults(self, baked_lines: Sequence[Location]) -> list[Fault]:
        found: dict[object, Fault] = {}
        for diagnosis in self.diagnoses:
            for fault in diagnosis.faults:
                if baked_lines and diagnosis.judged.level != "none":
                    fault = _caused_by(fault, baked_lines)
                found.setdefault(
                    (fault.principal, fault.finding.rule_id, fault.finding.level), fault
                )
        return list(found.values())

    def _wrong_nodes(self, failures: Sequence[Failure]) -> list[Failure]:
        """A node that is wrong makes the file wrong, however little of it reached the outputs."""
        faults = [fault for fault in self.faults if fault.finding.level == "error"]
        if not faults or any(failure.finding.level == "error" for failure in failures):
            return []
        first = faults[0].finding
        difference = Differs(rules.RULES[first.rule_id], f"holds a node that {first.symptom}")
        finding = difference.finding(
            level="error",
            stage=first.stage,
            probe=first.probe,
            trigger=first.trigger,
            party=first.party,
            attribution=first.attribution,
            explained_by_nodes=True,
            suspects=tuple(fault.principal.name for fault in faults),
            suspect_locations=tuple(filter(None, dict.fromkeys(f.location for f in faults))),
        )
        return [Failure(finding, difference)]


def _caused_by(fault: Fault, lines: Sequence[Location]) -> Fault:
    places = tuple(dict.fromkeys([*lines, *fault.finding.suspect_locations]))
    fields = {"stage": "capture", "party": "model", "advice": escapes.ADVICE}
    return replace(
        fault, finding=structs.replace(fault.finding, suspect_locations=places, **fields)
    )


def precision_loss(
    comparison: FileComparison, ratios: Sequence[Ratio], locator: FileLocator
) -> PrecisionLoss | None:
    layers = locator.layers
    if not comparison.kind or not (ratios or layers):
        return None
    measured = tuple(
        LayerCost(
            module=layer.maker.module or layer.title,
            snr_db=number(round(layer.db, 1)),
            onnx_nodes=layer.names_to_exclude,
            location=layer.maker.location,
            cause=layer.cause,
        )
        for layer in layers
        if layer.measured
    )
    outputs = tuple(ratio.record() for ratio in ratios)
    return PrecisionLoss(
        kind=comparison.kind,
        outputs=outputs,
        layers=measured,
        exclusion=locator.exclusion,
        cpu=cpu_name(),
        saturates=locator.saturates,
    )


def _finding(
    judged: Judged,
    stage: str,
    maker: str,
    diagnosis: Diagnosis | None,
    baked_lines: Sequence[Location],
) -> Finding:
    outcome, case = judged.outcome, judged.case
    assert isinstance(outcome, Differs)
    rule = rules.MODEL_ERROR if judged.failure else rules.MODEL_MISMATCH
    own_rules = rules.TOO_NOISY, rules.ANSWERS_CHANGE, rules.RANDOMNESS_LOST, rules.UNREPEATABLE
    rule = outcome.rule if outcome.rule in own_rules else rule
    faults = (
        [f for f in diagnosis.faults if f.finding.level in (judged.level, "error")]
        if diagnosis
        else []
    )
    lines = [*baked_lines, *(fault.location for fault in faults if fault.location)]
    evidence, advice = [EVIDENCE.get(stage, "")], ""
    if rule is rules.UNREPEATABLE:
        evidence, advice = [], rule.help
    if baked_lines:
        rule, stage = rules.VALUE_BAKED_IN, "capture"
        evidence.append(
            f"On these inputs, {baked_lines[0]} gives Python another value than on the example,"
            " and a trace keeps the example's."
        )
        advice = escapes.ADVICE
    elif faults:
        listed = ", ".join(f"{f.principal.name} ({f.principal.op})" for f in faults[:_MOST_NAMED])
        evidence.append(f"The values part at {listed}{', ...' if faults[_MOST_NAMED:] else '.'}")
    if (
        not advice
        and any(fault.finding.rule_id in _NOT_NOISE for fault in faults)
        and judged.ratios
    ):
        advice = "Mend the failing nodes first, then compare again."
    elif (
        diagnosis
        and judged.ratios
        and (layers := [each for each in diagnosis.layers if each.measured])
    ):
        evidence.append(ranking_in_words(layers))
    elif not advice and any(f.finding.rule_id == rules.HALF_OVERFLOW.id for f in faults):
        advice = "Keep the nodes that overflow in float32, or run opcheck fix."
    return outcome.finding(
        rule,
        level=judged.level,
        stage=stage,
        probe=case.probe,
        trigger=case.trigger,
        attribution=" ".join(filter(None, evidence)),
        advice=advice,
        party={"file": maker, "capture": "model"}.get(stage, "runtime"),
        explained_by_nodes=bool(faults) and not baked_lines and not judged.ratios,
        suspects=tuple(fault.principal.name for fault in faults),
        suspect_locations=tuple(dict.fromkeys(lines))[:_MOST_LINES],
    )


def ranking_in_words(layers: Sequence[Layer]) -> str:
    worst = [layer for layer in layers if layer.measured][:_MOST_NAMED]
    listed = ", ".join(f"{layer.title} {layer.db:.1f} dB" for layer in worst)
    return listed and f"The costliest layers, with the ratio that each alone would leave: {listed}."
