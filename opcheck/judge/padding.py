"""The positions that a mask marks as padding, whose outputs nobody reads."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def is_padding_mask(value: Any) -> bool:
    """Rows of zeros and ones, each of which changes at most once."""
    if not isinstance(value, Tensor) or value.ndim != 2 or value.is_complex() or value.is_meta:
        return False
    is_binary = ((value == 0) | (value == 1)).all()
    return bool(is_binary and ((value[:, 1:] != value[:, :-1]).sum(1) <= 1).all())


def left_padding(mask: Tensor) -> Tensor:
    """Only the zeros that a row begins with. Causal attention has nothing to attend to there."""
    return (mask != 0).cumsum(1) > 0


def without_padding(
    outputs: Sequence[Any], masks: Sequence[Any], inputs: Sequence[Any]
) -> list[Any]:
    """With zeros along each axis that runs over the tokens, where their mask is 0."""
    kept = list(outputs)
    for mask in filter(is_padding_mask, masks):
        if not mask.all() and mask.any(1).all():
            # With a past, the outputs are only those of the last tokens.
            lengths = {v.shape[1] for v in inputs if getattr(v, "ndim", 0) > 1 and v.shape[1] > 0}
            kept = [_masked(output, mask.cpu() == 0, lengths) for output in kept]
    return kept


def _masked(output: Any, padding: Tensor, lengths: set[int]) -> Any:
    if not torch.is_tensor(output) or output.shape[:1] != padding.shape[:1]:
        return output
    for axis, size in enumerate(output.shape):
        is_last_of_many = axis == output.ndim - 1 > 1
        if axis and not is_last_of_many and size in lengths and size <= padding.shape[1]:
            shape = [len(output), *(size if at == axis else 1 for at in range(1, output.ndim))]
            output = output.masked_fill(padding[:, -size:].reshape(shape), 0)
    return output
