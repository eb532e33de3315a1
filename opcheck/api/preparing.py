"""A target as the user gave it, made into one that the checks can take."""

import inspect
import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opcheck.api.targets import Target
from opcheck.support.errors import InputError, unknown

if TYPE_CHECKING:
    from opcheck.models.hub.pretrained import Pretrained
    from opcheck.onnx_graph.file import OnnxFile


def prepared(target: Target) -> Target:
    """Refuses what no check could use."""
    if target.file is None and _names_a_file(target.model):
        target = target.against(target.model, target.name)
    return completed(_as_reference(target) if target.file else _exportable(target))


def completed(target: Target) -> Target:
    """With its inputs, its name and its origin, which may be a line of the caller's."""
    from opcheck.fx.source import origin_of

    target = _with_own_arguments(target)
    model = getattr(target.model, "exported_program", target.model)
    name = type(model).__name__
    if isinstance(file := target.export_kwargs.get("f"), str | os.PathLike):
        name = Path(os.fsdecode(file)).stem
    return replace(target, name=target.name or name, origin=origin_of(model, target.origin))


def _names_a_file(model: Any) -> bool:
    """Any other text is more likely a model's name, given by mistake."""
    is_text = isinstance(model, str)
    return isinstance(model, os.PathLike) or (is_text and any(map(model.count, "./\\")))


def _as_reference(target: Target) -> Target:
    import torch

    if target.pretrained and target.file and target.file.is_file():
        from opcheck.onnx_graph.file import OnnxFile

        target = _like_the_file(target, target.pretrained, OnnxFile(target.file))
    model, args = target.model, target.args
    if isinstance(model, torch.onnx.ONNXProgram):
        model = model.exported_program
    if isinstance(model, str | os.PathLike):
        model = Path(model)
    elif isinstance(model, torch.nn.Module | torch.export.ExportedProgram):
        _require_arguments(args := () if args is None else args)
    else:
        raise InputError(
            "The reference must be a torch.nn.Module, an ExportedProgram or the path of an ONNX"
            f" file, not {type(model).__name__}."
        )
    if not isinstance(target.kwargs, dict | None):
        raise InputError(f"kwargs must be a dict, not {type(target.kwargs).__name__}.")
    return replace(target, model=model, args=args)


def _like_the_file(target: Target, pretrained: "Pretrained", file: "OnnxFile") -> Target:
    """With an example that the file takes, and without a head that the file was made without."""
    from opcheck.onnx_graph.file import declared_shape, name_of

    shapes = {name_of(value): declared_shape(value) or () for value in file.inputs}
    is_headless = "last_hidden_state" in file.output_names and not any(
        "logits" in name for name in file.output_names
    )
    model = pretrained.model.base_model if is_headless else target.model
    return replace(target, model=model).with_settings(kwargs=pretrained.example_for(shapes))


def _exportable(target: Target) -> Target:
    import torch

    from opcheck.fx import tensors

    model, settings = target.model, dict(target.export_kwargs)
    kinds = (torch.nn.Module, torch.export.ExportedProgram, torch.onnx.ONNXProgram)
    if not isinstance(model, kinds):
        raise InputError(
            "The model must be a torch.nn.Module, an ExportedProgram or an ONNXProgram, not"
            f" {type(model).__name__}."
        )
    if isinstance(model, torch.jit.ScriptModule) and settings.get("dynamo", True):
        raise InputError("A TorchScript module can be exported only with dynamo=False.")
    _require_arguments(target.args)
    known = inspect.signature(torch.onnx.export).parameters.keys() - {"model", "args"}
    for key in settings.keys() - known:
        raise unknown("export argument", key, known)
    if isinstance(model, torch.onnx.ONNXProgram):
        settings = {"opset_version": model.model.opset_imports.get(""), **settings, "f": None}
        if (model := model.exported_program) is None:
            raise InputError("This ONNXProgram has no exported_program to compare with.")
    if not tensors.has_data([*model.parameters(), *model.buffers()]):
        # The optimizer reads weights, and there is no model to ship anyway.
        settings.setdefault("optimize", False)
    args = tuple(target.args) if isinstance(target.args, list) else target.args
    return replace(target, args=args, export_kwargs=settings)


def _require_arguments(args: Any) -> None:
    import torch

    if not isinstance(args, tuple | list | torch.Tensor):
        raise InputError(f"args must be a tuple of the model's inputs, not {type(args).__name__}.")


def _with_own_arguments(target: Target) -> Target:
    """An ``ExportableModule`` without inputs supplies its own, as in ``torch.onnx.export``."""
    import torch

    model, settings = target.model, {**target.export_kwargs, "dynamo": True}
    if not isinstance(target.model, getattr(torch.onnx, "ExportableModule", ())):
        return target
    if torch.is_tensor(target.args) or target.args or target.kwargs:
        return replace(target, export_kwargs=settings)
    args, settings["kwargs"] = model.example_arguments()
    for key in ("input_names", "output_names", "dynamic_shapes"):
        if settings.get(key) is None:
            settings[key] = getattr(model, key)()
    return replace(target, args=args, export_kwargs=settings)
