"""An op that only moves elements about, as one gather. Leading axes may be dynamic."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from opcheck.fx import tensors
from opcheck.mend.means.proposal import (
    FailingCall,
    Proposal,
    apply,
    is_fixed,
    on_inputs,
    returns_soon,
    shared_leading_axes,
)

_MOST_INDICES = 4_000_000


def propose(fault: FailingCall) -> Iterator[Proposal]:
    call = fault.call
    if not (fault.gives_tensors and call.inputs and all(map(torch.is_tensor, call.inputs))):
        return
    if len(call.dtypes) > 1 or call.inputs[0].is_complex():
        return
    outputs = call.select(call.output)
    if len(call.inputs) == 1:
        choices = shared_leading_axes(call.inputs[0], outputs)[::-1]
    else:
        choices = [0] if all(is_fixed(each.shape) for each in (*call.inputs, *outputs)) else []
    for leading in choices:
        if proposal := _as_gather(fault, leading):
            yield proposal
            return


def _as_gather(fault: FailingCall, leading: int) -> Proposal | None:
    """Runs the op on numbered elements, and sees where each of them ends up."""
    call, dtype = fault.call, fault.call.inputs[0].dtype
    in_double = call.map_arguments(lambda argument: tensors.cast(argument, {dtype: torch.float64}))
    batch = fault.example[0].shape[:leading]
    counts = [math.prod(value.shape[leading:]) for value in fault.example]
    total = sum(counts)

    def moved(rows: Tensor) -> list[Tensor]:
        parts = zip(rows.expand(*batch, total).split(counts, -1), fault.example, strict=True)
        laid_out = [
            tensors.with_strides(part.reshape(like.shape).contiguous(), like.stride())
            for part, like in parts
        ]
        return apply(in_double, laid_out)

    numbers = torch.arange(total, dtype=torch.float64)
    indices, fillings = [], []
    for first, second in zip(moved(numbers), moved(numbers + total), strict=True):
        first, second = first[(0,) * leading], second[(0,) * leading]
        if (
            first.numel() > _MOST_INDICES
            or not ((second == first) | (second == first + total)).all()
        ):
            return None
        # What does not follow the numbers is the op's own, such as padding.
        own, places = first[first == second].unique(return_inverse=True)
        index = first.clamp(0, total).long()
        index[first == second] = total + places
        indices.append(index)
        fillings.append(own)

    def gather(inputs: Sequence[Any]) -> list[Tensor]:
        front = inputs[0].shape[:leading]
        rows = [value.reshape(*front, n) for value, n in zip(inputs, counts, strict=True)]
        results = []
        for index, own in zip(indices, fillings, strict=True):
            extra = [own.to(rows[0].dtype).expand(*front, -1)] if len(own) else []
            pool = torch.cat([*rows, *extra], -1) if len(rows) + len(extra) > 1 else rows[0]
            results.append(pool.index_select(-1, index.flatten()).reshape([*front, *index.shape]))
        return results

    # A clamp or a rounding would pass for a move on ordinary values.
    wild = torch.randn(*batch, total).double() * 10.0 ** torch.randint(-30, 30, (total,)).double()
    if not returns_soon(lambda: moved(wild)):
        return None
    expected = moved(wild)
    parts = zip(wild.split(counts, -1), fault.example, strict=True)
    actual = gather([part.reshape(like.shape) for part, like in parts])
    if all(map(torch.equal, actual, expected)):
        return Proposal("written as a gather", on_inputs(call, gather))
    return None
