"""The route of ``torch.onnx.export``: decompose, translate to ONNX, convert, optimize."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torch.fx import Node

from opcheck.exporter.lowering import Lowered, lower, require_lowering
from opcheck.exporter.steps import Exporter
from opcheck.fx.call import Call
from opcheck.fx.program import Program
from opcheck.judge.outcome import Differs, Inconclusive
from opcheck.models.candidates import Host, OnnxCandidate
from opcheck.models.route import ExportFailure, ExportStep, NodeEvidence
from opcheck.results import rules
from opcheck.support.errors import root_cause

REFERENCE_SECONDS = 20.0
SIDES_WITH_PYTORCH = "ONNX's reference evaluator sides with PyTorch."
_REFUSALS = (rules.RUNTIME_ERROR, rules.MISSING_KERNEL)


@dataclass
class OnnxLowering:
    """Lowers a call by the exporter's own translation."""

    exporter: Exporter

    def lower(self, call: Call) -> Lowered | Differs:
        try:
            return lower(call, self.exporter)
        except Exception as error:
            require_lowering(self.exporter)
            if not self.exporter.registry.is_registered(call.target):
                return Differs(rules.UNTRANSLATABLE, "has no ONNX translation")
            return Differs(rules.UNTRANSLATABLE, "cannot be translated", "", root_cause(error))


@dataclass
class DynamoRoute(OnnxLowering):
    """An export to ONNX, which may still be running."""

    host: Host
    capture: Callable[[], Any]
    shipment: Callable[[], OnnxCandidate | ExportFailure]
    on_expected: Callable[[Sequence[Sequence[Any]]], None] | None = None
    given: Mapping[Node, Any] | None = None

    @property
    def program(self) -> Program:
        return self.host.program

    def expect(self, input_sets: Sequence[Sequence[Any]]) -> None:
        if self.on_expected:
            self.on_expected(input_sets)

    def shipped(self) -> OnnxCandidate | ExportFailure:
        return self._shipped

    def steps(self) -> Iterator[ExportStep]:
        shipped = self._shipped
        assert isinstance(shipped, OnnxCandidate)
        if levels := self.host.worker.describe().lower_optimizations:
            evidence = "The model is right with the runtime's graph optimizations off."
            lower_levels = {how: shipped.at(level) for level, how in levels.items()}
            yield ExportStep(
                "runtime-optimizer", evidence, shipped.at("none"), shipped, lower_levels
            )

        translated = self._translated()
        plain = translated.holding(self.exporter.convert(translated.model.clone()))
        evidence = "The model is right before onnxscript's optimizer, and wrong after it."
        off = {"optimize=False": plain}
        yield ExportStep("optimizer", evidence, plain.at("none"), shipped.at("none"), off)

        plain = plain.at("none")
        if translated.model.opset_imports.get("") != self.exporter.opset:
            evidence = f"The model is right until its conversion to opset {self.exporter.opset}."
            yield ExportStep("optimizer", evidence, translated.at("none"), plain)

        evidence = "The unoptimized model is wrong, though no single node is."
        host = replace(self.host, timeout=REFERENCE_SECONDS)
        second = replace(plain, host=host, runtime="reference")
        yield ExportStep("runtime", f"{evidence} {SIDES_WITH_PYTORCH}", second, plain)
        doubt = "ONNX's reference evaluator is wrong too, or cannot run it."
        yield ExportStep("translation", f"{evidence} {doubt}", None, plain)

    def given_values(self, values: Mapping[Node, Any]) -> "DynamoRoute | None":
        shipped = self._shipped
        assert isinstance(shipped, OnnxCandidate)
        if values.keys() <= shipped.computed.keys():
            return replace(self, shipment=lambda: shipped.given_values(values), given=values)
        # The optimizer has merged some of those nodes into others.
        translated = self._translated()
        if not values.keys() <= translated.computed.keys():
            return None
        plain = translated.given_values(values)
        optimized = plain.holding(self.exporter.optimize(self.exporter.convert(plain.model)))
        return replace(self, shipment=lambda: optimized, given=values)

    def excuse(self, node: NodeEvidence) -> Inconclusive | None:
        shipped = self._shipped
        if isinstance(shipped, ExportFailure):
            return None
        if (first := node.differences[0]).rule is rules.UNTRANSLATABLE:
            is_known = bool(first.quoted_error)
            return node.bypass(rules.NEEDS_ITS_GRAPH if is_known else rules.TRANSLATION_NOT_GIVEN)
        if node.node not in self.program.graph.sites:
            return None
        # The runtime fails on the node alone, but the optimizer may have taken it out.
        folded = node.node not in self.program.varying and node.node not in shipped.computed
        if all(difference.rule in _REFUSALS for difference in node.differences):
            ran = node.model_ran_example and node.model_verdict != "fail"
            replaced = node.fails_on_example if ran else folded
        else:
            # A wrong translation is folded into a wrong constant, but the runtime takes no part.
            replaced = folded and node.stages == {"runtime"} and node.model_verdict == "pass"
        return node.bypass(rules.NOT_IN_MODEL) if replaced else None

    @cached_property
    def _shipped(self) -> OnnxCandidate | ExportFailure:
        return self.shipment()

    def _translated(self) -> OnnxCandidate:
        translated = self.host.save(self.exporter.translate(self.program.exported))
        return translated.given_values(self.given) if self.given else translated
