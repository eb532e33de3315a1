"""Comparing the model that the user will ship with the original."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from opcheck.checks.cases import InputSet
from opcheck.checks.model.bisect import MOST_SUSPECTS
from opcheck.checks.model.first_wrong_stage import Diagnosis, Ladder, Problem
from opcheck.checks.nodes.observations import add_finding
from opcheck.checks.nodes.runner import Outcome
from opcheck.checks.oracle import Reference
from opcheck.config.options import Tolerance
from opcheck.fx import source
from opcheck.fx.graph import Site
from opcheck.fx.program import Program
from opcheck.judge import instability, op_traits
from opcheck.judge.compare import Difference
from opcheck.judge.model import OutputJudge, Precision
from opcheck.results import messages, rules
from opcheck.results.base import Location
from opcheck.results.records import Finding, Result
from opcheck.runtimes.protocol import RuntimeFailure
from opcheck.support.errors import root_cause


@dataclass(frozen=True)
class ModelEvidence:
    """A mismatch that no failing node explains, kept for its reproduction."""

    case: InputSet
    suspects: Sequence[Site]


def output_judge(
    case: InputSet,
    program: Program,
    reference: Reference,
    runtime_settings: Mapping[str, str],
    tolerance: Tolerance | None,
) -> OutputJudge:
    def movements() -> Iterator[list[torch.Tensor]]:
        yield from instability.rounding_noise(lambda evaluate: program.run(case.inputs, evaluate))
        with contextlib.suppress(Exception):  # Many models hard-code a dtype.
            yield from instability.movement(reference.run_in_double(case.inputs), case.expected)

    return OutputJudge(
        case.expected,
        lambda output: Precision(program.sites_behind_output(output), runtime_settings),
        movements,
        random=_unknowable_outputs(program),
        tolerance=tolerance,
    )


def _unknowable_outputs(program: Program) -> set[int]:
    unknowable = program.graph.downstream(
        node
        for node, site in program.graph.sites.items()
        if op_traits.is_random(site.call) or op_traits.is_opaque(site.call)
    )
    return {index for index, node in enumerate(program.outputs) if node in unknowable}


class WholeModel:
    def __init__(self, ladder: Ladder, tolerance: Tolerance | None) -> None:
        self._ladder = ladder
        self._tolerance = tolerance
        self._program = program = ladder.program
        self._compared_on: dict[str, None] = {}
        self._unstable_share = 0.0
        self.findings: list[Finding] = []
        self.evidence: dict[str, ModelEvidence] = {}
        """By stage."""
        self.errors: list[str] = []
        self.ran_example = False

        self._random = _unknowable_outputs(program)
        self._all_random = len(self._random) == len(program.outputs) > 0

    def check(self, cases: Iterable[InputSet]) -> None:
        shown: set[str] = set()
        for case in cases:
            # One wrong size is enough, and a model that is wrong anyway needs no unusual inputs.
            made_up = case.probe in ("shapes", "edge") or case.splits_repeat
            settled = made_up and any(finding.level == "error" for finding in self.findings)
            if not settled and case.trigger not in shown and not self._check(case):
                shown.add(case.trigger)

    def result(self, origin: Location | None, untried: str = "") -> Result:
        compared_on = tuple(self._compared_on)
        if self.findings:
            # What failing nodes explain is in their results already, so the rest comes first.
            ranked = sorted(self.findings, key=lambda finding: finding.stage not in self.evidence)
            gravest = min(ranked, key=messages.gravity)
            location = next(iter(gravest.suspect_locations), origin)
            return messages.failed(ranked, "model", location=location, compared_on=compared_on)
        if not compared_on:
            rule = rules.ILL_CONDITIONED if self._unstable_share else rules.NO_VALID_INPUTS
            if self._all_random:
                opaque = any(op_traits.is_opaque(site.call) for site in self._program.sites)
                rule = rules.NO_PYTORCH_MEANING if opaque else rules.RANDOM
            return messages.bypassed(rule, "model", location=origin)
        remarks = self._about_the_reference()
        if untried:
            remarks.append(f"The export assumes {untried}. Larger sizes cost too much to try.")
        if self._random:
            remarks.append(f"Outputs {sorted(self._random)} are random: shape and dtype only.")
        if self._unstable_share:
            remarks.append("Some elements differ, but no more than rounding moves PyTorch's own.")
        return messages.passed(
            rules.MODEL_PASS, "model", " ".join(remarks), compared_on=compared_on
        )

    def _check(self, case: InputSet) -> bool:
        ladder = self._ladder
        judge = output_judge(
            case, self._program, ladder.reference, ladder.runtime_settings, self._tolerance
        )
        actual = ladder.runner.run(ladder.shipped, case.inputs, "default")
        problem = actual if isinstance(actual, RuntimeFailure) else judge.judge(actual)
        self.ran_example |= case.probe == "example" and not isinstance(actual, RuntimeFailure)
        if problem is None:
            if case.probe != "edge":
                self._unstable_share = max(self._unstable_share, judge.unstable_share)
            if not judge.is_unstable and not judge.all_random:
                self._compared_on[case.probe] = None
            return True
        self._compared_on[case.probe] = None
        try:
            finding = self._finding(case, problem, ladder.diagnose(case, judge, problem))
        except Exception as error:
            # Failing to explain a mismatch must not lose it.
            cause = root_cause(error)
            self.errors.append(f"while explaining the model's mismatch: {cause}")
            evidence = f"The stage is a guess, since the search for it raised {cause}."
            finding = self._finding(case, problem, Diagnosis("translation", evidence))
        add_finding(self.findings, finding)
        return False

    def _about_the_reference(self) -> list[str]:
        reference = self._ladder.reference
        remark = f"The exported program is the reference, since {reference.why_no_module}."
        return [] if reference.is_module else [remark]

    def _finding(self, case: InputSet, problem: Problem, diagnosis: Diagnosis) -> Finding:
        outcome = Outcome.of(problem)
        rule = rules.MODEL_MISMATCH if isinstance(problem, Difference) else rules.MODEL_ERROR
        suspects: Sequence[Site] = ()
        if diagnosis.explained_by_nodes:
            suspects = diagnosis.find_suspects()
        elif diagnosis.stage not in self.evidence:
            suspects = diagnosis.find_suspects()
            self.evidence[diagnosis.stage] = ModelEvidence(case, suspects)

        evidence = diagnosis.evidence
        if suspects:
            listed = ", ".join(f"{s.name} ({s.call.op})" for s in suspects[:MOST_SUSPECTS])
            more = ", ..." if len(suspects) > MOST_SUSPECTS else "."
            evidence += f" The values part at {listed}{more}"
        evidence = " ".join([evidence, *self._about_the_reference()])
        locations = dict.fromkeys(source.location_of(site.node) for site in suspects)
        return Finding(
            rule_id=rule.id,
            level="warning" if case.probe == "edge" else "error",
            stage=diagnosis.stage,
            probe=case.probe,
            summary=outcome.summary,
            trigger=case.trigger,
            mismatch=outcome.mismatch,
            attribution=evidence,
            suspects=tuple(site.name for site in suspects),
            suspect_locations=tuple(filter(None, locations))[:MOST_SUSPECTS],
            workaround=diagnosis.workaround,
        )
