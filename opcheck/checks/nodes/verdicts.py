"""From what the probes showed about a node to its result. It changes no observation."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from opcheck.checks.nodes.examination import NodeExamination
from opcheck.fx import source, tensors
from opcheck.fx.graph import Site
from opcheck.judge import op_traits
from opcheck.judge.excuses import Excuse
from opcheck.judge.outcome import Differs, Inconclusive
from opcheck.locate.failure import Failure, changed
from opcheck.models.route import NodeEvidence, Route
from opcheck.results import messages, rules
from opcheck.results.base import Location
from opcheck.results.records import Finding, Result, Verdict

_FLOAT32_OVER_FLOAT64 = torch.finfo(torch.float32).eps / torch.finfo(torch.float64).eps


@dataclass
class Verdicts:
    """Weighs each node's failures against what the whole model showed."""

    nodes: NodeExamination
    origin: Location | None = None
    route: Route | None = None
    """None where there is no whole model."""
    model_ran_example: bool = False
    model_verdict: Verdict = "bypass"
    in_training: bool = False

    def failures(self, site: Site) -> list[Failure]:
        """The node's failures that are its own, and that reach the user's model."""
        failures = self._weighed(site)
        return [] if self._excuse(site, failures) else failures

    def result(self, site: Site, name: str = "") -> Result:
        observed, call = self.nodes.observed[site], site.call
        lowered = self.nodes.runner.lowered(call)
        fields: dict[str, Any] = {
            "node": name or site.name,
            "op": call.op,
            "module": source.module_of(site.node),
            "onnx_ops": () if isinstance(lowered, Differs) else lowered.ops,
            "ran_on": self.nodes.runner.ran_on.get(call.signature, ""),
        }
        failures, compared_on = self._weighed(site), tuple(observed.compared_on)
        excuse = self._excuse(site, failures)
        if excuse and excuse.rule is not rules.SUBGRAPH_FAILS:
            Excuse.NOT_IN_MODEL.use()
        elif any(_is_float32_rounding(site, f.finding) for f in observed.failures) and not any(
            failure.finding.level == "error" for failure in failures
        ):
            Excuse.UNUSED_FLOAT64.use()
        if compared_on and not (failures or excuse or self.nodes.has_own_noise(site)):
            return messages.passed(
                rules.NODE_PASS, "node", observed.remark, compared_on=compared_on, **fields
            )

        fields.update(
            called=source.called_function(site.node, call.op),
            location=source.location_of(site.node) or self.origin,
            stack=source.stack_of(site.node),
            inputs=tuple(str(tensors.info(value)) for value in call.inputs),
        )
        if failures and not excuse:
            text = "" if isinstance(lowered, Differs) else lowered.text
            findings = [failure.finding for failure in failures]
            return messages.failed(findings, "node", onnx=text, compared_on=compared_on, **fields)
        why = excuse or observed.bypass or Inconclusive(rules.NO_VALID_INPUTS)
        detail = why.detail
        if why.rule is rules.RANDOM and self.in_training and op_traits.is_in_training(call):
            detail = "call model.eval() to get it checked"
        return messages.bypassed(why.rule, "node", detail, quoted_error=why.quoted_error, **fields)

    def _weighed(self, site: Site) -> list[Failure]:
        """A float64 node that is right only to float32 does no harm where no float64 comes out.

        Unless the error grows on its way, which the whole model shows. Else it is a warning.
        """
        failures = self.nodes.observed[site].failures
        if failures and self.in_training and op_traits.is_in_training(site.call):
            return [_blaming_the_mode(failures[0])]
        if not failures or self.model_verdict == "fail" or site in self._behind_a_double:
            return failures
        if self.nodes.tolerance_at(site):
            return failures
        harmless = [f for f in failures if _is_float32_rounding(site, f.finding)]
        warnings = [changed(f, level="warning") for f in harmless if self.model_verdict == "bypass"]
        return [f for f in failures if not _is_float32_rounding(site, f.finding)] + warnings

    def _excuse(self, site: Site, failures: list[Failure]) -> Inconclusive | None:
        only_warnings = failures and all(f.finding.level != "error" for f in failures)
        for inner in (each for graph in site.subgraphs for each in graph.all_sites()):
            found = self.failures(inner) if inner in self.nodes.observed else []
            if any(only_warnings or failure.finding.level == "error" for failure in found):
                return Inconclusive(rules.SUBGRAPH_FAILS, inner.name)
        if not failures:
            return None
        evidence = NodeEvidence(
            site.node,
            tuple(failure.difference for failure in failures),
            frozenset(failure.finding.stage for failure in failures),
            failures[0].finding.probe == "example",
            self.model_ran_example,
            self.model_verdict,
        )
        if self.route and (excuse := self.route.excuse(evidence)):
            return excuse
        # The exporter translates even a node that nothing reads.
        stops_export = failures[0].difference.rule is rules.UNTRANSLATABLE
        is_dead = site not in self.nodes.program.live and not stops_export
        return evidence.bypass(rules.NOT_IN_MODEL) if is_dead else None

    @cached_property
    def _behind_a_double(self) -> set[Site]:
        program = self.nodes.program
        return program.sites_behind([n for n in program.outputs if _is_double(n.meta.get("val"))])


def _blaming_the_mode(failure: Failure) -> Failure:
    rule = rules.TRAINING_MODE
    texts = {"attribution": "", "attribution_error": "", "advice": rule.help, "translation": ""}
    return changed(failure, rule_id=rule.id, stage="capture", party="model", **texts)


def _is_double(value: Any) -> bool:
    return getattr(value, "dtype", None) in (torch.float64, torch.complex128)


def _is_float32_rounding(site: Site, finding: Finding) -> bool:
    mismatch = finding.mismatch
    return (
        mismatch is not None
        and _is_double(site.call.select(site.call.output)[mismatch.output])
        and float(mismatch.excess) <= _FLOAT32_OVER_FLOAT64
    )
