"""After a whole-model mismatch: go through the export's steps, and name the first wrong one.

The place is then narrowed by bisection.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from opcheck.fx import tensors
from opcheck.fx.call import fits
from opcheck.fx.graph import Site
from opcheck.fx.program import Program
from opcheck.judge.case import Case
from opcheck.judge.outcome import Differs, Match
from opcheck.locate.fx import bisect
from opcheck.locate.fx.on_case import OnCase
from opcheck.models.candidates import EagerCandidate
from opcheck.models.reference import Reference
from opcheck.models.route import Route
from opcheck.results import rules
from opcheck.results.records import Finding

FailingNodes = Callable[[Case, bool], Mapping[Site, Sequence[Finding]]]
"""The nodes that fail alone under a case's probe; with True, only those that do on that case."""

_REFUSALS = (rules.RUNTIME_ERROR.id, rules.MISSING_KERNEL.id)


@dataclass(frozen=True)
class WrongStage:
    """The stage of a mismatch, and the evidence for it."""

    stage: str
    evidence: str
    find_suspects: Callable[[], Sequence[Site]] = list
    """Put off, because it is slow and only a stage's first mismatch needs it."""
    workaround: str = ""
    node_finding: Finding | None = None
    """Where failing nodes explain it: the first one's finding."""


@dataclass
class StageSearch:
    """Finds the stage of each mismatch of one model."""

    route: Route
    reference: Reference
    failing_nodes: FailingNodes

    def diagnose(self, comparison: OnCase, difference: Differs) -> WrongStage:
        return (
            self._fixed_input(comparison.case)
            or self._in_pytorch(comparison)
            or self._failing_nodes(comparison.case, difference.output)
            or after_translation(self.route, comparison, difference)
        )

    @cached_property
    def _captured(self) -> Program:
        return Program(self.route.capture())

    def _fixed_input(self, case: Case) -> WrongStage | None:
        for node, value in zip(self.route.program.inputs, case.inputs, strict=True):
            if not fits(recorded := node.meta.get("val"), value):
                return WrongStage(
                    "capture",
                    f"The export fixed the input {node.name} as {tensors.info(recorded)}, but the"
                    f" model also takes {tensors.info(value)}.",
                )
        return None

    def _in_pytorch(self, comparison: OnCase) -> WrongStage | None:
        program, case = self.route.program, comparison.case
        decomposed = comparison(EagerCandidate(program))
        if not isinstance(decomposed, Differs):
            return None
        is_captured_wrongly = isinstance(comparison(EagerCandidate(self._captured)), Differs)

        def suspects() -> list[Site]:
            right = bisect.RightValues(program, decomposed.output)
            if is_captured_wrongly:
                for entry in self.reference.trace(case.inputs).entries:
                    right.add(tensors.from_array(entry.value))
            else:
                self._captured.run(case.inputs, right.evaluate)
            return bisect.in_graph(program, case.inputs, decomposed.output, right)

        if is_captured_wrongly:
            evidence = "The graph that torch.export captured differs from the module, in PyTorch."
            return WrongStage("capture", f"{evidence} {case.hint}".strip(), suspects)
        evidence = "The captured graph is right in PyTorch, and the decomposed one is wrong."
        return WrongStage("decomposition", evidence, suspects)

    def _failing_nodes(self, case: Case, output: int | None) -> WrongStage | None:
        program = self.route.program
        behind = program.sites_behind_output(output)
        failing = self.failing_nodes(case, True)
        culprits = {
            site: finding
            for site in program.sites
            if site in behind
            for finding in failing.get(site, ())
            if finding.rule_id != rules.IMPRECISE_KERNEL.id
            # A model that gave outputs has had such a node folded into a constant.
            if output is None or finding.rule_id not in _REFUSALS or site.node in program.varying
        }
        sites = [site for site in culprits if not any(s in culprits for s in inner_sites(site))]
        if not sites:
            return None
        many = f"{len(sites)} failing nodes explain it."
        evidence = many if len(sites) > 1 else "A failing node explains it."
        first = culprits[sites[0]]
        return WrongStage(first.stage, evidence, lambda: sites, node_finding=first)


def after_translation(route: Route, comparison: OnCase, difference: Differs) -> WrongStage:
    step = next(
        step
        for step in route.steps()
        if step.without is None or not isinstance(comparison(step.without), Differs)
    )
    # Only a match will do: an inconclusive comparison has checked nothing.
    right = (how for how, each in step.workarounds.items() if isinstance(comparison(each), Match))
    fuses = step.stage == "runtime-optimizer"
    return WrongStage(
        step.stage,
        step.evidence,
        lambda: bisect.in_runtime(
            route.program, comparison, difference.output, step.with_it, fuses
        ),
        next(right, ""),
    )


def inner_sites(site: Site) -> list[Site]:
    return [inner for graph in site.subgraphs for inner in graph.all_sites()]
