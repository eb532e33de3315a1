"""An export that raised: find its stage, and rescue the graph for the node checks."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from opcheck.checks.oracle import try_module
from opcheck.exporter import fx_packing
from opcheck.exporter.steps import Exporter, split_arguments
from opcheck.fx import source, tensors
from opcheck.results import rules
from opcheck.results.records import Finding
from opcheck.routes.subject import Subject
from opcheck.support.errors import InputError, causes, root_cause


class Rescued(NamedTuple):
    failure: Finding | None
    decomposed: torch.export.ExportedProgram | None


def explain(subject: Subject) -> Rescued:
    """Raises ``InputError`` where the model or the call is at fault, not the exporter."""
    error = subject.exported
    assert isinstance(error, Exception)
    raised_by_a_step = isinstance(error, torch.onnx.errors.OnnxExporterError)
    if isinstance(error, OSError) or not (raised_by_a_step or _passed_through_onnx(error)):
        raise InputError(f"torch.onnx.export raises {root_cause(error)}")
    failure, decomposed = _capture_and_decompose(subject, subject.exporter.decompose, for_onnx=True)
    stage = "translation" if raised_by_a_step else "optimizer"
    return Rescued(failure or _finding(stage, error), decomposed)


def capture_without_onnx(subject: Subject) -> Rescued:
    return _capture_and_decompose(subject, fx_packing.plain_aten, for_onnx=False)


def _capture_and_decompose(
    subject: Subject, decompose: Callable[[Any], Any], for_onnx: bool
) -> Rescued:
    try:
        captured = subject.exporter.capture(subject.model, subject.args, for_onnx)
    except Exception as cause:
        _require_runnable(subject.model, subject.args, subject.exporter)
        return Rescued(_finding("capture", cause), None)
    try:
        return Rescued(None, decompose(captured))
    except Exception as cause:
        return Rescued(_finding("decomposition", cause), None)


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
