"""What the checks ask of a way from a model to a runtime."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch.fx import Node

from opcheck.exporter.fx_packing import PackedCall
from opcheck.exporter.lowering import Lowered
from opcheck.exporter.steps import Exporter
from opcheck.fx.call import Call
from opcheck.fx.program import Program
from opcheck.judge.outcome import Differs, Inconclusive
from opcheck.models.candidates import Candidate
from opcheck.results import rules


@dataclass(frozen=True)
class ExportStep:
    """A step after translation. It is at fault if the model is right without it."""

    stage: str
    evidence: str
    without: Candidate | None
    """None for the step that is left when all others are cleared."""
    with_it: Candidate
    workarounds: Mapping[str, Candidate] = field(default_factory=dict)
    """By how a user asks for it, mildest first."""


@dataclass(frozen=True)
class ExportFailure:
    """An export that raised, as plain data."""

    stage: str
    text: str

    @property
    def difference(self) -> Differs:
        return Differs(rules.EXPORT_FAILED, "cannot be exported", quoted_error=self.text)


class Lowering(Protocol):
    """Makes one call runnable on its own."""

    exporter: Exporter

    def lower(self, call: Call) -> Lowered | PackedCall | Differs: ...


class Route(Lowering, Protocol):
    """One graph on its way to one runtime."""

    @property
    def program(self) -> Program: ...

    @property
    def capture(self) -> Callable[[], Any]:
        """Gives the graph as it was before decomposition."""

    def expect(self, input_sets: Sequence[Sequence[Any]]) -> None:
        """A hint: the shipped model will be run on these first."""

    def shipped(self) -> Candidate | ExportFailure:
        """What the user gets. This may wait for the export to end."""

    def steps(self) -> Iterator[ExportStep]:
        """Last step first."""

    def given_values(self, values: Mapping[Node, Any]) -> "Route | None":
        """The route with these nodes replaced by PyTorch's values, if that can be done."""

    def excuse(self, node: "NodeEvidence") -> Inconclusive | None:
        """Why a node that fails alone does no harm in the model, if it does not."""


@dataclass(frozen=True)
class NodeEvidence:
    """What is known of a node that fails alone, and of its model."""

    node: Node
    differences: tuple[Differs, ...]
    stages: frozenset[str]
    fails_on_example: bool
    model_ran_example: bool
    model_verdict: str

    def bypass(self, rule: rules.Rule) -> Inconclusive:
        first = self.differences[0]
        detail = ": ".join(filter(None, [f"on its own it {first.symptom}", first.detail]))
        return Inconclusive(rule, detail, first.quoted_error)
