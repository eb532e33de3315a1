"""Taking back what a file claims about its shapes, where that is not true."""

from collections.abc import Collection, Iterator, Sequence

import onnx_ir as ir

from opcheck.checks.declared_shapes import size_of

OutputAxis = tuple[int, int]


def forget_inner(model: ir.Model) -> None:
    """Leaves it to ONNX's inference, since the optimizer turns a claimed size into a constant."""
    for node in model.graph.all_nodes():
        for value in node.outputs:
            if value.shape is not None and value not in model.graph.outputs:
                value.shape = ir.Shape([None] * len(value.shape))


def open_axes(model: ir.Model, axes: Collection[OutputAxis]) -> None:
    for index, axis in axes:
        output = model.graph.outputs[index]
        if output.shape is not None:
            output.shape = output.shape.copy()
            output.shape[axis] = f"output{index}_axis{axis}"


def untrue_axes(
    model: ir.Model, inputs: Sequence[Sequence[int]], outputs: Sequence[Sequence[int]]
) -> Iterator[OutputAxis]:
    """The outputs' axes whose declared size is not that of a run with these shapes."""
    named = {
        str(declared): size
        for value, shape in zip(model.graph.inputs, inputs, strict=False)
        for declared, size in zip(value.shape or (), shape, strict=False)
    }
    for index, (value, shape) in enumerate(zip(model.graph.outputs, outputs, strict=False)):
        for axis, (declared, size) in enumerate(zip(value.shape or (), shape, strict=False)):
            claimed = declared if isinstance(declared, int) else size_of(declared, named, size)
            if claimed != size:
                yield index, axis
