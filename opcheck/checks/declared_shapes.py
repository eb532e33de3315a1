"""Whether the shapes that a file declares are those that it takes and returns."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch

from opcheck.fx import tensors
from opcheck.judge.case import Case, Outputs
from opcheck.judge.outcome import Differs
from opcheck.locate.failure import Failure
from opcheck.models.candidates import OnnxCandidate
from opcheck.models.model import Model
from opcheck.models.pairing import PairedFile
from opcheck.onnx_graph.file import name_of
from opcheck.results import rules

Shape = Sequence[int]

_FIX_THE_RANK = (
    "An ONNX output has one number of axes. Keep that the same at every size, for example by giving"
    " squeeze its axis."
)


def untrue_shape(model: Model, case: Case, expected: Outputs) -> Failure | None:
    """For a case on which the model gave the right outputs."""
    if isinstance(model, OnnxCandidate):
        graph = model.model.graph
        given: Iterable[tuple[ir.Value, Any]] = zip(
            graph.inputs, model.host.program.onnx_inputs(case.inputs), strict=False
        )
        returned = zip(graph.outputs, expected, strict=False)
    elif isinstance(model, PairedFile):
        file, pairing = model.pairing.file, model.pairing
        given = ((value, case.inputs[pairing.inputs[name_of(value)]]) for value in file.inputs)
        paired = (value for value in file.outputs if value.name in pairing.outputs)
        returned = zip(paired, expected, strict=False)
    else:
        return None
    inputs, outputs = (
        {value: tensors.as_real(torch.as_tensor(held)).shape for value, held in side}
        for side in (given, returned)
    )
    if not (difference := contradiction(inputs, outputs)):
        return None
    declared = outputs.items()
    rank_varies = any(v.shape is not None and len(v.shape) != len(shape) for v, shape in declared)
    advice = _FIX_THE_RANK if rank_varies else difference.rule.help
    fields = {"probe": case.probe, "trigger": case.trigger, "advice": advice}
    return Failure(difference.finding(stage="file", party="pytorch", **fields), difference)


def contradiction(
    inputs: Mapping[ir.Value, Shape], outputs: Mapping[ir.Value, Shape]
) -> Differs | None:
    """The first declared shape that one run proves untrue. An input's name is one size."""
    known: dict[str, int] = {}
    for side, shapes in (("input", inputs), ("output", outputs)):
        for value, shape in shapes.items():
            named = known if side == "input" else dict(known)
            if value.shape is not None and not _is_true(value.shape, shape, named):
                declared = ", ".join(map(str, value.shape))
                sizes = [f"{dim} is {named[str(dim)]}" for dim in value.shape if str(dim) in named]
                detail = (
                    f"the {side} {value.name} is declared as [{declared}], and is {list(shape)}"
                )
                where = f" where {' and '.join(dict.fromkeys(sizes))}" if sizes else ""
                return Differs(rules.UNTRUE_SHAPE, "declares an untrue shape", detail + where)
    return None


def _is_true(declared: ir.Shape, shape: Shape, named: dict[str, int]) -> bool:
    return len(declared) == len(shape) and all(
        (dim < 0 or dim == size) if isinstance(dim, int) else size_of(dim, named, size) == size
        for dim, size in zip(declared, shape, strict=True)
    )


def size_of(dim: ir.SymbolicDim, named: dict[str, int], otherwise: int) -> int:
    if dim.value in (None, "", "?", "None"):
        return otherwise
    if dim.value.isidentifier():
        return named.setdefault(dim.value, otherwise)
    try:
        size = dim.evaluate(named)
    except (ValueError, TypeError, ZeroDivisionError):  # Any text is a valid name.
        return otherwise
    return size if isinstance(size, int) else otherwise
