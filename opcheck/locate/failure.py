"""Evidence of a fault that can be replayed."""

from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from opcheck.fx.graph import Site
from opcheck.judge.case import Case
from opcheck.judge.node import NodeCase
from opcheck.judge.outcome import Differs, Outcome
from opcheck.models.model import Model
from opcheck.results import rules
from opcheck.results.records import Finding

_MOST_TRIGGERS = 4
_PARTIES = {
    "capture": "model",
    "decomposition": "pytorch",
    "translation": "onnxscript",
    "optimizer": "onnxscript",
    "runtime": "runtime",
    "runtime-optimizer": "runtime",
}


@dataclass(frozen=True)
class Failure:
    """The live form of a ``Finding``. Reproductions and ``fix`` read it, and never change it."""

    finding: Finding
    difference: Differs
    suspects: tuple[Site, ...] = ()
    case: NodeCase | Case | None = None
    """None where no inputs are needed: there is no translation, or the export raises."""
    op: str | None = None
    """None for the whole model."""
    made_up: bool = False
    """Whether the case holds none of the user's values."""
    compare: Callable[[Model], Outcome] | None = None
    """For the whole model: judges any other model on the same case."""

    @property
    def key(self) -> tuple[object, ...]:
        return key_of(self.op, self.finding)

    @property
    def is_by_chance(self) -> bool:
        """Whether a run that does not show it proves nothing."""
        return self.finding.rule_id == rules.UNREPEATABLE.id


def key_of(op: str | None, finding: Finding) -> tuple[object, ...]:
    """Equal for the findings that one reproduction stands for."""
    return op, finding.rule_id, finding.stage, finding.level, finding.suspects


def party_of(stage: str) -> str:
    return _PARTIES.get(stage, stage)


def add_failure(failures: list[Failure], new: Failure) -> None:
    """Keep one for each rule, stage, probe and level, naming the first few triggers."""

    def kind(finding: Finding) -> tuple[object, ...]:
        return (
            finding.rule_id,
            finding.stage,
            finding.probe,
            finding.level,
            finding.explained_by_nodes,
        )

    for index, old in enumerate(failures):
        if kind(old.finding) == kind(new.finding):
            triggers = filter(None, [*old.finding.trigger.split("; "), new.finding.trigger])
            joined = "; ".join(list(dict.fromkeys(triggers))[:_MOST_TRIGGERS])
            failures[index] = changed(old, trigger=joined)
            return
    failures.append(new)


def changed(failure: Failure, **fields: object) -> Failure:
    """A copy whose finding has these fields."""
    return Failure(**{**vars(failure), "finding": replace(failure.finding, **fields)})
