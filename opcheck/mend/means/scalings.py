"""An argument that only scales the result is left at its default, and a product does its work."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from opcheck.exporter.private import schema_of
from opcheck.fx import tensors
from opcheck.mend.means.proposal import FailingCall, Proposal, by_name

_IN_DOUBLE = dict.fromkeys((*tensors.HALVES, torch.float32), torch.float64)


def propose(fault: FailingCall) -> Iterator[Proposal]:
    call = fault.call
    if not fault.gives_tensors or call.used is not None or not call.output.is_floating_point():
        return
    op = call.target
    example = by_name(op, *call.bind([tensors.cast(v, _IN_DOUBLE) for v in fault.example]))
    written = by_name(op, call.args, call.kwargs)
    for argument in schema_of(op).arguments:
        name, default = argument.name, argument.default_value
        is_number = type(written.get(name)) in (int, float) and "dim" not in name
        if is_number and argument.has_default_value() and written[name] != default:
            ratios = (op(**example) / op(**{**example, name: default})).flatten()
            factor = float(f"{ratios[0]:.15g}")
            # With a factor of 1, the argument may just have had no effect on these values.
            if not math.isclose(factor, 1, rel_tol=1e-3) and ratios.allclose(ratios[:1]):
                done = f"called without {name}, and multiplied by a constant"
                yield Proposal(done, _scaled(op, {name: default}, factor))


def _scaled(op: Any, default: dict[str, Any], factor: float) -> Any:
    def function(*args: Any, **kwargs: Any) -> torch.Tensor:
        return op(**by_name(op, args, kwargs) | default) * factor  # type: ignore[no-any-return]

    return function
