"""Comparing the model that the user will ship with its reference, case after case."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch

from opcheck.checks.cases import Case
from opcheck.checks.model.compare import Comparison, sites_with
from opcheck.checks.model.declared_shapes import untrue_shape
from opcheck.checks.nodes.examination import Examination
from opcheck.checks.oracle import Oracle
from opcheck.checks.record import RunRecord
from opcheck.fx import source
from opcheck.fx.graph import Site
from opcheck.fx.trace import values_at
from opcheck.judge import op_traits
from opcheck.judge.outcome import Differs, Inconclusive, Match, Outcome
from opcheck.locate.failure import Failure, add_failure, party_of
from opcheck.locate.fx.bisect import MOST_SUSPECTS
from opcheck.locate.fx.first_wrong_stage import (
    Diagnosis,
    StageSearch,
    after_translation,
    inner_sites,
)
from opcheck.models.candidates import OnnxCandidate
from opcheck.models.route import ExportFailure, Route
from opcheck.results import messages, rules
from opcheck.results.records import Result, Verdict


class WholeModel:
    """Gathers the outcomes of all cases into the model's one result."""

    def __init__(self, route: Route, oracle: Oracle, nodes: Examination, record: RunRecord) -> None:
        self._route = route
        self._oracle = oracle
        self._record = record
        self._search = StageSearch(route, oracle, nodes)
        self._compared_on: dict[str, None] = {}
        self._doubts: dict[Inconclusive, Case] = {}
        self.remarks: dict[str, None] = {}
        self.failures: list[Failure] = []
        self.ran_example = False

    @property
    def verdict(self) -> Verdict:
        """On the values alone, whatever else the model is warned of."""
        if any(failure.case for failure in self.failures):
            return "fail"
        return "pass" if self._compared_on else "bypass"

    @property
    def has_doubts(self) -> bool:
        return bool(self._doubts)

    def comparison(self, case: Case) -> Comparison:
        tolerance, settings = self._record.options.tolerance, self._record.runtime.settings
        return Comparison(case, self._route.program, self._oracle, tolerance, settings)

    def outcome(self, case: Case) -> Outcome:
        """Of one case, which leaves no mark on the result."""
        shipped = self._route.shipped()
        assert not isinstance(shipped, ExportFailure)
        return self.comparison(case)(shipped)

    def check(self, cases: Iterable[Case]) -> None:
        shown: set[str] = set()
        for case in cases:
            # One wrong size is enough, and a model that is wrong anyway needs no unusual inputs.
            settled = not case.chosen and any(f.finding.level == "error" for f in self.failures)
            if not settled and case.trigger not in shown and not self._check(case):
                shown.add(case.trigger)

    def result(self, quoted_error: str = "") -> Result:
        origin, compared_on = self._record.origin, tuple(self._compared_on)
        if self.failures:
            # What failing nodes explain is in their results already, so the rest comes first.
            findings = [failure.finding for failure in self.failures]
            ranked = sorted(findings, key=lambda finding: finding.explained_by_nodes)
            location = next(iter(min(ranked, key=messages.gravity).suspect_locations), origin)
            return messages.failed(ranked, "model", location=location, compared_on=compared_on)
        if not compared_on:
            why = next(iter(self._doubts), Inconclusive(rules.NO_VALID_INPUTS))
            return messages.bypassed(why.rule, "model", why.detail, location=origin)
        fields = {"compared_on": compared_on, "quoted_error": quoted_error}
        return messages.passed(rules.MODEL_PASS, "model", " ".join(self.remarks), **fields)

    def caveats(self) -> list[str]:
        """The cases that could not be judged, where others could."""
        return [
            f"The whole model's comparison on {case.trigger or 'the example'} is inconclusive:"
            f" {why.detail or why.rule.title}."
            for why, case in self._doubts.items()
            if self._compared_on
        ]

    def _check(self, case: Case) -> bool:
        shipped, comparison = self._route.shipped(), self.comparison(case)
        assert not isinstance(shipped, ExportFailure)
        outcome = comparison(shipped)
        gave_outputs = not isinstance(outcome, Differs) or outcome.output is not None
        self.ran_example |= case.probe == "example" and gave_outputs
        if isinstance(outcome, Inconclusive):
            if case.probe != "edge":
                self._doubts.setdefault(outcome, case)
            return True
        self._compared_on[case.probe] = None
        if isinstance(outcome, Match):
            if outcome.remark and case.probe != "edge":
                self.remarks[outcome.remark] = None
            if isinstance(shipped, OnnxCandidate) and (untrue := untrue_shape(shipped, case)):
                add_failure(self.failures, untrue)
            return True
        if outcome.rule is rules.RANDOMNESS_LOST:
            self._add_lost_randomness(comparison, outcome)
            return False
        try:
            diagnosis = self._search.diagnose(comparison, outcome)
            self._add(comparison, outcome, diagnosis)
        except Exception as error:
            # Failing to explain a mismatch must not lose it.
            self._record.own_error("explaining the model's mismatch", error)
            evidence = "The stage is a guess, since the search for it raised."
            self._add(comparison, outcome, Diagnosis("translation", evidence))
            return False
        if diagnosis.node_finding:
            with self._record.guard("looking past the failing nodes"):
                self._look_past(comparison, diagnosis.find_suspects())
        return False

    def _look_past(self, comparison: Comparison, failing: Sequence[Site]) -> None:
        """With PyTorch's values in place of the failing nodes, any other fault shows."""
        program, case = self._route.program, comparison.case
        observed = self._search.nodes.observed
        wrong = {
            s for s in program.live for f in observed[s].failures if f.finding.probe == case.probe
        }
        holders = [
            site
            for site in program.graph.sites.values()
            if not wrong.union(failing).isdisjoint([site, *inner_sites(site)])
        ]
        nodes = [
            node
            for site in holders
            for node in ([site.node] if site.call.used is None else site.node.users)
            if node is site.node or node.target is operator.getitem
        ]
        values = dict(zip(nodes, values_at(program, case.inputs, nodes), strict=True))
        if any(op_traits.is_random(site.call) for site in holders):
            return
        route = (
            self._route.given_values(values) if all(map(torch.is_tensor, values.values())) else None
        )
        if route is None:
            self._record.caveats.append("A second fault may hide behind the failing nodes.")
            return
        shipped = route.shipped()
        assert not isinstance(shipped, ExportFailure)
        outcome = comparison(shipped)
        if isinstance(outcome, Differs) and outcome.rule is not rules.RANDOMNESS_LOST:
            found = after_translation(route, comparison, outcome)
            evidence = f"{found.evidence} This is with PyTorch's values for the failing nodes."
            self._add(comparison, outcome, replace(found, evidence=evidence))

    def _add(self, comparison: Comparison, difference: Differs, diagnosis: Diagnosis) -> None:
        case, node = comparison.case, diagnosis.node_finding
        is_placed = any(
            f.finding.stage == diagnosis.stage and not f.finding.explained_by_nodes
            for f in self.failures
        )
        suspects = tuple(diagnosis.find_suspects() if node or not is_placed else ())
        evidence = diagnosis.evidence
        if suspects:
            listed = ", ".join(f"{s.name} ({s.call.op})" for s in suspects[:MOST_SUSPECTS])
            more = ", ..." if len(suspects) > MOST_SUSPECTS else "."
            verb = "It stops" if difference.output is None else "The values part"
            evidence += f" {verb} at {listed}{more}"
        finding = difference.finding(
            rules.MODEL_ERROR if difference.output is None else rules.MODEL_MISMATCH,
            level="warning" if case.probe == "edge" else "error",
            stage=diagnosis.stage,
            probe=case.probe,
            trigger=case.trigger,
            attribution=evidence,
            workaround=diagnosis.workaround,
            explained_by_nodes=node is not None,
            party=node.party if node else party_of(diagnosis.stage),
            translation=node.translation if node else "",
            **_pointing_at(suspects),
        )
        add_failure(self.failures, Failure(finding, difference, suspects, case, compare=comparison))

    def _add_lost_randomness(self, comparison: Comparison, difference: Differs) -> None:
        program = self._route.program
        behind = program.sites_behind_output(difference.output)
        suspects = tuple(s for s in sites_with(program, op_traits.is_random) if s in behind)
        finding = difference.finding(
            stage="runtime",
            probe="example",
            party="runtime",
            advice=rules.RANDOMNESS_LOST.help,
            **_pointing_at(suspects),
        )
        add_failure(self.failures, Failure(finding, difference, suspects, compare=comparison))


def _pointing_at(suspects: Sequence[Site]) -> dict[str, tuple[object, ...]]:
    locations = dict.fromkeys(source.location_of(site.node) for site in suspects)
    return {
        "suspects": tuple(site.name for site in suspects),
        "suspect_locations": tuple(filter(None, locations))[:MOST_SUSPECTS],
    }
