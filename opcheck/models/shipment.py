"""What an export returned or raised, in a form that can go to the process that checks it."""

import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import torch

from opcheck.fx import tensors
from opcheck.models.route import ExportFailure
from opcheck.support.errors import InputError, causes, root_cause

Shipment = Path | ExportFailure | Exception
"""A file, the exporter's failure, or bad input or opcheck's own error."""


def shipment_of(outcome: Any, settings: Mapping[str, Any], scratch: Path) -> Shipment:
    if isinstance(outcome, Exception):
        return _failure_of(outcome)
    exported = outcome.exported_program
    if exported is not None and not tensors.has_data([exported.state_dict, exported.constants]):
        # It cannot be run, but which nodes it has kept still counts.
        outcome.save(scratch / "weightless.onnx", include_initializers=False)
        return scratch / "weightless.onnx"
    file = settings.get("f")
    if isinstance(file, str | os.PathLike) and settings.get("export_params", True):
        path = Path(os.fsdecode(file)).absolute()
        form = onnx.serialization.registry.get_format_from_file_extension(path.suffix)
        # Runtimes read no text form, and take only names that are valid Unicode.
        if path.is_file() and form in (None, "protobuf") and str(path).isprintable():
            return path
    # With the weights in a file of their own, so that protobuf's 2 GB limit does not apply.
    ir.save(outcome.model, scratch / "shipped.onnx", external_data="shipped.data")
    return scratch / "shipped.onnx"


def _failure_of(error: Exception) -> ExportFailure | InputError:
    """The stage holds for an export that got past decomposition."""
    if isinstance(error, torch.onnx.errors.OnnxExporterError):
        return ExportFailure("translation", root_cause(error))
    if not isinstance(error, OSError) and _passed_through_onnx(error):
        return ExportFailure("optimizer", root_cause(error))
    return InputError(f"torch.onnx.export raises {root_cause(error)}")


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
