"""One export's settings, and its steps: capture, decompose, translate, convert."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any
from unittest import mock

import onnx_ir as ir
import torch

from opcheck.exporter import compat
from opcheck.exporter.kernel_cache import forget_recurrent_kernels

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Exporter:
    """All that decides the file: repeats parts of ``torch.onnx.export(..., **settings)``."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.settings = settings
        self.opset: int = settings.get("opset_version") or compat.DEFAULT_OPSET
        self.translations: Mapping[Any, Any] = settings.get("custom_translation_table") or {}
        self.optimizes: bool = settings.get("optimize", True)

    @functools.cached_property
    def registry(self) -> Any:
        """Built for each export, since importing torchvision or torchao adds to it."""
        registry = compat.ONNXRegistry.from_torchlib(
            opset_version=max(self.opset, compat.TORCHLIB_OPSET)
        )
        for op, translation in self.translations.items():
            for variant in reversed(variants(translation)):
                registry.register_op(op, variant)
        return registry

    def translated_aten_ops(self) -> tuple[str, ...]:
        targets = (found[0].fx_target for found in self.registry.functions.values())
        return tuple(sorted(op for op in map(str, targets) if op.startswith("aten.")))

    def arguments(self, model: Any, args: Any) -> tuple[Arguments, Any]:
        """The arguments and the dynamic shapes, as the exporter hands them to ``torch.export``."""
        args, kwargs = split_arguments(args, self.settings.get("kwargs"))
        dynamic_shapes = self.settings.get("dynamic_shapes")
        if dynamic_shapes is None and self.settings.get("dynamic_axes") is not None:
            dynamic_shapes, args, reordered = compat.from_dynamic_axes_to_dynamic_shapes(
                model,
                args,
                kwargs,
                dynamic_axes=self.settings["dynamic_axes"],
                input_names=self.settings.get("input_names"),
                output_names=set(self.settings.get("output_names") or ()),
            )
            kwargs = reordered or {}
        return (args, kwargs), dynamic_shapes

    def capture(self, model: Any, args: Any, for_onnx: bool = True) -> torch.export.ExportedProgram:
        """Raises the first strategy's error if all fail, as the exporter does."""
        if isinstance(model, torch.export.ExportedProgram):
            return model
        flagged = compat.set_onnx_exporting_flag(self._capture)
        return flagged(model, args) if for_onnx else self._capture(model, args)

    def _capture(self, model: Any, args: Any) -> torch.export.ExportedProgram:
        (args, kwargs), dynamic_shapes = self.arguments(model, args)
        dynamic_shapes, _ = compat.convert_str_to_export_dim(dynamic_shapes)
        errors = []
        for strategy in compat.CAPTURE_STRATEGIES:
            forget_recurrent_kernels()
            result = strategy()(model, args, kwargs, dynamic_shapes)
            if result.exported_program is not None:
                return result.exported_program
            errors.append(result.exception)
        raise errors[0] or RuntimeError("torch.export gave no program")

    def capture_strictly(self, model: Any, args: Any) -> torch.export.ExportedProgram:
        """Reads the bytecode, and so keeps a size dynamic through ``len`` and ``int``."""
        arguments, dynamic_shapes = self.arguments(model, args)
        dynamic_shapes, _ = compat.convert_str_to_export_dim(dynamic_shapes)
        return torch.export.export(model, *arguments, dynamic_shapes=dynamic_shapes, strict=True)

    @compat.set_onnx_exporting_flag
    def decompose(self, captured: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
        return compat.decompose_program(captured, registry=self.registry)

    @compat.set_onnx_exporting_flag
    def translate(self, decomposed: torch.export.ExportedProgram) -> ir.Model:
        return compat.translate_program(decomposed, registry=self.registry).model

    def convert(self, model: ir.Model) -> ir.Model:
        """Bring a translated model to the export's opset, in place."""
        converted: ir.Model = compat.convert_version(model, self.opset)
        return converted

    def optimize(self, model: ir.Model) -> ir.Model:
        """Run onnxscript's optimizer in place, if the export does."""
        return compat.optimize(model) if self.optimizes else model


def without_strict_capture() -> contextlib.AbstractContextManager[Any]:
    """The exporter's second strategy is slow, and reads bytecode, so it tells nothing of source."""
    return mock.patch.object(compat, "CAPTURE_STRATEGIES", compat.CAPTURE_STRATEGIES[:1])


def variants(translation: Any) -> list[Any]:
    """Up to torch 2.10, an op may have a list of translations, and gets the first that fits."""
    return list(translation) if isinstance(translation, list | tuple) else [translation]


def split_arguments(args: Any, kwargs: Mapping[str, Any] | None = None) -> Arguments:
    """As in ``torch.onnx.export``: a lone tensor is one argument, and a last dict is keywords."""
    args = (args,) if isinstance(args, torch.Tensor) else tuple(args)
    if not kwargs and args and isinstance(args[-1], dict):
        return args[:-1], args[-1]
    return args, dict(kwargs or {})


def computed_values(model: ir.Model) -> dict[str, str]:
    """The names of the values that the model computes at run time, by their FX node's name.

    The exporter names each value after its node, and the optimizer keeps the names that survive.
    """
    return {
        value.metadata_props.get("pkg.torch.onnx.original_node_name", name): name
        for node in model.graph
        if node.op_type != "Constant"
        for value in node.outputs
        if (name := value.name)
    }
