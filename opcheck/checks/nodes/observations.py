"""What the probes have shown about each node so far."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from opcheck.checks.nodes.blame import Attribution, attribute
from opcheck.checks.nodes.runner import AGREED, Bench, Outcome, Trial
from opcheck.fx.graph import Site
from opcheck.results import rules
from opcheck.results.records import Finding
from opcheck.support.errors import root_cause

_MOST_TRIGGERS = 4


@dataclass
class NodeRecord:
    findings: list[Finding] = field(default_factory=list)
    compared_on: dict[str, None] = field(default_factory=dict)
    bypass: Outcome | None = None
    negative_in: dict[int, bool] = field(default_factory=dict)
    """By slot, for integer inputs that no user input can change: whether any was below zero."""

    @property
    def never_negative(self) -> tuple[int, ...]:
        return tuple(slot for slot, seen in self.negative_in.items() if not seen)

    @property
    def has_error(self) -> bool:
        return any(finding.level == "error" for finding in self.findings)


@dataclass(frozen=True)
class Evidence:
    """Inputs that show a failure, kept for its reproduction."""

    trial: Trial
    outcome: Outcome
    made_up: bool


def failure_key(op: str, finding: Finding) -> tuple[str, ...]:
    """Equal for the findings that one reproduction stands for."""
    return op, finding.rule_id, finding.stage, finding.level


def add_finding(findings: list[Finding], new: Finding) -> None:
    """Keep one finding for each rule, stage and probe, naming the first few triggers."""
    for index, old in enumerate(findings):
        if (old.rule_id, old.stage, old.probe) == (new.rule_id, new.stage, new.probe):
            triggers = dict.fromkeys(filter(None, [*old.trigger.split("; "), new.trigger]))
            findings[index] = replace(old, trigger="; ".join(list(triggers)[:_MOST_TRIGGERS]))
            return
    findings.append(new)


class Ledger:
    def __init__(self, sites: Iterable[Site], bench: Bench) -> None:
        self.records = {site: NodeRecord() for site in sites}
        self.evidence: dict[tuple[str, ...], Evidence] = {}
        self.errors: list[str] = []
        self._bench = bench
        self._attributions: dict[tuple[object, ...], Attribution] = {}

    def enter(
        self,
        sites: Iterable[Site],
        probe: str,
        outcome: Outcome,
        trial: Trial | None = None,
        trigger: str = "",
        made_up: bool = False,
    ) -> None:
        finding = None
        if outcome.failed:
            finding = self._finding(probe, outcome, trial, trigger)
        for site in sites:
            record = self.records[site]
            if finding or outcome is AGREED:
                record.compared_on[probe] = None
            elif record.bypass is None or record.bypass.rule is rules.NO_VALID_INPUTS:
                record.bypass = outcome
            if finding:
                add_finding(record.findings, finding)
            if finding and trial:
                key = failure_key(site.call.op, finding)
                known = self.evidence.get(key)
                if known is None or (made_up and not known.made_up):
                    self.evidence[key] = Evidence(trial, outcome, made_up)

    def own_error(self, sites: list[Site], error: Exception) -> None:
        text = root_cause(error)
        self.errors.append(f"while checking {sites[0].call.op}: {text}")
        for site in sites:
            self.records[site].bypass = Outcome(rules.OWN_ERROR, text)

    def _finding(self, probe: str, outcome: Outcome, trial: Trial | None, trigger: str) -> Finding:
        attribution = Attribution("translation")
        if trial:
            key = (trial.call.signature, outcome.rule, trigger)
            if key not in self._attributions:
                self._attributions[key] = attribute(self._bench, trial, outcome)
            attribution = self._attributions[key]
        rule, summary = outcome.rule, outcome.summary
        if outcome.slight and attribution.stage == "runtime":
            rule, summary = rules.IMPRECISE_KERNEL, "is slightly imprecise"
        return Finding(
            rule_id=rule.id,
            level="warning" if probe == "edge" else rule.level,
            stage=attribution.stage,
            probe=probe,
            summary=summary,
            trigger=trigger,
            mismatch=outcome.mismatch,
            attribution=attribution.evidence,
        )
