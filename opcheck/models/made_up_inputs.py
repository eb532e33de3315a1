"""Inputs for a file that comes with none, from what it declares."""

import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir
import torch

from opcheck.fx import tensors
from opcheck.judge import limits
from opcheck.onnx_graph import op_kinds
from opcheck.onnx_graph.file import OnnxFile, declared_dtype, declared_shape, name_of
from opcheck.support.errors import InputError

_BATCH_AND_OTHER_SIZES = ((2, 16), (1, 64), (1, 224), (1, 1))


def inputs_from_shapes(file: OnnxFile, generator: torch.Generator) -> Iterator[list[torch.Tensor]]:
    """Candidates: take the first on which the file runs."""
    for batch, other in _BATCH_AND_OTHER_SIZES:
        named: dict[str, int] = {}
        shapes = []
        for value in file.inputs:
            declared = declared_shape(value)
            if declared is None or value.dtype == ir.DataType.STRING:
                raise InputError(
                    f"The input {value.name!r} of {file.path} is no tensor of numbers with a"
                    " declared shape. Give inputs with --inputs, or as args."
                )
            shape = []
            for axis, size in enumerate(declared):
                free = other if axis else batch
                known = named.setdefault(size, free) if size and isinstance(size, str) else free
                shape.append(size if isinstance(size, int) else known)
            shapes.append(shape)
        if (count := sum(map(math.prod, shapes))) > limits.MOST_MADE_UP_ELEMENTS:
            if (batch, other) != _BATCH_AND_OTHER_SIZES[-1]:
                continue
            raise InputError(
                f"The inputs of {file.path} have {count:,} elements, and opcheck makes up"
                f" {limits.MOST_MADE_UP_ELEMENTS:,} at most. Give inputs with --inputs, or as args."
            )
        pairs = zip(file.inputs, shapes, strict=True)
        yield [_values(file, value, shape, generator) for value, shape in pairs]


def _values(
    file: OnnxFile, value: ir.Value, shape: list[int], generator: torch.Generator
) -> torch.Tensor:
    numpy_dtype = declared_dtype(value)
    dtype = tensors.from_array(np.zeros(1, numpy_dtype)).dtype
    if "mask" in name_of(value).lower():
        return torch.ones(shape, dtype=dtype)
    if dtype.is_floating_point:
        return torch.randn(shape, generator=generator).to(dtype)
    rows = 256 if dtype == torch.uint8 else _rows_looked_up(file, name_of(value))
    if not rows and dtype != torch.bool:
        return torch.ones(shape, dtype=dtype)
    return torch.randint(rows or 2, shape, generator=generator).to(dtype)


def _rows_looked_up(file: OnnxFile, name: str) -> int:
    """The length of the shortest table that the value is an index into, or 0."""
    lengths = []
    for reader in file.readers.get(name, ()):
        if reader.op_type in op_kinds.RESHAPES | {"Cast"} and reader.inputs[0] == name:
            lengths.append(_rows_looked_up(file, reader.outputs[0]))
        elif reader.op_type.startswith(("Gather", "EmbedLayerNorm")):
            tables = (
                file.stored[each].shape.numpy() for each in reader.inputs if each in file.stored
            )
            lengths += (dims[0] for dims in tables if len(dims) > 1)
    return min(filter(None, lengths), default=0)
