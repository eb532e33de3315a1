"""An op that only moves or adds complex numbers does the same to each of their two parts."""

from collections.abc import Iterator
from typing import Any

import torch

from opcheck.fx import tensors
from opcheck.mend.means.proposal import FailingCall, Proposal, apply, on_inputs


def propose(fault: FailingCall) -> Iterator[Proposal]:
    call = fault.call
    if not (fault.is_op and any(each.is_complex() for each in tensors.tensors_in(call.inputs))):
        return

    def by_parts(inputs: list[Any]) -> list[Any]:
        real, imaginary = (apply(call, [_part(each, at) for each in inputs]) for at in (0, 1))
        outputs = zip(real, imaginary, call.select(call.output), strict=True)
        return [
            torch.view_as_complex(torch.stack(both, -1)) if _is_complex(recorded) else both[0]
            for *both, recorded in outputs
        ]

    yield Proposal("applied to the real and the imaginary part", on_inputs(call, by_parts))


def _is_complex(value: Any) -> bool:
    return torch.is_tensor(value) and value.is_complex()


def _part(value: Any, which: int) -> Any:
    return torch.view_as_real(value)[..., which] if _is_complex(value) else value
