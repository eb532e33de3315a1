"""Measuring how far a runtime's output is from PyTorch's."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opcheck.fx import tensors
from opcheck.judge import limits
from opcheck.judge.outcome import MATCH, Differs, Match
from opcheck.results import rules
from opcheck.results.base import Number, number
from opcheck.results.records import HISTOGRAM_EDGES, Element, Mismatch

_MOST_ELEMENTS = 8


def comparable(expected: Any, actual: Tensor) -> Tensor:
    """PyTorch's output as ONNX would hold it. A Python scalar has no dtype or shape of its own."""
    if isinstance(expected, Tensor):
        return tensors.as_real(expected)
    scalar = torch.tensor(expected, dtype=torch.float64 if isinstance(expected, float) else None)
    if scalar.is_floating_point() and actual.is_floating_point():
        scalar = scalar.to(actual.dtype)
    return scalar.reshape(actual.shape) if actual.numel() == 1 else scalar


def align(expected: Sequence[Any], actual: Sequence[Tensor]) -> list[Tensor] | Differs:
    """The expected outputs in comparable form, or how their number, shapes or dtypes differ."""
    if len(actual) != len(expected):
        text = f"{len(actual)} instead of {len(expected)}"
        return Differs(rules.WRONG_SHAPE, "gives a wrong number of outputs", text, output=0)
    aligned = list(map(comparable, expected, actual))
    for index, (got, want) in enumerate(zip(actual, aligned, strict=True)):
        text = f"output {index} is {tensors.info(got)} instead of {tensors.info(want)}"
        if got.shape != want.shape:
            return Differs(rules.WRONG_SHAPE, "gives a wrong shape", text, output=index)
        if got.dtype != want.dtype:
            return Differs(rules.WRONG_DTYPE, "gives a wrong dtype", text, output=index)
    return aligned


def widen(tensor: Tensor) -> Tensor:
    """In a float dtype that torch can compute with, and that holds the values exactly."""
    if not tensor.is_floating_point():
        return tensor.double()
    return tensor if tensor.element_size() >= 4 else tensor.float()


def distance(actual: Tensor, expected: Tensor) -> Tensor:
    """Elementwise. Equal infinities, and NaN against NaN, are 0; any other NaN is infinite."""
    if not expected.is_floating_point():
        # Large integers may differ by less than float64 can tell.
        return (actual.double() - expected.double()).abs().clamp(min=1) * (actual != expected)
    actual, expected = widen(actual), widen(expected)
    error = (actual - expected).abs_()
    if math.isfinite(largest(error)):
        return error
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    return error.nan_to_num_(nan=math.inf, posinf=math.inf).masked_fill_(same, 0)


def largest(tensor: Tensor) -> float:
    return float(tensor.max()) if tensor.numel() else 0.0


def magnitudes(tensor: Tensor, dtype: torch.dtype) -> tuple[Tensor, float]:
    """Absolute values, with 0 for what is not finite, and their root mean square.

    Values near the dtype's limit are masks. In the mean they would excuse any error elsewhere.
    """
    sizes = widen(tensor).abs().nan_to_num_(nan=0, posinf=0)
    limit = (
        torch.finfo(dtype).max * limits.MASK_SHARE_OF_MAX if dtype.is_floating_point else math.inf
    )
    typical, top = sizes, largest(sizes)
    if top >= limit:
        typical = sizes.masked_fill(sizes >= limit, 0)
        top = largest(typical)
    if top == 0:
        return sizes, 0.0
    # Scaled, so that the squares neither overflow nor vanish.
    norm = typical.norm() if 1e-12 < top < 1e12 else (typical.double() / top).norm() * top
    return sizes, float(norm) / math.sqrt(sizes.numel())


def wrong_values(
    output: int,
    actual: Tensor,
    expected: Tensor,
    error: Tensor,
    allowed: Tensor | float,
    criterion: str,
    *,
    slight: bool = False,
) -> Match | Differs:
    """The difference, if any element's error is above what it is allowed."""
    wrong = error > allowed
    if not wrong.any():
        return MATCH
    allowed = torch.as_tensor(allowed).expand(error.shape)
    excess = (error / allowed).nan_to_num_(nan=0, posinf=math.inf).flatten()
    count = int(wrong.sum())
    # Among elements that were allowed nothing, the largest error is the worst.
    order = excess if math.isfinite(largest(excess)) else (error * wrong).nan_to_num(0).flatten()
    positions = order.topk(min(count, _MOST_ELEMENTS)).indices
    indices = [tuple(map(int, torch.unravel_index(at, error.shape))) for at in positions]
    bins = torch.bucketize(excess, torch.tensor(HISTOGRAM_EDGES, dtype=excess.dtype))
    mismatch = Mismatch(
        output=output,
        count=count,
        total=error.numel(),
        max_error=number(largest(error)),
        excess=number(largest(excess)),
        criterion=criterion,
        elements=tuple(
            Element(at, _number(actual[at]), _number(expected[at]), number(float(allowed[at])))
            for at in indices
        ),
        histogram=tuple(bins.bincount(minlength=len(HISTOGRAM_EDGES) + 1).tolist()),
    )
    return Differs(rules.WRONG_VALUES, "gives wrong values", "", "", output, mismatch, slight)


def outside_tolerance(
    output: int, actual: Tensor, expected: Tensor, tolerance: tuple[float, float]
) -> Match | Differs:
    rtol, atol = tolerance
    allowed = atol + rtol * magnitudes(expected, expected.dtype)[0]
    criterion = f"rtol={rtol:g}, atol={atol:g}"
    return wrong_values(output, actual, expected, distance(actual, expected), allowed, criterion)


def _number(element: Tensor) -> Number:
    if element.dtype == torch.float32:
        # The shortest decimal that is this float32, rather than 17 digits of it.
        return number(float(str(element.numpy())))
    return number(element.item())
