"""An op that is linear in its one input, as a matrix. Leading axes may be dynamic."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from opcheck.mend.means.proposal import FailingCall, Proposal, apply, on_inputs, shared_leading_axes

_MOST_ROWS = 4096
_MOST_ELEMENTS = 4_000_000


def propose(fault: FailingCall) -> Iterator[Proposal]:
    call = fault.call
    if not fault.gives_tensors or len(call.inputs) != 1 or call.used is not None:
        return
    if len(call.dtypes) > 1 or not torch.is_tensor(source := call.inputs[0]):
        return
    if source.is_floating_point() and _is_linear(fault):
        for leading in reversed(shared_leading_axes(source, [call.output])):
            if proposal := _as_matrix(fault, leading):
                yield proposal
                return


def _in_double(fault: FailingCall, values: Tensor) -> Tensor:
    return apply(fault.call, [values.double()])[0].double()  # type: ignore[no-any-return]


def _is_linear(fault: FailingCall) -> bool:
    one, other = torch.randn(2, *fault.example[0].shape, dtype=torch.float64)
    return all(
        torch.allclose(
            _in_double(fault, scale * (one + other)) / scale,
            _in_double(fault, one) + _in_double(fault, other),
        )
        for scale in (-1e-30, 1.0, -1e30)
    )


def _as_matrix(fault: FailingCall, leading: int) -> Proposal | None:
    example = fault.example[0]
    inner, outer = example.shape[leading:], _in_double(fault, example).shape[leading:]
    count = math.prod(inner)
    if not 0 < count <= _MOST_ROWS or count * math.prod(outer) > _MOST_ELEMENTS:
        return None
    units = torch.eye(count, dtype=torch.float64).reshape(count, *[1] * leading, *inner)
    exact = torch.stack([_in_double(fault, unit).flatten() for unit in units])
    trial = torch.randn(example.shape, dtype=torch.float64)
    expected = _in_double(fault, trial).reshape(-1, math.prod(outer))
    if exact.shape[1] != math.prod(outer) or not torch.allclose(
        trial.reshape(-1, count) @ exact, expected
    ):
        return None
    matrix = exact.to(example.dtype)

    def multiply(inputs: list[Any]) -> list[Tensor]:
        front = inputs[0].shape[:leading]
        return [(inputs[0].reshape(*front, 1, count) @ matrix).reshape([*front, *outer])]

    done = f"written as a product with a {count} by {matrix.shape[1]} matrix"
    return Proposal(done, on_inputs(fault.call, multiply))
