"""Other valid values for a model's inputs, made from the example alone."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from opcheck.fx import tensors


def other_values(example: Sequence[Any], seed: int, gentle: bool = False) -> Iterator[list[Any]]:
    """Candidates, boldest first: take the first on which the model gives finite outputs.

    ``gentle`` keeps the order among each input's elements, for ops with unknown preconditions.
    """
    generator = torch.Generator().manual_seed(seed % 2**63)
    for boldness in (0,) if gentle else (2, 1):
        others = [_changed(value, boldness, generator) for value in example]
        if any(other is not value for other, value in zip(others, example, strict=True)):
            yield others


def _changed(value: Any, boldness: int, generator: torch.Generator) -> Any:
    if not isinstance(value, Tensor) or value.numel() == 0 or value.layout != torch.strided:
        return value
    real = tensors.as_real(value)
    if real.is_floating_point():
        changed = _floats(real.double(), boldness, generator)
    else:
        changed = _whole_numbers(real.long(), generator) if boldness == 2 else None
    if changed is None:
        return value
    changed = changed.to(real.dtype).contiguous()
    return (torch.view_as_complex(changed) if value.is_complex() else changed).to(value.device)


def _floats(values: Tensor, boldness: int, generator: torch.Generator) -> Tensor | None:
    shares = torch.rand(values.shape, generator=generator, dtype=values.dtype)
    first = values.flatten()[0]
    if boldness and (values.isnan().all() or (first.isfinite() and (values == first).all())):
        size = float(first.nan_to_num(0)) or 1.0
        is_setting = values.numel() == 1 and first != 0
        if boldness == 1 or is_setting:
            return size * (1 - shares * 0.75)
        return size * torch.randn(values.shape, generator=generator, dtype=values.dtype)
    # Whole numbers among floats are masks, counts or indices.
    whole = values == values.round()
    if whole.all():
        return None
    keeps_order = not boldness or _is_sorted(values)
    return torch.where(whole, values, values * (0.8 if keeps_order else 1 - shares / 4))


def _whole_numbers(values: Tensor, generator: torch.Generator) -> Tensor | None:
    if values.ndim == 0 or values.shape[-1] < 2:
        return None
    low, high = int(values.min()), int(values.max())
    if low == high and low in (0, 1):
        # As a mask this is padding on the right, which leaves no row empty.
        changed = values.clone()
        changed[..., -max(1, values.shape[-1] // 4) :] = 1 - low
        return changed
    if (low, high) == (0, 1) or _is_sorted(values):
        return None
    return values[..., torch.randperm(values.shape[-1], generator=generator)]


def _is_sorted(values: Tensor) -> bool:
    steps = values.diff() if values.ndim else values
    return bool((steps >= 0).all() or (steps <= 0).all())
