"""Giving one exporter's file the inputs and outputs of the other's."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass


def opset_of(file: Path) -> int | None:
    return ir.load(file).opset_imports.get("")


def as_traced_export(file: Path) -> dict[str, Any]:
    """The arguments with which the TorchScript exporter names all as this file does."""
    graph = ir.load(file).graph
    inputs = [value for value in graph.inputs if not value.is_initializer()]
    axes = {
        value.name: {axis: str(size) for axis, size in sizes if not isinstance(size, int)}
        for value in (*inputs, *graph.outputs)
        for sizes in [enumerate(value.shape or ())]
    }
    return {
        "input_names": [value.name for value in inputs],
        "output_names": [value.name for value in graph.outputs],
        "dynamic_axes": {name: named for name, named in axes.items() if named},
    }


def is_alike(file: Path, other: Path) -> bool:
    """Whether both take and give the same names and dtypes."""
    one, two = (
        [(value.name, value.dtype) for value in (*graph.inputs, *graph.outputs)]
        for graph in (ir.load(file).graph, ir.load(other).graph)
    )
    return one == two


def conform(file: Path, like: Path, destination: Path, dynamic_axes: Mapping[str, Any]) -> bool:
    """Writes the file with the other's names. False if their inputs or outputs differ in kind."""
    model, old = ir.load(file), ir.load(like).graph
    graph = model.graph
    wanted = [value for value in old.inputs if not value.is_initializer()]
    own = [value for value in graph.inputs if not value.is_initializer()]
    if len(own) > len(wanted):
        # The TorchScript exporter drops the inputs that nothing reads.
        for value in [each for each in own if not each.uses() and not each.is_graph_output()]:
            own.remove(value)
            graph.inputs.remove(value)
    own, wanted = [*own, *graph.outputs], [*wanted, *old.outputs]
    if [value.dtype for value in own] != [value.dtype for value in wanted]:
        return False
    for value, other in zip(own, wanted, strict=True):
        value.name = other.name
        for axis in dynamic_axes.get(str(other.name), ()):
            if value.shape and other.shape and max(axis, ~axis) < len(value.shape):
                value.shape = value.shape.copy()
                value.shape[axis] = other.shape[axis]
    NameFixPass()(model)
    has_data = len(list(file.parent.iterdir())) > 1
    destination.parent.mkdir()
    ir.save(model, destination, external_data=f"{destination.name}.data" if has_data else None)
    return True
