"""The first half of a ``repro.py``: it defines ``inputs``, ``expected()`` and ``export()``."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from opcheck.exporter.steps import Exporter, variants
from opcheck.fx import tensors
from opcheck.fx.call import Call
from opcheck.repro.inline_source import NotStandalone, name_of, source_of

_MOST_INLINE_ELEMENTS = 48
_PLAIN_NAMESPACES = ("aten", "prims", "operator", "math", "torch", "onnx")


class Name(str):
    """Code, where ``repr`` would quote it."""

    def __repr__(self) -> str:
        return str(self)


@dataclass
class Script:
    """Code, and the files that it reads."""

    code: str = ""
    files: dict[str, bytes] = field(default_factory=dict)

    def value(self, value: Any, name: str) -> Name:
        """Code for a value: a literal if it is short, else a file."""
        if not isinstance(value, torch.Tensor):
            return Name(repr(value))
        shape, real = list(value.shape), tensors.as_real(value)
        if value.numel() == 0:
            return Name(f"torch.zeros({shape}, dtype={value.dtype})")
        if value.numel() > _MOST_INLINE_ELEMENTS or not value.is_contiguous():
            # Saving a view would save all of its base.
            return self.saved(
                tensors.with_strides(value.detach().cpu().clone(), value.stride()), name
            )
        numbers = real.tolist()
        if real.dtype == torch.float32:
            numbers = real.numpy().astype(str).astype(float).tolist()
        dtype = "" if real.dtype == torch.float32 else f", dtype={real.dtype}"
        literal = f"torch.tensor({numbers}{dtype})"
        return Name(f"torch.view_as_complex({literal})" if value.is_complex() else literal)

    def values(self, values: Sequence[Any], name: str) -> str:
        lines = [f"    {self.value(value, f'{name}_{i}')},\n" for i, value in enumerate(values)]
        return f"(\n{''.join(lines)})" if lines else "()"

    def saved(self, value: Any, name: str, trusted: bool = False) -> Name:
        torch.save(value, content := io.BytesIO())
        self.files[f"{name}.pt"] = content.getvalue()
        return Name(f'torch.load(HERE / "{name}.pt"{", weights_only=False" * trusted})')


def call_code(call: Call, inputs: Sequence[Any]) -> str:
    namespace = call.op.split(".")[0]
    if namespace not in _PLAIN_NAMESPACES:
        raise NotStandalone(f"{call.op} is not one of PyTorch's plain ops")
    printable = call.map_arguments(lambda a: "cpu" if isinstance(a, torch.device) else a)
    args, kwargs = printable.bind(inputs)
    arguments = [*map(repr, args), *(f"{key}={value!r}" for key, value in kwargs.items())]
    prefix = "" if namespace in ("operator", "math", "torch") else "torch.ops."
    return f"{prefix}{call.op}({', '.join(arguments)})"


def from_ops(
    script: Script,
    body: Sequence[str],
    inputs: Mapping[str, Any],
    export_options: Mapping[str, str],
    translations: Mapping[Any, Any],
    *,
    buffers: Mapping[str, Any] | None = None,
    example: Sequence[Any] | None = None,
) -> Script:
    """A small module. With an example, it is exported at those sizes and run at the inputs'."""
    stored = "".join(
        f"        self.register_buffer({name!r}, {script.value(value, name)})\n"
        for name, value in (buffers or {}).items()
    )
    model = (
        "class Model(torch.nn.Module):\n"
        + (f"    def __init__(self):\n        super().__init__()\n{stored}\n" if stored else "")
        + f"    def forward({', '.join(['self', *inputs])}):\n"
        + "".join(f"        {line}\n" for line in body)
        + "\n\nmodel = Model().eval()\n"
        + f"inputs = {script.values(list(inputs.values()), 'input')}\n"
    )
    options = dict(export_options)
    if example is not None:
        model += f"example = {script.values(example, 'example')}\n"
        options["dynamic_shapes"] = repr(list(map(_dynamic_axes, example, inputs.values())))
    return _finish(script, model, "inputs" if example is None else "example", options, translations)


def from_module(
    model: torch.nn.Module,
    example: Sequence[Any],
    inputs: Sequence[Any],
    exporter: Exporter,
    dynamic_shapes: Any,
) -> Script:
    """The user's own module, for faults that arise before there is a graph to cut from."""
    if not all(isinstance(value, torch.Tensor | int | float | None) for value in example):
        raise NotStandalone("its inputs are not plain tensors")
    classes = {type(each) for each in model.modules()}
    own = sorted((c for c in classes if not c.__module__.startswith("torch.")), key=name_of)
    if any(cls.__qualname__ != cls.__name__ for cls in own):
        raise NotStandalone("its classes are not defined at the top of a module")
    script = Script()
    homes = sorted({cls.__module__ for cls in own} - {"__main__"})
    code = (
        f"{source_of(own)}\n\n\n"
        + "".join(f"sys.modules.setdefault({home!r}, sys.modules[__name__])\n" for home in homes)
        + f"model = {script.saved(model, 'model', trusted=True)}\n"
        + f"inputs = {script.values(inputs, 'input')}\n"
    )
    options = export_options(exporter, exporter.optimizes)
    if inputs is not example:
        code += f"example = {script.values(example, 'example')}\n"
    if dynamic_shapes:
        options["dynamic_shapes"] = repr(dynamic_shapes)
    traced = "inputs" if inputs is example else "example"
    return _finish(script, code.lstrip(), traced, options, exporter.translations)


def from_onnx(model: bytes, inputs: Sequence[Any], expected: Sequence[Any]) -> Script:
    """The last resort: the saved ONNX against PyTorch's saved answer."""
    script = Script(files={"model.onnx": model})
    script.code = (
        f"inputs = {script.values([torch.as_tensor(value) for value in inputs], 'input')}\n"
        f"answers = {script.values(expected, 'expected')}\n\n\n"
        "def expected():\n    return answers\n\n\n"
        "def export():\n"
        '    return torch.onnx.ONNXProgram(onnxscript.ir.load(HERE / "model.onnx"), None)\n'
    )
    return script


def export_options(exporter: Exporter, optimize: bool) -> dict[str, str]:
    return {"opset_version": str(exporter.opset), "optimize": str(optimize)}


def auto_axes(axes: Sequence[int | None]) -> Any:
    if None in axes:
        return Name("torch.export.Dim.AUTO")
    return {axis: Name("torch.export.Dim.AUTO") for axis in axes} or None


def _dynamic_axes(example: Any, value: Any) -> Any:
    if not isinstance(example, torch.Tensor):
        return auto_axes([None] if example != value else [])
    return auto_axes([i for i, size in enumerate(example.shape) if size != value.shape[i]])


def _finish(
    script: Script,
    model: str,
    traced: str,
    options: dict[str, str],
    translations: Mapping[Any, Any],
) -> Script:
    if translations:
        functions = {Name(f"torch.ops.{op}"): variants(each) for op, each in translations.items()}
        model = f"{source_of(f for found in functions.values() for f in found)}\n\n\n{model}"
        names = {op: [Name(name_of(f)) for f in found] for op, found in functions.items()}
        table = {op: found[0] if len(found) == 1 else found for op, found in names.items()}
        options["custom_translation_table"] = repr(table)
    arguments = "".join(f"        {key}={value},\n" for key, value in options.items())
    script.code = (
        f"{model}\n\n"
        "def expected():\n"
        "    return copy.deepcopy(model)(*copy.deepcopy(inputs))\n\n\n"
        "def export():\n"
        f"    return torch.onnx.export(\n        model,\n        {traced},\n{arguments}    )\n"
    )
    return script
