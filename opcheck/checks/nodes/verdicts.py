"""From what the probes showed about a node to its result."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import onnx_ir as ir
import torch
from msgspec.structs import replace

from opcheck.checks.nodes.activations import tolerance_at
from opcheck.checks.nodes.observations import Ledger
from opcheck.checks.nodes.runner import Bench, Outcome
from opcheck.exporter.steps import computed_values
from opcheck.fx import source, tensors
from opcheck.fx.graph import Site
from opcheck.fx.program import Program
from opcheck.results import messages, rules
from opcheck.results.base import Location
from opcheck.results.records import Finding, Result, Verdict

_FLOAT32_OVER_FLOAT64 = torch.finfo(torch.float32).eps / torch.finfo(torch.float64).eps
REFUSALS = (rules.RUNTIME_ERROR.id, rules.MISSING_KERNEL.id)
_NO_OUTPUT = (*REFUSALS, rules.UNTRANSLATABLE.id, rules.CRASH.id)


@dataclass
class Verdicts:
    program: Program
    bench: Bench
    ledger: Ledger
    origin: Location | None
    shipped: ir.Model | None
    """None if the export raised, or the route has no ONNX."""
    shipped_ran_example: bool = False
    model_verdict: Verdict = "bypass"

    def findings(self, site: Site) -> list[Finding]:
        """The node's findings that are its own, and that reach the user's model."""
        return [] if self._excuse(site) else self.ledger.records[site].findings

    def discount_unneeded_precision(self) -> None:
        """A float64 node that is right only to float32 does no harm where no float64 comes out.

        Unless the error grows on its way, which the whole model shows. Else it is a warning.
        """
        if self.model_verdict == "fail":
            return
        wide = [node for node in self.program.outputs if _is_double(node.meta.get("val"))]
        needed = self.program.sites_behind(wide)
        for site, record in self.ledger.records.items():
            if site not in needed and tolerance_at(site, self.bench.options) is None:
                harmless = [f for f in record.findings if _is_float32_rounding(site, f)]
                record.findings = [f for f in record.findings if f not in harmless]
                if self.model_verdict == "bypass":
                    record.findings += [replace(finding, level="warning") for finding in harmless]

    def result(self, site: Site, name: str = "") -> Result:
        record, call = self.ledger.records[site], site.call
        lowered = self.bench.lowered(call)
        fields: dict[str, Any] = {
            "node": name or site.name,
            "op": call.op,
            "module": source.module_of(site.node),
            "onnx_ops": () if isinstance(lowered, Outcome) else lowered.ops,
        }
        excuse = self._excuse(site)
        if record.compared_on and not record.findings and not excuse:
            compared_on = tuple(record.compared_on)
            return messages.passed(rules.NODE_PASS, "node", compared_on=compared_on, **fields)

        fields.update(
            called=source.called_function(site.node, call.op),
            location=source.location_of(site.node) or self.origin,
            stack=source.stack_of(site.node),
            inputs=tuple(str(tensors.info(value)) for value in call.inputs),
        )
        if record.findings and not excuse:
            text = "" if isinstance(lowered, Outcome) else lowered.text
            compared_on = tuple(record.compared_on)
            return messages.failed(
                record.findings, "node", onnx=text, compared_on=compared_on, **fields
            )
        bypass = excuse or record.bypass or Outcome(rules.NO_VALID_INPUTS)
        return messages.bypassed(bypass.rule, "node", bypass.summary, **fields)

    def _excuse(self, site: Site) -> Outcome | None:
        record = self.ledger.records[site]
        inner = (each for graph in site.subgraphs for each in graph.all_sites())
        for each in inner:
            gravest = min(self.findings(each), key=messages.gravity, default=None)
            if gravest and (gravest.level == "error" or (record.findings and not record.has_error)):
                return Outcome(rules.SUBGRAPH_FAILS, each.name)
        if not record.findings:
            return None
        first = record.findings[0]
        alone = f"on its own it {first.summary}"
        if self._needs_its_graph(site, record.findings):
            return Outcome(rules.NEEDS_ITS_GRAPH, alone)
        if first.rule_id == rules.UNTRANSLATABLE.id:
            return None if self.shipped is None else Outcome(rules.TRANSLATION_NOT_GIVEN)
        if site not in self.program.live or self._was_replaced(site, record.findings):
            return Outcome(rules.NOT_IN_MODEL, alone)
        return None

    def _was_replaced(self, site: Site, findings: list[Finding]) -> bool:
        """The runtime fails on the node alone, but the optimizer may have taken it out."""
        if self.shipped is None or site.node not in self.program.graph.sites:
            return False
        folded = site.node not in self.program.varying and site.name not in self._shipped_names
        if all(finding.rule_id in REFUSALS for finding in findings):
            ran = self.shipped_ran_example and self.model_verdict != "fail"
            return findings[0].probe == "example" if ran else folded
        # A wrong translation is folded into a wrong constant, but the runtime takes no part.
        only_the_runtime = all(finding.stage == "runtime" for finding in findings)
        return folded and only_the_runtime and self.model_verdict == "pass"

    def _needs_its_graph(self, site: Site, findings: list[Finding]) -> bool:
        """Without ONNX, the runtime folds and rewrites out of sight: only the model can tell."""
        on_top = site.node in self.program.graph.sites
        if self.bench.takes_onnx or self.model_verdict != "pass" or not on_top:
            return False
        if all(finding.rule_id in _NO_OUTPUT for finding in findings):
            return self.shipped_ran_example and findings[0].probe == "example"
        return site.node not in self.program.varying

    @cached_property
    def _shipped_names(self) -> dict[str, str]:
        return computed_values(self.shipped) if self.shipped else {}


def _is_double(value: Any) -> bool:
    return getattr(value, "dtype", None) in (torch.float64, torch.complex128)


def _is_float32_rounding(site: Site, finding: Finding) -> bool:
    mismatch = finding.mismatch
    return (
        mismatch is not None
        and _is_double(site.call.select(site.call.output)[mismatch.output])
        and float(mismatch.excess) <= _FLOAT32_OVER_FLOAT64
    )
