"""Every private name of the exporter that opcheck needs, so that a move shows in one place."""

import inspect

import torch

from opcheck.support.errors import UnsupportedTorchError

SUPPORTED_TORCH = "2.9 to 2.16"


try:
    from torch.export.dynamic_shapes import _tree_map_with_path
    from torch.onnx._internal._lazy_import import onnxscript_apis
    from torch.onnx._internal.exporter import _core, _flags
    from torch.onnx._internal.exporter._capture_strategies import CAPTURE_STRATEGIES
    from torch.onnx._internal.exporter._constants import (
        LOCAL_FUNCTION_DOMAIN,
        ONNX_IR_VERSION,
        TORCHLIB_OPSET,
    )
    from torch.onnx._internal.exporter._dynamic_shapes import (
        convert_str_to_export_dim,
        from_dynamic_axes_to_dynamic_shapes,
    )
    from torch.onnx._internal.exporter._flags import set_onnx_exporting_flag
    from torch.onnx._internal.exporter._ir_passes import add_opset_imports
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    DEFAULT_OPSET = torch.onnx._constants.ONNX_DEFAULT_OPSET
    convert_version = onnxscript_apis.convert_version
    optimize = onnxscript_apis.optimize
    translate_graph = _core._translate_fx_graph
    translate_program = _core._exported_program_to_onnx_program
    decompose_program = _core._prepare_exported_program_for_export
    map_dynamic_shapes = _tree_map_with_path
    inspect.signature(translate_graph).bind(
        None, None, graph_like=None, owned_graphs=None, lower=None, registry=None
    )
except (ImportError, AttributeError, TypeError) as error:
    raise UnsupportedTorchError(
        f"opcheck supports torch {SUPPORTED_TORCH}, and cannot check with torch"
        f" {torch.__version__} ({error}). Upgrade opcheck, or use a supported torch."
    ) from None


def leave_export() -> None:
    """For a child that was forked in the middle of an export, and will never return from it."""
    _flags._is_onnx_exporting = False


__all__ = [
    "CAPTURE_STRATEGIES",
    "LOCAL_FUNCTION_DOMAIN",
    "ONNX_IR_VERSION",
    "TORCHLIB_OPSET",
    "ONNXRegistry",
    "add_opset_imports",
    "convert_str_to_export_dim",
    "from_dynamic_axes_to_dynamic_shapes",
    "set_onnx_exporting_flag",
]
