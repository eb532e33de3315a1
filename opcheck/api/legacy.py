"""``torch.onnx.dynamo_export`` and ``ExportOptions`` of PyTorch 2.1 to 2.4, on today's exporter."""

import functools
import os
from collections.abc import Callable
from typing import IO, Any

from opcheck.api import flag
from opcheck.config.options import Options
from opcheck.report import Report
from opcheck.support.errors import InputError, unknown

_INSTEAD = {
    "onnx_registry": "opcheck.export(..., custom_translation_table={op: function})",
    "fake_context": "a model and inputs made under torch.device('meta'), with no option",
    "diagnostic_options": "op_level_debug=opcheck.Options(fail_on='warning') for warnings as"
    " errors; the log always holds every node",
    "opset_version": "opcheck.export(..., opset_version=N)",
    "logger": "the standard logger named torch.onnx",
}


class ExportOptions:
    """``dynamic_shapes=True`` makes every input dimension dynamic that the model lets be."""

    def __init__(
        self,
        *,
        dynamic_shapes: bool | None = None,
        op_level_debug: bool | Options | None = None,
        **retired: Any,
    ) -> None:
        self.dynamic_shapes = dynamic_shapes
        self.op_level_debug = op_level_debug
        for name, value in retired.items():
            setattr(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in (*_INSTEAD, "dynamic_shapes", "op_level_debug"):
            raise unknown("export option", name, ("dynamic_shapes", "op_level_debug"))
        if name in _INSTEAD and value is not None:
            raise InputError(f"ExportOptions has no {name} any more. Use {_INSTEAD[name]}.")
        if name == "dynamic_shapes" and not isinstance(value, bool | None):
            raise InputError(
                "ExportOptions takes True or False for dynamic_shapes. To name the dimensions,"
                " use opcheck.export(..., dynamic_shapes=...)."
            )
        super().__setattr__(name, value)


def dynamo_export(
    model: Any, /, *args: Any, export_options: ExportOptions | None = None, **kwargs: Any
) -> Any:
    """Export a module, a function or an ``ExportedProgram``. The other arguments are its inputs.

    Gives an ``ONNXProgram`` that also has ``diagnostics`` and ``save_diagnostics``.
    """
    import torch

    if not isinstance(export_options, ExportOptions | None):
        raise InputError("export_options must be an opcheck.ExportOptions.")
    options = export_options or ExportOptions()
    is_captured = isinstance(model, torch.export.ExportedProgram)
    if not is_captured and not isinstance(model, torch.nn.Module):
        model = _as_module(model)
    settings: dict[str, Any] = {"kwargs": kwargs or None, "verbose": False}
    if options.dynamic_shapes and not is_captured:
        settings["dynamic_shapes"] = _every_dimension(model, args, kwargs)
    if args and isinstance(args[-1], dict) and not kwargs:
        args = (*args, {})  # Today's exporter takes a last dict for the keywords.

    program = flag.export(model, args, op_level_debug=options.op_level_debug or False, **settings)
    program.save = functools.partial(_save, program)
    if program.diagnostics is None:
        # Old code calls it with the flag off too.
        program.save_diagnostics = Report(()).save
    return program


def _as_module(function: Callable[..., Any]) -> Any:
    import torch

    if not callable(function):
        raise InputError(f"The model must be a module or a function, not {function!r}.")
    name = getattr(function, "__name__", "function").strip("<>")
    module = type(name, (torch.nn.Module,), {"forward": staticmethod(function)})()
    return module.eval()


def _every_dimension(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    import torch

    from opcheck.fx import tensors

    shapes = torch.export.ShapesCollection()
    for leaf in tensors.leaves((args, kwargs)):
        if isinstance(leaf, torch.Tensor):
            shapes[leaf] = dict.fromkeys(range(leaf.dim()), torch.export.Dim.AUTO)
    return shapes.dynamic_shapes(model, args, kwargs)


def _save(program: Any, destination: str | os.PathLike[str] | IO[bytes], **settings: Any) -> None:
    for name in ("model_state", "model_state_dict"):
        if settings.pop(name, None) is not None:
            raise InputError(f"save has no {name} any more. Use program.apply_weights(state_dict).")
    if settings.pop("serializer", None) is not None:
        raise InputError("save has no serializer any more. Serialize program.model_proto.")
    if isinstance(destination, str | os.PathLike):
        type(program).save(program, destination, **settings)
    else:
        destination.write(program.model_proto.SerializeToString())
