"""Whether the shapes that a file declares are those that it takes and returns."""

from collections.abc import Sequence

import onnx_ir as ir
import torch

from opcheck.checks.cases import Case
from opcheck.fx import tensors
from opcheck.judge.outcome import Differs
from opcheck.locate.failure import Failure
from opcheck.models.candidates import OnnxCandidate
from opcheck.results import rules

Shape = Sequence[int]

_FIX_THE_RANK = (
    "An ONNX output has one number of axes. Keep that the same at every size, for example by giving"
    " squeeze its axis."
)


def untrue_shape(shipped: OnnxCandidate, case: Case) -> Failure | None:
    """For a case on which the file gave the right outputs."""
    inputs, outputs = (
        [tensors.as_real(torch.as_tensor(value)).shape for value in values]
        for values in (shipped.host.program.onnx_inputs(case.inputs), case.expected)
    )
    if case.probe == "edge" or not (difference := contradiction(shipped.model, inputs, outputs)):
        return None
    declared = zip(shipped.model.graph.outputs, outputs, strict=False)
    rank_varies = any(v.shape is not None and len(v.shape) != len(shape) for v, shape in declared)
    advice = _FIX_THE_RANK if rank_varies else difference.rule.help
    fields = {"probe": case.probe, "trigger": case.trigger, "advice": advice}
    return Failure(difference.finding(stage="file", party="pytorch", **fields), difference)


def contradiction(
    model: ir.Model, inputs: Sequence[Shape], outputs: Sequence[Shape]
) -> Differs | None:
    """The first declared shape that one run proves untrue. A name means one size throughout."""
    named: dict[str, int] = {}
    sides = (("input", model.graph.inputs, inputs), ("output", model.graph.outputs, outputs))
    for side, values, shapes in sides:
        for value, shape in zip(values, shapes, strict=False):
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
    if not dim.value:
        return otherwise
    if dim.value.isidentifier():
        return named.setdefault(dim.value, otherwise)
    try:
        size = dim.evaluate(named)
    except (ValueError, TypeError, ZeroDivisionError):  # Any text is a valid name.
        return otherwise
    return size if isinstance(size, int) else otherwise
