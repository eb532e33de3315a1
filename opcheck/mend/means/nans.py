"""Ops that pick the largest or smallest elements let NaN win. Runtimes often skip it."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from opcheck.fx import tensors
from opcheck.mend.means.proposal import FailingCall, Proposal, apply, on_inputs


def propose(fault: FailingCall) -> Iterator[Proposal]:
    given = tensors.tensors_in(fault.failing)
    if fault.gives_tensors and any(t.is_floating_point() and t.isnan().any() for t in given):
        for sign, end in ((1.0, "largest"), (-1.0, "smallest")):
            yield Proposal(f"made to take NaN for the {end} value", _with_nan_at(fault, sign))


def _with_nan_at(fault: FailingCall, sign: float) -> Any:
    call = fault.call

    def compute(inputs: list[Any]) -> list[Any]:
        def changed(change: Any) -> list[Any]:
            floats = [torch.is_tensor(v) and v.is_floating_point() for v in inputs]
            pairs = zip(inputs, floats, strict=True)
            return apply(call, [change(v) if is_float else v for v, is_float in pairs])

        outputs = changed(lambda v: v.masked_fill(v.isnan(), sign * math.inf))
        # The op itself carries a mark to each place that a NaN would reach.
        marks = changed(lambda v: v.isnan().to(v.dtype) * sign)
        return [
            output.masked_fill(mark * sign > 0, math.nan) if output.is_floating_point() else output
            for output, mark in zip(outputs, marks, strict=True)
        ]

    return on_inputs(call, compute)
