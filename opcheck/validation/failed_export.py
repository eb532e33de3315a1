"""An export that raised: find its stage, and rescue the graph for the node checks."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch

from opcheck import rules
from opcheck.errors import InputError, causes, root_cause
from opcheck.exporter.steps import Exporter, split_arguments
from opcheck.fx import source, tensors
from opcheck.results import Finding
from opcheck.validation.reference import try_module


@dataclass(frozen=True)
class FailedExport:
    finding: Finding
    decomposed: torch.export.ExportedProgram | None = None


def explain(model: Any, args: Any, exporter: Exporter, error: Exception) -> FailedExport:
    """Raises ``InputError`` where the model or the call is at fault, not the exporter."""
    raised_by_a_step = isinstance(error, torch.onnx.errors.OnnxExporterError)
    if isinstance(error, OSError) or not (raised_by_a_step or _passed_through_onnx(error)):
        raise InputError(f"torch.onnx.export raises {root_cause(error)}")
    try:
        captured = exporter.capture(model, args)
    except Exception as cause:
        _require_runnable(model, args, exporter)
        return FailedExport(_finding("capture", cause))
    try:
        decomposed = exporter.decompose(captured)
    except Exception as cause:
        return FailedExport(_finding("decomposition", cause))
    return FailedExport(
        _finding("translation" if raised_by_a_step else "optimizer", error), decomposed
    )


def _passed_through_onnx(error: Exception) -> bool:
    """The exporter wraps the errors of its steps, but not those of the optimizer and converter."""
    modules = (
        frame.frame.f_globals.get("__name__", "")
        for cause in causes(error)
        if cause.__traceback__
        for frame in inspect.getinnerframes(cause.__traceback__, 0)
    )
    return any(
        name.startswith(("onnxscript.optimizer", "onnxscript.rewriter", "onnxscript.version_conv"))
        for name in modules
    )


def _require_runnable(model: Any, args: Any, exporter: Exporter) -> None:
    arguments = split_arguments(args, exporter.settings.get("kwargs"))
    try:
        inspect.signature(model.forward).bind(*arguments[0], **arguments[1])
        if tensors.has_data([arguments, model.state_dict()]):
            try_module(model, arguments)
    except Exception as error:
        place = source.location_of_error(error)
        raise InputError(
            f"The arguments do not fit the model, which raises {root_cause(error)}"
            + (f" (at {place})" if place else "")
        ) from error


def _finding(stage: str, error: Exception) -> Finding:
    location = source.location_of_error(error) if stage in ("capture", "decomposition") else None
    return Finding(
        rule_id=rules.EXPORT_FAILED.id,
        level="error",
        stage=stage,
        probe="example",
        summary=f"cannot be exported: {root_cause(error)}",
        suspect_locations=(location,) if location else (),
    )
