"""Inputs that are more than tensors in a tuple."""

from dataclasses import replace

from opcheck.api.targets import Target
from opcheck.support.errors import InputError


def register_container(kind: type) -> None:
    """Let objects of this class, such as a cache, go into and come out of an export.

    The file gets an input or an output for each tensor in such an object, however deep it lies.
    All else in it becomes a constant. In ``dynamic_shapes``, its entry is a list with an item for
    each of those tensors.
    """
    from opcheck.fx import containers

    if not isinstance(kind, type):
        raise InputError(f"register_container takes a class, not a {type(kind).__name__} object.")
    containers.register(kind)


def with_own_arguments(target: Target) -> Target:
    """An ``ExportableModule`` without inputs supplies its own, as in ``torch.onnx.export``."""
    import torch

    model, settings = target.model, dict(target.export_kwargs)
    if not isinstance(target.model, getattr(torch.onnx, "ExportableModule", ())):
        return target
    settings["dynamo"] = True
    if torch.is_tensor(target.args) or target.args or settings.get("kwargs"):
        return replace(target, export_kwargs=settings)
    args, settings["kwargs"] = model.example_arguments()
    for key in ("input_names", "output_names", "dynamic_shapes"):
        if settings.get(key) is None:
            settings[key] = getattr(model, key)()
    return replace(target, args=args, export_kwargs=settings)
