"""An op that fails when a dynamic axis is empty gets one element more, which is then dropped."""

from collections.abc import Iterator
from typing import Any

import torch

from opcheck.mend.means.proposal import (
    FailingCall,
    Proposal,
    apply,
    expression_of,
    is_fixed,
    on_inputs,
)


def propose(fault: FailingCall) -> Iterator[Proposal]:
    call = fault.call
    emptied = {
        expression_of(recorded): values
        for values in fault.failing
        for metadata, value in zip(call.inputs, values, strict=True)
        if torch.is_tensor(value)
        for recorded, size in zip(metadata.shape, value.shape, strict=True)
        if size == 0 and not is_fixed([recorded])
    }
    if not emptied or not fault.gives_tensors:
        return
    # Where the axis is reduced away, the answer for no elements is the same everywhere.
    answers = {
        axis: [each.flatten()[0].item() if each.numel() else None for each in apply(call, values)]
        for axis, values in emptied.items()
    }

    def compute(inputs: list[Any]) -> list[Any]:
        sizes, padded = {}, list(inputs)
        for slot, metadata in enumerate(call.inputs):
            for dim, axis in _axes(metadata):
                if axis in emptied:
                    sizes[axis] = inputs[slot].shape[dim]
                    shape = list(padded[slot].shape)
                    shape[dim] = torch.sym_max(1 - sizes[axis], 0)
                    padded[slot] = torch.cat([padded[slot], padded[slot].new_zeros(shape)], dim)
        outputs = apply(call, padded)
        for index, recorded in enumerate(call.select(call.output)):
            for axis, size in sizes.items():
                dims = [dim for dim, own in _axes(recorded) if own == axis]
                for dim in dims:
                    outputs[index] = outputs[index].index_select(dim, torch.arange(size))
                if not dims and (answer := answers[axis][index]) is not None:
                    outputs[index] = _if_empty(size, answer, outputs[index])
        return outputs

    yield Proposal("guarded against an empty input", on_inputs(call, compute))


def _axes(metadata: Any) -> list[tuple[int, Any]]:
    return list(enumerate(map(expression_of, metadata.shape))) if torch.is_tensor(metadata) else []


def _if_empty(size: Any, answer: float, otherwise: torch.Tensor) -> torch.Tensor:
    is_empty = torch.scalar_tensor(size, dtype=torch.int64) == 0
    if otherwise.dtype == torch.bool:
        # Runtimes have no Where for booleans.
        return otherwise | is_empty if answer else otherwise & ~is_empty
    return torch.where(is_empty, answer, otherwise)
