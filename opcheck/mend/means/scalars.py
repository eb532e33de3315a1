"""Python's arithmetic on sizes, done by PyTorch's ops on tensors, which round as Python does."""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch

from opcheck.mend.means.proposal import FailingCall, Proposal

_ON_TENSORS: dict[Any, Callable[..., Any]] = {
    math.floor: torch.floor,
    math.ceil: torch.ceil,
    math.trunc: torch.trunc,
    math.sqrt: torch.sqrt,
    round: torch.round,
    operator.truediv: lambda a, b: a.double() / b.double(),
    torch.sym_max: torch.maximum,
    torch.sym_min: torch.minimum,
    torch.sym_not: torch.logical_not,
    torch.sym_ite: torch.where,
    torch.sym_float: torch.clone,
    torch.sym_int: torch.trunc,
}
# As the exporter holds each kind of scalar.
_HELD_AS = {torch.SymInt: torch.int64, torch.SymFloat: torch.float32, torch.SymBool: torch.bool}


def propose(fault: FailingCall) -> Iterator[Proposal]:
    target, dtype = fault.call.target, _HELD_AS.get(type(fault.call.output))
    if fault.is_op or dtype is None:
        return
    # torch.sym_sqrt and its like are named after the tensor function.
    name = getattr(target, "__name__", "").rpartition("sym_")[2]
    of_torch = getattr(target, "__module__", "") in ("torch", "math")
    operation = _ON_TENSORS.get(target) or (getattr(torch, name, target) if of_torch else target)

    def function(*numbers: Any) -> torch.Tensor:
        return operation(*map(_as_tensor, numbers)).to(dtype)  # type: ignore[no-any-return]

    yield Proposal("computed on tensors", function)


def _as_tensor(number: Any) -> torch.Tensor:
    if isinstance(number, bool | torch.SymBool):
        return torch.scalar_tensor(number, dtype=torch.bool)  # type: ignore[arg-type]
    is_whole = isinstance(number, int | torch.SymInt)
    return torch.scalar_tensor(number, dtype=torch.int64 if is_whole else torch.float64)
