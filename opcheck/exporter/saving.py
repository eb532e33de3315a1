"""The last steps of ``torch.onnx.export``: naming inputs, outputs and axes, and writing."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import NameFixPass
from torch.onnx._internal.exporter import _ir_passes

from opcheck.exporter import compat


def give_names(
    model: ir.Model, settings: Mapping[str, Any], dynamic_shapes: Any, outputs: Sequence[str] = ()
) -> None:
    """``outputs`` take the place of the names that the export would give."""
    _ir_passes.rename_inputs(model, settings.get("input_names") or ())
    _ir_passes.rename_outputs(model, settings.get("output_names") or ())
    if outputs and list(outputs) != [output.name for output in model.graph.outputs]:
        _ir_passes.rename_outputs(model, outputs)
        NameFixPass()(model)
    if compat.convert_str_to_export_dim(dynamic_shapes)[1]:
        torch.onnx.ONNXProgram(model, None)._rename_dynamic_axes(dynamic_shapes)


def output_marks(model: ir.Model) -> list[dict[str, str]]:
    """What the exporter notes of each output's role."""
    return [
        {key: text for key, text in output.metadata_props.items() if ".OutputSpec." in key}
        for output in model.graph.outputs
    ]


def save(model: ir.Model, path: Path, settings: Mapping[str, Any]) -> None:
    torch.onnx.ONNXProgram(model, None).save(
        path,
        keep_initializers_as_inputs=settings.get("keep_initializers_as_inputs", False),
        external_data=settings.get("external_data", True),
    )
    # torch makes the data file even where no weight is large enough to go into it.
    if (data := path.with_name(f"{path.name}.data")).is_file() and not data.stat().st_size:
        data.unlink()
