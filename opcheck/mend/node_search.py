"""Mending a program's failing nodes: each alone, as a constant, or as the op that it came from."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from opcheck.checks.nodes.examination import NodeExamination
from opcheck.checks.nodes.program import check_program
from opcheck.checks.record import RunRecord
from opcheck.config.options import Options
from opcheck.exporter import kept_calls
from opcheck.fx.graph import Site
from opcheck.inputs.program_axes import DynamicAxes
from opcheck.judge.node import NodeCase
from opcheck.locate.failure import Failure
from opcheck.mend import folding, refutation
from opcheck.mend.builder import Blocked, Builder
from opcheck.mend.call_search import CallRunners, CallSearch
from opcheck.mend.formulations import formulations_for
from opcheck.mend.plan import Plan
from opcheck.mend.refutation import Evidence, FailingNode
from opcheck.mend.tools import Tools
from opcheck.results import rules


def is_worth_mending(failure: Failure, options: Options) -> bool:
    """A kernel that rounds a little more leaves a model right, unless the user says otherwise."""
    counts = options.fail_on == "warning" or failure.finding.rule_id != rules.IMPRECISE_KERNEL.id
    return counts and not failure.finding.explained_by_nodes


class NodeSearch:
    """Extends ``plan``, and remembers what was in vain."""

    def __init__(self, builder: Builder, tools: Tools) -> None:
        self.plan = Plan()
        self.refused: dict[str, dict[str, str]] = {}
        """Why, by the signature of each call that has no cure, and then by the means."""
        self._builder = builder
        self._runners = CallRunners(builder.subject.exporter, tools)
        self._evidence: dict[str, list[Evidence]] = {}
        self._by_choice: set[str] = set()
        self._never_keep: set[str] = set()

    def mend(self, nodes: NodeExamination, axes: DynamicAxes, failures: Sequence[Failure]) -> None:
        """``failures`` are those of the examined program's nodes."""
        before = self.plan
        self._mend_each(nodes, axes, failures)
        if changed := self.plan.kept ^ before.kept:
            try:
                self.mend_origins(changed)
            except Blocked:
                self._never_keep |= changed
                self.plan = replace(self.plan, kept=before.kept - (before.kept - self.plan.kept))
                self._mend_each(nodes, axes, failures)

    def mend_origins(
        self, origins: Collection[str | None], inputs: Sequence[Any] | None = None
    ) -> None:
        """Check just the nodes that these captured sites have now become, and mend them."""
        program, runners = self._builder.program(self.plan), self._runners
        sites = [site for site in program.sites if kept_calls.origin_of(site.node) in origins]
        runner = runners.runner(list(self.plan.cures.values()))
        runner.options = options = runners.tools.options
        record = RunRecord("trial", options)
        verdicts = check_program(
            program, inputs or self._builder.example(), runner, record, only=sites
        )
        failures = [each for site in sites for each in verdicts.failures(site)]
        self.mend(
            verdicts.nodes, DynamicAxes(program, self._builder.subject.declared_dims), failures
        )

    def _mend_each(
        self, nodes: NodeExamination, axes: DynamicAxes, found: Sequence[Failure]
    ) -> None:
        groups: dict[str, list[Failure]] = {}
        for failure in found:
            if is_worth_mending(failure, self._runners.tools.options):
                groups.setdefault(failure.suspects[0].call.signature, []).append(failure)
        if not groups:
            return
        firsts = [group[0].suspects[0] for group in groups.values()]
        examples = refutation.example_cases(nodes, axes, self._builder.example(), firsts)
        foldable, origins = folding.foldable(nodes.program), self._builder.origins(self.plan)
        for site, (signature, failures) in zip(firsts, groups.items(), strict=True):
            sites = {failure.suspects[0] for failure in failures}
            wholes = {kept_calls.origin_of(each.node) for each in sites}
            keepable = [origins[name] for name in wholes if self._can_keep(origins.get(name), site)]
            is_users = site.call.target in self._runners.plain.translations
            if site.sources and sites <= foldable and not is_users and self._fold(sites):
                continue
            if keepable and all(formulations_for(each.call.target) for each in keepable):
                self._keep(keepable)
                continue
            if signature not in self.refused and site in examples:
                evidence = self._evidence.setdefault(signature, [])
                evidence += _evidence_in(failures, site)
                only_on_edges = all(map(_is_unusual, failures))
                observed = nodes.observed[site]
                known = nodes.program, axes, observed, examples[site], evidence, only_on_edges
                if self._cure(FailingNode(site, *known)):
                    continue
            self.refused.setdefault(signature, {})
            if keepable:
                self._keep(keepable)
            elif chosen := self._by_choice & wholes:
                # The whole op has no cure, but its pieces may have.
                self._never_keep |= chosen
                self.plan = replace(self.plan, kept=self.plan.kept - chosen)

    def _cure(self, node: FailingNode) -> bool:
        search, signature = CallSearch(node, self._runners), node.site.call.signature
        cure, old = search.run(), self.plan.cures.get(signature)
        if cure is None or (old and old.done == cure.done):
            self.refused[signature] = search.refused
        else:
            self.plan = replace(self.plan, cures={**self.plan.cures, signature: cure})
        return bool(cure or old)

    def _fold(self, sites: Collection[Site]) -> bool:
        keys = set(map(folding.key_of, sites)) - self.plan.folded
        self.plan = replace(self.plan, folded=self.plan.folded | keys)
        return bool(keys)

    def _can_keep(self, origin: Site | None, piece: Site) -> bool:
        if origin is None or origin.name in self._never_keep or origin.call.op == piece.call.op:
            return False
        return kept_calls.can_keep(origin)

    def _keep(self, origins: Sequence[Site]) -> None:
        names = {origin.name for origin in origins}
        self._by_choice |= names - self.plan.kept
        self.plan = replace(self.plan, kept=self.plan.kept | names)


def _is_unusual(failure: Failure) -> bool:
    """A fail on an everyday edge, such as a padded mask, is an error like any other."""
    return failure.finding.probe == "edge" and failure.finding.level != "error"


def _evidence_in(failures: Sequence[Failure], site: Site) -> list[Evidence]:
    """Of many equal nodes, a few are enough. The next check covers the rest."""
    few = list(dict.fromkeys(failure.suspects[0] for failure in failures))[:2]
    return [
        Evidence(case, _is_unusual(failure))
        for failure in failures
        if failure.suspects[0] in few and isinstance(case := failure.case, NodeCase)
        if case.call.signature == site.call.signature
    ]
