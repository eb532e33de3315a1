"""A call rerun in double precision: the truth that both PyTorch and the runtime are held to."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from opcheck.fx import tensors
from opcheck.fx.call import Call, Slot
from opcheck.fx.graph import run_call

TO_DOUBLE = {
    **dict.fromkeys((*tensors.HALVES, torch.float32), torch.float64),
    **dict.fromkeys((torch.complex32, torch.complex64), torch.complex128),
}

_SLICE_BYTES = 64 * 1024 * 1024
# The axis of each argument, and of the output, along which an op works piece by piece.
_SLICEABLE: dict[str, tuple[dict[str, int], int]] = {
    "aten.linear": ({"weight": 0, "bias": 0}, -1),
    "aten.mm": ({"mat2": -1}, -1),
    "aten.matmul": ({"other": -1}, -1),
    "aten.addmm": ({"mat2": -1, "self": -1}, -1),
    **{f"aten.conv{n}d": ({"input": 0}, 0) for n in (1, 2, 3)},
    "aten.convolution": ({"input": 0}, 0),
}


def in_double(call: Call, values: Sequence[Any]) -> list[Any] | None:
    """The used outputs, or None where there is no double kernel."""
    if reads_bits(call):
        return None
    axis = _SLICEABLE.get(call.family, ({}, 0))[1]
    try:
        pieces = [call.select(run_in_double(call, piece)) for piece in _slices(call, values)]
    except Exception:
        return None
    return pieces[0] if len(pieces) == 1 else [torch.cat([piece[0] for piece in pieces], axis)]


def run_in_double(call: Call, values: Sequence[Any]) -> Any:
    promoted = _with_fixed_defaults(call).map_arguments(lambda a: tensors.cast(a, TO_DOUBLE))
    return run_call(promoted, [tensors.cast(v, TO_DOUBLE) for v in values])


def reads_bits(call: Call) -> bool:
    """In another dtype, such an op is another function."""
    return call.op == "aten.view.dtype" or call.family.startswith("aten.nextafter")


def _with_fixed_defaults(call: Call) -> Call:
    """Spell out the defaults that would otherwise change with the dtype."""
    if call.family.removesuffix("_") not in ("aten.nan_to_num", "aten.rms_norm"):
        return call
    limits = torch.finfo(call.inputs[0].dtype)
    defaults = {"posinf": limits.max, "neginf": limits.min, "eps": limits.eps}
    named = {key: defaults.get(key) if arg is None else arg for key, arg in call.named().items()}
    return replace(call, args=tuple(named.values()), kwargs={})


def _slices(call: Call, values: Sequence[Any]) -> Iterator[Sequence[Any]]:
    names, _ = _SLICEABLE.get(call.family, ({}, 0))
    arguments = call.named()
    axes = {arguments[n].index: axis for n, axis in names.items() if isinstance(arguments[n], Slot)}
    lead: Tensor | None = values[next(iter(axes))] if axes else None
    unbatched = "input" in names and values[0].ndim != values[1].ndim
    if lead is None or lead.ndim < 2 or unbatched or lead.numel() * 8 <= _SLICE_BYTES:
        yield values
        return
    length = lead.shape[next(iter(axes.values()))]
    step = max(1, length * _SLICE_BYTES // (lead.numel() * 8))
    for start in range(0, length, step):
        yield [
            value.narrow(axes[index], start, min(step, length - start))
            if index in axes and value.ndim and value.shape[axes[index]] == length
            else value
            for index, value in enumerate(values)
        ]
