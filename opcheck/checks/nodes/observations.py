"""What the probes have shown about each node so far."""

from dataclasses import dataclass, field
from typing import Any

from opcheck.judge.outcome import Inconclusive, Match
from opcheck.locate.failure import Failure, add_failure
from opcheck.results import rules


@dataclass
class Observed:
    """All that is known of one node. It only records."""

    failures: list[Failure] = field(default_factory=list)
    compared_on: dict[str, None] = field(default_factory=dict)
    bypass: Inconclusive | None = None
    remark: str = ""
    negative_in: dict[int, bool] = field(default_factory=dict)
    """By slot, for integer inputs that no user input can change: whether any was below zero."""
    constants: dict[int, Any] = field(default_factory=dict)
    """By slot: the one-element inputs that no user input can change."""
    example: list[Any] | None = None
    """Its inputs in the example, kept only if nothing else is known to be valid for its op."""

    @property
    def never_negative(self) -> tuple[int, ...]:
        return tuple(slot for slot, seen in self.negative_in.items() if not seen)

    @property
    def has_error(self) -> bool:
        return any(failure.finding.level == "error" for failure in self.failures)

    def add(self, probe: str, seen: Match | Inconclusive | Failure) -> None:
        if not isinstance(seen, Inconclusive):
            self.compared_on[probe] = None
        elif seen.rule is rules.RANDOM and probe == "edge":
            return  # Unusual values must not cost the model its shared noise.
        elif self.bypass is None or self.bypass.rule is rules.NO_VALID_INPUTS:
            self.bypass = seen
        if isinstance(seen, Match) and probe == "materialized":
            self.remark = seen.remark
        if isinstance(seen, Failure):
            add_failure(self.failures, seen)
