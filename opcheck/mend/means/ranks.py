"""The same op on tensors of another rank, with the result put in PyTorch's shape."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from opcheck.fx import tensors
from opcheck.mend.means.proposal import FailingCall, Proposal, apply, on_inputs, output_shapes


def propose(fault: FailingCall) -> Iterator[Proposal]:
    call = fault.call
    given = tensors.tensors_in(call.inputs)
    if not fault.gives_tensors or not given:
        return
    recorded = call.select(call.output)

    def reshaped(compute: Callable[[list[Any]], list[Any]]) -> Callable[..., Any]:
        def run(inputs: list[Any]) -> list[Any]:
            pairs = zip(compute(inputs), output_shapes(call, inputs), strict=True)
            return [torch.ops.aten.reshape(output, shape) for output, shape in pairs]

        return on_inputs(call, run)

    def with_axis(where: Callable[[int, torch.Tensor], bool]) -> Callable[..., Any]:
        return reshaped(
            lambda inputs: apply(
                call,
                [
                    v[None] if torch.is_tensor(v) and where(i, v) else v
                    for i, v in enumerate(inputs)
                ],
            )
        )

    if call.target.is_view and call.used is None:
        yield Proposal("written as a reshape", reshaped(lambda inputs: inputs[:1]))
    if any(tensor.ndim == 0 for tensor in given):
        yield Proposal("given rank 1 in place of rank 0", with_axis(lambda _, v: v.ndim == 0))
    if (actual := fault.run_exported(fault.example)) is None:
        if "dim" not in call.named() and torch.Tag.pointwise not in call.target.tags:
            yield Proposal("given a batch of one", with_axis(lambda slot, _: slot == 0))
        return

    expected = [tensors.as_real(output) for output in apply(call, fault.example)]
    pairs = list(zip(actual, expected, strict=False))
    if any(got.shape != want.shape and got.numel() == want.numel() for got, want in pairs):
        yield Proposal("followed by a reshape", reshaped(lambda inputs: apply(call, inputs)))
    if any(got.dtype != want.dtype for got, want in pairs):

        def cast(inputs: list[Any]) -> list[Any]:
            convert = torch.ops.prims.convert_element_type
            outputs = zip(apply(call, inputs), recorded, strict=True)
            return [convert(output, like.dtype) for output, like in outputs]

        yield Proposal("followed by a cast", on_inputs(call, cast))
