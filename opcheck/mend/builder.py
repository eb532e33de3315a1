"""The steps of an export under a plan. A step that the plan leaves as it was is not repeated."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch.export import ExportedProgram

from opcheck.exporter import saving
from opcheck.fx import tensors
from opcheck.fx.graph import Site
from opcheck.fx.program import Program
from opcheck.isolation.modes import Modes
from opcheck.mend.plan import Plan, PlannedExporter
from opcheck.models.route import ExportFailure
from opcheck.models.subject import Subject
from opcheck.support.errors import InputError, root_cause


class Blocked(Exception):
    """Capture or decomposition raised."""

    def __init__(self, stage: str, error: Exception) -> None:
        super().__init__(stage)
        self.stage, self.error = stage, error


class Builder:
    """Exports one subject again and again."""

    def __init__(self, subject: Subject, modes: Modes | None = None) -> None:
        self.subject = subject
        self._captured: tuple[Any, ExportedProgram, int] | None = None
        self._program: tuple[Any, Program] | None = None
        self._output_names: Sequence[str] = ()
        self._modes = modes or Modes.current()

    def exporter(self, plan: Plan) -> PlannedExporter:
        return PlannedExporter(self.subject.exporter, plan)

    def captured(self, plan: Plan, *, unspoilt: bool = False) -> ExportedProgram:
        """Decomposing may fix sizes in the captured program too, which ``unspoilt`` rules out."""
        key = plan.way_of_capture
        if self._captured and self._captured[0] == key:
            _, captured, assumptions = self._captured
            if not unspoilt or assumptions == _assumptions(captured):
                return captured
        try:
            with self._modes.entered():
                captured = self.exporter(plan).capture(self.subject.model, self.subject.args)
        except Exception as error:
            raise Blocked("capture", error) from error
        self._captured = key, captured, _assumptions(captured)
        return captured

    def origins(self, plan: Plan) -> dict[str | None, Site]:
        return {site.name: site for site in Program(self.captured(plan)).sites}

    def program(self, plan: Plan) -> Program:
        key = plan.way_of_capture, plan.kept, plan.folded
        if not self._program or self._program[0] != key:
            captured = self.captured(plan, unspoilt=True)
            try:
                with torch.set_grad_enabled(self._modes.gradients):
                    self._program = key, Program(self.exporter(plan).decompose(captured))
            except Exception as error:
                raise Blocked("decomposition", error) from error
        return self._program[1]

    def model(self, exporter: PlannedExporter) -> ir.Model | ExportFailure:
        """With the names that the first file had, whatever ops now compute its outputs."""
        program, stage = self.program(exporter.plan), "translation"
        try:
            model = exporter.translate(program.exported)
            stage, marks = "optimizer", saving.output_marks(model)
            model = exporter.optimize(exporter.convert(model))
        except Exception as error:
            return ExportFailure(stage, root_cause(error))
        if exporter.plan.cures:
            # They are lost where the optimizer rewrites the last node of a cure.
            for output, own in zip(model.graph.outputs, marks, strict=True):
                output.metadata_props.update(own)
        subject = self.subject
        try:
            axes = subject.exporter.settings.get("dynamic_shapes")
            if subject.is_module:
                axes = subject.exporter.arguments(subject.model, subject.args)[1]
            saving.give_names(model, exporter.settings, axes, self._output_names)
        except ValueError as error:
            raise InputError(f"torch.onnx.export raises {root_cause(error)}") from error
        self._output_names = [str(output.name) for output in model.graph.outputs]
        return model

    def example(self) -> list[Any] | None:
        """The leaves of the example inputs."""
        arguments = self.subject.arguments
        return None if arguments is None else tensors.leaves(arguments)


def _assumptions(captured: ExportedProgram) -> int:
    """How much has been assumed about the program's sizes so far."""
    values = tensors.tensors_in([node.meta.get("val") for node in captured.graph.nodes])
    mode = next((value.fake_mode for value in values if hasattr(value, "fake_mode")), None)
    if mode is None or mode.shape_env is None:
        return 0
    shapes = mode.shape_env
    asserted = shapes.deferred_runtime_asserts.get(None, ())
    return len(shapes.guards) + len(asserted) + len(shapes.replacements)
