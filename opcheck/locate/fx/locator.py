"""Placing a fault of an export at its stage and its FX nodes."""

import operator
from collections.abc import Sequence
from dataclasses import replace

import torch

from opcheck.fx import source
from opcheck.fx.graph import Site
from opcheck.fx.trace import values_at
from opcheck.judge import op_traits
from opcheck.judge.case import Judged
from opcheck.judge.outcome import Differs
from opcheck.locate.failure import Failure, add_failure, party_of
from opcheck.locate.fx.bisect import MOST_SUSPECTS
from opcheck.locate.fx.first_wrong_stage import (
    FailingNodes,
    StageSearch,
    WrongStage,
    after_translation,
    inner_sites,
)
from opcheck.locate.fx.on_case import OnCase, sites_with
from opcheck.locate.locator import Notebook
from opcheck.models.comparison import Comparison
from opcheck.models.model import Model
from opcheck.models.route import ExportFailure, Route
from opcheck.results import rules

# Faults of the runtime that no search can place, since no two runs are alike.
_SUSPECTED = {
    rules.RANDOMNESS_LOST: op_traits.is_random,
    rules.UNREPEATABLE: op_traits.adds_at_indices,
}


class FxLocator:
    def __init__(
        self, route: Route, comparison: Comparison, failing_nodes: FailingNodes, record: Notebook
    ) -> None:
        self._route, self._comparison, self._record = route, comparison, record
        self._failing_nodes = failing_nodes
        self._search = StageSearch(route, comparison.reference, failing_nodes)
        self._failures: list[Failure] = []

    def settle(self, judged: Judged, model: Model) -> Judged:
        return OnCase(judged.case, self._route.program, self._comparison).settle(judged, model)

    def locate(self, judged: Sequence[Judged]) -> list[Failure]:
        for each in judged:
            if isinstance(each.outcome, Differs):
                self._locate(OnCase(each.case, self._route.program, self._comparison), each.outcome)
        return self._failures

    def _locate(self, comparison: OnCase, outcome: Differs) -> None:
        if outcome.rule in _SUSPECTED:
            self._add_by_its_rule(comparison, outcome)
            return
        diagnosis = WrongStage("translation", "The stage is a guess, since its search raised.")
        try:
            diagnosis = self._search.diagnose(comparison, outcome)
            self._add(comparison, outcome, diagnosis)
        except Exception as error:
            # Failing to explain a mismatch must not lose it.
            self._record.own_error("explaining the model's mismatch", error)
            self._add(comparison, outcome, replace(diagnosis, find_suspects=list))
            return
        if diagnosis.node_finding:
            with self._record.guard("looking past the failing nodes"):
                self._look_past(comparison, diagnosis.find_suspects())

    def _look_past(self, comparison: OnCase, failing: Sequence[Site]) -> None:
        """With PyTorch's values in place of the failing nodes, any other fault shows."""
        program, case = self._route.program, comparison.case
        wrong = program.live.intersection(self._failing_nodes(case, False))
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

    def _add(self, comparison: OnCase, difference: Differs, diagnosis: WrongStage) -> None:
        case, node = comparison.case, diagnosis.node_finding
        is_placed = any(
            f.finding.stage == diagnosis.stage and not f.finding.explained_by_nodes
            for f in self._failures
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
            level=case.level,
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
        add_failure(
            self._failures, Failure(finding, difference, suspects, case, compare=comparison)
        )

    def _add_by_its_rule(self, comparison: OnCase, difference: Differs) -> None:
        program, case = self._route.program, comparison.case
        behind = program.sites_behind_output(difference.output)
        suspects = tuple(s for s in sites_with(program, _SUSPECTED[difference.rule]) if s in behind)
        finding = difference.finding(
            level=case.level,
            stage="runtime",
            probe=case.probe,
            trigger=case.trigger,
            party="runtime",
            advice=difference.rule.help,
            **_pointing_at(suspects),
        )
        add_failure(self._failures, Failure(finding, difference, suspects, compare=comparison))


def _pointing_at(suspects: Sequence[Site]) -> dict[str, tuple[object, ...]]:
    locations = dict.fromkeys(source.location_of(site.node) for site in suspects)
    return {
        "suspects": tuple(site.name for site in suspects),
        "suspect_locations": tuple(filter(None, locations))[:MOST_SUSPECTS],
    }
