"""A call whose answer no input can change becomes that answer."""

from collections.abc import Iterator
from typing import Any

import torch

from opcheck.fx.call import Slot
from opcheck.judge import op_traits
from opcheck.mend.means.proposal import (
    FailingCall,
    Proposal,
    apply,
    is_fixed,
    on_inputs,
    output_shapes,
)

_MOST_ELEMENTS = 1_000_000
_FILLS = ("full", "full_like", "new_full", "fill", "ones_like", "zeros_like", "new_ones")


def propose(fault: FailingCall) -> Iterator[Proposal]:
    call = fault.call
    if not fault.gives_tensors or op_traits.is_random(call):
        return
    answers = [answer.detach().contiguous() for answer in apply(call, fault.example)]
    shapes = [output.shape for output in call.select(call.output)]
    empty = [torch.is_tensor(each) and _is_empty(each.shape) for each in call.inputs]
    arguments = call.named()
    value = arguments.get("fill_value", arguments.get("value"))

    if call.family.removeprefix("aten.") in _FILLS and not isinstance(value, Slot):
        if answers[0].numel():
            filling = answers[0].flatten()[0].clone()

            def fill(inputs: list[Any]) -> list[Any]:
                return [filling.expand(output_shapes(call, inputs)[0])]

            yield Proposal("filled from an exact constant", on_inputs(call, fill))
    elif all(map(is_fixed, shapes)) and (all(empty) or all(map(_is_empty, shapes))):
        if sum(answer.numel() for answer in answers) <= _MOST_ELEMENTS:
            constant = on_inputs(call, lambda inputs: [answer.clone() for answer in answers])
            yield Proposal("replaced with its constant result", constant)
    elif any(empty[1:]) and call.used is None and torch.is_tensor(call.inputs[0]):
        first = on_inputs(call, lambda inputs: [inputs[0].clone()])
        yield Proposal("left out, since an empty operand gives it nothing to do", first)


def _is_empty(shape: Any) -> bool:
    return any(isinstance(size, int) and size == 0 for size in shape)
