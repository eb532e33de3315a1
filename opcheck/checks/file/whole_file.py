"""The verdict on the whole file: all the cases, and the words for what they showed."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from opcheck.checks.cases import Case
from opcheck.checks.file import baked
from opcheck.checks.file.cases import FileCases
from opcheck.checks.file.comparison import Comparison, Judged
from opcheck.inputs import tables
from opcheck.judge.outcome import Differs, Inconclusive, Match
from opcheck.locate.file.choices import settled
from opcheck.locate.file.diagnosis import EVIDENCE, Diagnosis
from opcheck.locate.file.ranking import Layer
from opcheck.models.module_reference import ModuleReference
from opcheck.onnx_graph import op_kinds
from opcheck.results import messages, rules
from opcheck.results.base import Location, number
from opcheck.results.precision import LayerCost, PrecisionLoss
from opcheck.results.records import Finding, Result
from opcheck.support.progress import OnProgress

_MOST_NAMED = 5
_MOST_TABLES = 3
_MOST_LINES = 6
_NOT_NOISE = (rules.WRONG_VALUES.id, rules.WRONG_SHAPE.id, rules.WRONG_WEIGHTS.id)


def judge_all(comparison: Comparison, progress: OnProgress) -> list[Judged]:
    """The example comes first. A file that is wrong anyway needs no made-up inputs."""
    progress("Comparing the whole file", 0, None)
    cases = FileCases(comparison.reference, comparison.pairing, comparison.options)

    def judge(case: Case) -> Judged:
        return settled(comparison, comparison.judge(case), progress)

    judged = [judge(case) for case in (comparison.example, *cases.user())]
    if not any(each.level == "error" for each in judged):
        for case in _made_up(comparison, cases):
            judged.append(judge(case))
            if judged[-1].level == "error":
                # Noise that crosses its limit at some size has no pattern.
                if case.probe == "shapes" and not _was_noisy_before(judged):
                    pattern = cases.size_pattern(case, comparison.is_roughly_right)
                    judged[-1] = replace(judged[-1], sizes=pattern)
                break
    return judged


def _was_noisy_before(judged: Sequence[Judged]) -> bool:
    return bool(judged[-1].ratios) and judged[0].level != "none"


def failures(judged: Sequence[Judged]) -> list[Judged]:
    """Gravest first, and one for each probe and kind of failure."""
    found: dict[object, Judged] = {}
    for each in judged:
        if isinstance(each.outcome, Differs):
            found.setdefault((each.case.probe, each.outcome.rule, each.level), each)
    return sorted(found.values(), key=lambda each: each.level != "error")


def model_result(
    comparison: Comparison,
    judged: Sequence[Judged],
    diagnoses: Sequence[Diagnosis],
    baked_lines: Sequence[Location],
    stage: str,
    origin: Location | None,
) -> Result:
    compared = (each for each in judged if not isinstance(each.outcome, Inconclusive))
    compared_on = tuple(dict.fromkeys(each.case.probe for each in compared))
    layers = diagnoses[0].layers if diagnoses else ()
    findings: list[Finding] = []
    for each in failures(judged):
        own = next((diagnosis for diagnosis in diagnoses if diagnosis.judged is each), None)
        lines = () if findings else baked_lines
        findings.append(_finding(each, stage, comparison.maker, own, lines))
    if isinstance(reference := comparison.reference, ModuleReference):
        findings += baked.forgotten_state(reference)
    if findings:
        location = next(iter(findings[0].suspect_locations), origin)
        return messages.failed(findings, "model", location=location, compared_on=compared_on)
    outcome = judged[0].outcome
    if not compared_on and isinstance(outcome, Inconclusive):
        return messages.bypassed(outcome.rule, "model", outcome.detail, location=origin)
    remarks = [outcome.remark] if isinstance(outcome, Match) else []
    if ratios := judged[0].ratios:
        listed = ", ".join(f"{ratio.name} {ratio.db:.1f} dB" for ratio in ratios[:_MOST_NAMED])
        remarks += [f"Signal-to-noise ratio: {listed}.", _ranking_in_words(layers)]
    detail = " ".join(filter(None, remarks))
    return messages.passed(rules.MODEL_PASS, "model", detail, compared_on=compared_on)


def precision_loss(
    comparison: Comparison, example: Judged, layers: Sequence[Layer]
) -> PrecisionLoss | None:
    if not comparison.kind or not (example.ratios or layers):
        return None
    costs = tuple(
        LayerCost(
            module=layer.maker.module or layer.title,
            snr_db=number(round(layer.db, 1)),
            onnx_nodes=layer.names_to_exclude,
            location=layer.maker.location,
        )
        for layer in layers
        if layer.measured
    )
    outputs = tuple(ratio.record() for ratio in example.ratios)
    return PrecisionLoss(kind=comparison.kind, outputs=outputs, layers=costs)


def _made_up(comparison: Comparison, cases: FileCases) -> Iterator[Case]:
    options, reference = comparison.options, comparison.reference
    if "materialized" in options.probes:
        yield from cases.other_values()
        for stale in itertools.islice(
            tables.stale_rows(reference, comparison.pairing), _MOST_TABLES
        ):
            if stale.position is None:
                yield from cases.as_long_as(int(stale.rows.min()) + 1)
            else:
                yield from cases.first_accepted(
                    "materialized", [stale.reading_them(reference.example)]
                )
        if not comparison.kind:
            yield from cases.larger_values()
        if isinstance(reference, ModuleReference):
            is_ragged = any(n.op_type in op_kinds.SIZED_BY_DATA for n in comparison.file.nodes)
            for inputs in baked.inputs_that_move_them(reference, options.seed, is_ragged):
                yield from cases.first_accepted("materialized", [(inputs, "")])
    if "shapes" in options.probes and cases.dimensions:
        count = 0
        for case in cases.sizes():
            count += 1
            yield case
        if not count:
            comparison.caveats.append("The reference accepts no other sizes, so none were tried.")
        elif isinstance(reference, ModuleReference):
            yield from cases.past_thresholds(baked.size_thresholds(reference))
    comparison.caveats += cases.caveats
    if "edge" in options.probes:
        yield from cases.edge(is_lossy=bool(comparison.kind))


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
    rule = outcome.rule if outcome.rule is rules.TOO_NOISY else rule
    faults = (
        [f for f in diagnosis.faults if f.finding.level in (judged.level, "error")]
        if diagnosis
        else []
    )
    lines = [*baked_lines, *(fault.location for fault in faults if fault.location)]
    evidence, advice = [EVIDENCE.get(stage, "")], ""
    if baked_lines:
        rule, stage = rules.VALUE_BAKED_IN, "capture"
        evidence.append(
            f"On these inputs, {baked_lines[0]} gives Python another value than on the example,"
            " and a trace keeps the example's."
        )
        advice = baked.ADVICE
    elif faults:
        listed = ", ".join(f"{f.principal.name} ({f.principal.op})" for f in faults[:_MOST_NAMED])
        evidence.append(f"The values part at {listed}{', ...' if faults[_MOST_NAMED:] else '.'}")
    if (
        not advice
        and any(fault.finding.rule_id in _NOT_NOISE for fault in faults)
        and judged.ratios
    ):
        advice = "Mend the failing nodes first, then compare again."
    if (
        diagnosis
        and judged.ratios
        and (layers := [each for each in diagnosis.layers if each.measured])
    ):
        evidence.append(_ranking_in_words(layers))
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
        sizes=judged.sizes,
        party={"file": maker, "capture": "model"}.get(stage, "runtime"),
        explained_by_nodes=bool(faults) and not baked_lines and not judged.ratios,
        suspects=tuple(fault.principal.name for fault in faults),
        suspect_locations=tuple(dict.fromkeys(lines))[:_MOST_LINES],
    )


def _ranking_in_words(layers: Sequence[Layer]) -> str:
    worst = [layer for layer in layers if layer.measured][:_MOST_NAMED]
    listed = ", ".join(f"{layer.title} {layer.db:.1f} dB" for layer in worst)
    return listed and f"The costliest layers, with the ratio that each alone would leave: {listed}."
