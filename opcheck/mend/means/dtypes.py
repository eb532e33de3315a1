"""The same op in another dtype, between casts."""

from collections.abc import Iterator
from typing import Any

import torch

from opcheck.fx import tensors
from opcheck.fx.call import Slot
from opcheck.mend.means.proposal import FailingCall, Proposal, apply, on_inputs

_SMALL = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.uint16)
# Each holds every value of the dtypes that go to it.
_EXACT = (
    (torch.float32, tensors.HALVES),
    (torch.int32, _SMALL),
    (torch.int64, (*_SMALL, torch.int32, torch.uint32)),
    (torch.float32, _SMALL),
    (torch.float64, (torch.int32, torch.uint32)),
    (torch.float64, (*tensors.HALVES, torch.float32)),
)
_NOT_DATA = ("index", "indices", "mask", "condition", "target", "offsets", "repeats", "lengths")


def propose_exact(fault: FailingCall) -> Iterator[Proposal]:
    if not fault.gives_tensors:
        return
    present = _data_dtypes(fault)
    result = fault.call.select(fault.call.output)[0].dtype
    wider = [each for each in present if each != result == torch.promote_types(each, result)]
    tried = []
    for dtype, sources in ((result, wider), *_EXACT):
        change = {source: dtype for source in sources if source in present}
        if change and change not in tried and not (dtype == torch.float64 and _overflows(fault)):
            tried.append(change)
            yield _between_casts(fault, change, f"computed in {tensors.dtype_name(dtype)}")


def propose_narrower(fault: FailingCall) -> Iterator[Proposal]:
    """Last, and each says what it costs. float32 passes only under the user's own tolerance."""
    present = _data_dtypes(fault) if fault.gives_tensors else set()
    if torch.int64 in present:
        done = "computed in float64, which is exact up to 2**53"
        yield _between_casts(fault, {torch.int64: torch.float64}, done)
    if (floats := present & {*tensors.HALVES, torch.float32}) and _overflows(fault):
        done = "computed in float64, which can still overflow on far larger values"
        yield _between_casts(fault, dict.fromkeys(floats, torch.float64), done)
    if torch.float64 in present:
        done = "computed in float32, with that dtype's precision"
        yield _between_casts(fault, {torch.float64: torch.float32}, done)


def propose_narrowest(fault: FailingCall) -> Iterator[Proposal]:
    """For a runtime with no kernel of 64 bits. Every input that is tried has to fit."""
    present = _data_dtypes(fault) if fault.gives_tensors else set()
    if torch.int64 in present:
        done = "computed in int32, which is exact up to 2**31"
        yield _between_casts(fault, {torch.int64: torch.int32}, done)


def _overflows(fault: FailingCall) -> bool:
    """Then a wider dtype only moves the limit, and any other cure is better."""
    for inputs in fault.failing:
        if all(each.isfinite().all() for each in tensors.tensors_in(list(inputs))):
            outputs = fault.run_exported(inputs) or ()
            if not all(each.isfinite().all() for each in outputs):
                return True
    return False


def _data_slots(fault: FailingCall) -> set[int]:
    call = fault.call
    return {
        slot.index
        for name, argument in call.named().items()
        for slot in tensors.leaves(argument)
        if isinstance(slot, Slot) and torch.is_tensor(value := call.inputs[slot.index])
        if tensors.is_inexact(value) or not name.endswith(_NOT_DATA)
    }


def _data_dtypes(fault: FailingCall) -> set[torch.dtype]:
    asked = [each for each in fault.call.named().values() if isinstance(each, torch.dtype)]
    return {*asked, *(fault.call.inputs[slot].dtype for slot in _data_slots(fault))}


def _between_casts(
    fault: FailingCall, change: dict[torch.dtype, torch.dtype], done: str
) -> Proposal:
    call, slots = fault.call, _data_slots(fault)
    retyped = call.map_arguments(lambda argument: tensors.cast(argument, change))

    def compute(inputs: list[Any]) -> list[Any]:
        cast = [tensors.cast(v, change) if slot in slots else v for slot, v in enumerate(inputs)]
        pairs = zip(apply(retyped, cast), call.select(call.output), strict=True)
        return [_cast_back(output, recorded.dtype) for output, recorded in pairs]

    return Proposal(done, on_inputs(call, compute))


def _cast_back(output: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    # Integers wrap round when they overflow, and a cast from a float does not.
    wraps = output.is_floating_point() and not dtype.is_floating_point and dtype != torch.bool
    return (output.long() if wraps and not dtype.is_complex else output).to(dtype)
