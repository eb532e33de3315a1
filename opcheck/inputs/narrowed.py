"""A huge weight's call at a part of its width, so that made-up inputs fit in memory."""

from dataclasses import replace
from typing import Any

import torch

from opcheck.fx.call import Call, Slot
from opcheck.inputs.materialized import bytes_needed
from opcheck.inputs.symbols import Sizes
from opcheck.judge import limits

# For each argument, the axis along which the op treats all of its slices alike.
_AXES: dict[str, dict[str, int]] = {
    "aten.embedding": {"weight": 0},
    "aten.linear": {"weight": 0, "bias": 0},
    "aten.mm": {"mat2": -1},
    "aten.matmul": {"other": -1},
    "aten.addmm": {"mat2": -1, "self": -1},
}


def narrowed(call: Call, sizes: Sizes) -> tuple[Call, str]:
    """The call to draw inputs for, and a remark if it is not the given one."""
    arguments = call.named() if call.family in _AXES else {}
    axes = {
        arguments[name].index: axis
        for name, axis in _AXES.get(call.family, {}).items()
        if isinstance(arguments[name], Slot) and call.inputs[arguments[name].index].ndim
    }
    parts = -(-bytes_needed(call, sizes) // limits.MADE_UP_WEIGHT_BYTES) if axes else 1
    weight = call.inputs[next(iter(axes))] if parts > 1 else None
    if weight is None or weight.ndim < 2:
        return call, ""
    width = weight.shape[next(iter(axes.values()))]
    if (
        not isinstance(width, int)
        or width < 2 * parts
        or arguments.get("padding_idx", -1) >= width // parts
    ):
        return call, ""

    def cut(value: Any, axis: int) -> Any:
        is_full = value.shape[axis] == width
        return torch.empty_like(value.narrow(axis, 0, width // parts)) if is_full else value

    inputs = [cut(v, axes[slot]) if slot in axes else v for slot, v in enumerate(call.inputs)]
    output = call.output if call.family == "aten.embedding" else cut(call.output, -1)
    remark = f"To fit in memory, made-up weights had {width // parts:,} of its {width:,} slices."
    return replace(call, inputs=tuple(inputs), output=output), remark
