"""Making a failing call's inputs smaller and plainer while the same failure holds."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from opcheck.fx import tensors
from opcheck.fx.call import Call

Holds = Callable[["Example"], bool]


@dataclass(frozen=True)
class Example:
    """A call and its inputs."""

    call: Call
    values: Sequence[Any]


def shrink(example: Example, holds: Holds, deadline: float) -> Example:
    """Simpler means fewer elements, then plain strides, then rounder numbers."""
    refused: set[int] = set()
    while sizes := sorted(_sizes(example.values) - refused, reverse=True):
        smaller = _first(_smaller(example, sizes[0]), holds, deadline)
        if smaller is None:
            refused.add(sizes[0])
        example = smaller or example
    if not all(tensor.is_contiguous() for tensor in tensors.tensors_in(example.values)):
        example = _first([_mapped(example, torch.Tensor.contiguous)], holds, deadline) or example
    rounded = (_mapped(example, _rounder(digits)) for digits in (0, 1, 3))
    return _first(rounded, holds, deadline) or example


def _first(candidates: Any, holds: Holds, deadline: float) -> Example | None:
    return next((c for c in candidates if time.monotonic() < deadline and holds(c)), None)


def _sizes(values: Sequence[Any]) -> set[int]:
    return {size for tensor in tensors.tensors_in(values) for size in tensor.shape if size > 1}


def _smaller(example: Example, size: int) -> Iterator[Example]:
    """Equal sizes shrink together, in tensors and in lists of sizes, since they tend to be tied."""
    for length in dict.fromkeys(n for n in (1, 2, 4, (size + 1) // 2) if n < size):
        for start in (0, size - length):
            yield Example(
                _with_size(example.call, size, length),
                [_narrowed(value, size, start, length) for value in example.values],
            )


def _narrowed(value: Any, size: int, start: int, length: int) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    for dim in (dim for dim, old in enumerate(value.shape) if old == size):
        value = value.narrow(dim, start, length)
    return value.clone()


def _with_size(call: Call, size: int, length: int) -> Call:
    def changed(name: str, argument: Any) -> Any:
        if name in ("size", "shape", "normalized_shape") and isinstance(argument, list):
            return [length if item == size else item for item in argument]
        return argument

    return replace(call, args=tuple(map(changed, call.named(), call.args)))


def _mapped(example: Example, change: Callable[[torch.Tensor], torch.Tensor]) -> Example:
    values = [change(v) if isinstance(v, torch.Tensor) else v for v in example.values]
    return replace(example, values=values)


def _rounder(digits: int) -> Callable[[torch.Tensor], torch.Tensor]:
    def rounded(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point():
            return tensor
        return torch.empty_like(tensor).copy_(tensor.double().round(decimals=digits))

    return rounded
