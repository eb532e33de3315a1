"""The route that has no ONNX: a plain aten graph, through OpenVINO's PyTorch front end."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch.fx import Node

from opcheck.exporter.fx_packing import PackedCall, pack_call
from opcheck.exporter.steps import Exporter
from opcheck.fx.call import Call
from opcheck.fx.program import Program
from opcheck.judge.outcome import Differs, Inconclusive
from opcheck.models.candidates import FxCandidate, Host
from opcheck.models.route import ExportStep, NodeEvidence
from opcheck.results import rules
from opcheck.support.errors import root_cause


@dataclass
class FxLowering:
    """Packs a call as it is."""

    exporter: Exporter

    def lower(self, call: Call) -> PackedCall | Differs:
        try:
            return pack_call(call)
        except Exception as error:
            return Differs(rules.UNTRANSLATABLE, "cannot be translated", "", root_cause(error))


@dataclass
class FxRoute(FxLowering):
    """A graph that the runtime takes as it is."""

    host: Host
    capture: Callable[[], Any]

    @property
    def program(self) -> Program:
        return self.host.program

    def expect(self, input_sets: Sequence[Sequence[Any]]) -> None:
        """The model shares its worker with the nodes, so it cannot start early."""

    def shipped(self) -> FxCandidate:
        return self._packed

    def steps(self) -> Iterator[ExportStep]:
        evidence = "Each node is right alone, so the fault is in how OpenVINO joins them."
        yield ExportStep("runtime-optimizer", evidence, None, self._packed)

    def given_values(self, values: Mapping[Node, Any]) -> None:
        return None

    def excuse(self, node: NodeEvidence) -> Inconclusive | None:
        """The runtime folds and rewrites out of sight: only the model can tell."""
        if node.model_verdict != "pass" or node.node not in self.program.graph.sites:
            return None
        if all(each.output is None and each.rule is not rules.TIMEOUT for each in node.differences):
            harmless = node.model_ran_example and node.fails_on_example
        else:
            harmless = node.node not in self.program.varying
        return node.bypass(rules.NEEDS_ITS_GRAPH) if harmless else None

    @cached_property
    def _packed(self) -> FxCandidate:
        return self.host.pack(self.program.outputs)
