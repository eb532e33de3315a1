"""Values that any deployed model meets, made from the example alone."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from opcheck.fx import tensors
from opcheck.inputs.other_values import other_values
from opcheck.judge import limits
from opcheck.judge.case import Case, Inputs
from opcheck.judge.padding import is_padding_mask


def ordinary_cases(example: Inputs, seed: int) -> list[Case]:
    """The same for the same example and seed, so that another process can answer them ahead."""
    cases = [*other_value_cases(example, seed)][:1]
    for side in ("left", "right"):
        inputs = [_padded(value, side) for value in example]
        if masks := [new for new, old in zip(inputs, example, strict=True) if new is not old]:
            cases.append(Case("edge", [inputs], trigger=f"masks padded on the {side}", masks=masks))
    flags = [at for at, value in enumerate(example) if _is_flag(value)]
    for flag in flags[: limits.MOST_FLAGS]:
        inputs = [~value if at == flag else value for at, value in enumerate(example)]
        cases.append(Case("edge", [inputs], trigger=f"the opposite of flag {flags.index(flag)}"))
    is_costly = sum(value.numel() for value in example if _is_data(value)) > limits.COSTLY_INPUT
    for trigger, applies, change in _FEW_CHANGES if is_costly else _CHANGES:
        if any(map(applies, example)):
            inputs = [change(value) if applies(value) else value for value in example]
            cases.append(Case("edge", [inputs], trigger=trigger, only_finite=change is _large))
    return cases


def other_value_cases(example: Inputs, seed: int, gentle: bool = False) -> Iterator[Case]:
    """An example of zeros, or one that gives only NaN, proves nothing. Boldest first."""
    for inputs in other_values(example, seed, gentle):
        yield Case("example", [inputs], trigger="with other values")


def with_new_rows(value: Any, example: Any) -> Any:
    """Of an example that was repeated: some copies become mixtures of its rows.

    A copy has its row's signs, and so takes the same side of every ReLU and every test.
    """
    if not (_is_unbounded(example) and example.abs().max() < limits.SMALLEST_MASK):
        return value
    pairs = enumerate(zip(value.shape, example.shape, strict=True))
    for axis, (size, old) in [(axis, pair) for axis, pair in pairs if pair[0] > pair[1] > 1]:
        count = min(size - old, max(1, limits.MIXED_ELEMENTS * size // max(1, value.numel())))
        copies = value.narrow(axis, old, count)
        copies.copy_(value.gather(axis, torch.randint(old, copies.shape).to(value.device)))
    return value


def twins_apart(example: Inputs, names: Sequence[str], seed: int) -> Iterator[Case]:
    """Two inputs that are equal in the example may be crossed, or only one of them be read."""
    for leaf, value in enumerate(example):
        twin = next((at for at in range(leaf) if _is_equal(example[at], value)), None)
        if twin is not None:
            [another] = next(other_values([value], seed), [value.roll(1)])
            inputs = [*example[:leaf], another, *example[leaf + 1 :]]
            trigger = f"different values for {names[twin] or twin} and {names[leaf] or leaf}"
            yield Case("example", [inputs], trigger=trigger, hint=_TWICE * (example[twin] is value))


def _is_equal(one: Any, other: Any) -> bool:
    if not (isinstance(one, Tensor) and isinstance(other, Tensor) and one.numel()):
        return False
    return one is other or (tensors.info(one) == tensors.info(other) and torch.equal(one, other))


def _padded(value: Any, side: str) -> Any:
    """For what may be an attention mask: one whose rows all hold a token."""
    if not is_padding_mask(value) or value.shape[1] < 2 or not value.any(1).all():
        return value
    mask, count = torch.ones_like(value), max(1, value.shape[1] // 3)
    mask[-1, slice(count) if side == "left" else slice(-count, None)] = 0
    return mask


def _is_flag(value: Any) -> bool:
    return (
        isinstance(value, Tensor) and value.dtype == torch.bool and value.numel() == 1 >= value.ndim
    )


def _is_data(value: Any) -> bool:
    """Whole numbers among floats are masks, counts or indices, and a lone number is a setting."""
    if not (isinstance(value, Tensor) and value.is_floating_point() and value.element_size() > 1):
        return False
    return value.layout == torch.strided and value.numel() > 1 and bool((value % 1 > 0).any())


def _is_unbounded(value: Any) -> bool:
    """Pixels and probabilities must stay in their range, and 16-bit floats have little room."""
    return _is_data(value) and value.dtype not in tensors.HALVES and bool((value < -1).any())


def _first_row_zero(value: Tensor) -> Tensor:
    changed = value.detach().clone()
    changed[(0,) * (value.ndim - 1 or 1)] = 0
    return changed


def _tied(value: Tensor) -> Tensor:
    """Rounded to a few levels, which keeps their range and their order."""
    step = 2.0 ** math.frexp(float(value.detach().nan_to_num(0, 0, 0).abs().max()))[1] / 8
    return (value.detach() / step).round() * step


def _mixed(value: Tensor) -> Tensor:
    return _first_row_zero(_tied(value) * (limits.LARGER_VALUES if _is_unbounded(value) else 1))


def _large(value: Tensor) -> Tensor:
    return value.detach() * (limits.LARGE_VALUE / value.detach().nan_to_num(0, 0, 0).abs().max())


_TWICE = "The example passes one tensor twice, so the graph reads only one of them."
_CHANGES: list[tuple[str, Callable[[Any], bool], Callable[[Tensor], Tensor]]] = [
    ("all zeros", _is_data, torch.zeros_like),
    ("a row of zeros", _is_data, _first_row_zero),
    ("ties", _is_data, _tied),
    (
        f"values {limits.LARGER_VALUES} times as large",
        _is_unbounded,
        lambda value: value.detach() * limits.LARGER_VALUES,
    ),
    (f"values up to {limits.LARGE_VALUE}", _is_unbounded, _large),
]
_FEW_CHANGES = [
    _CHANGES[0],
    ("ties among larger values, with one row at 0", _is_data, _mixed),
    _CHANGES[-1],
]
