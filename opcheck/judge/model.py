"""Judging the outputs of many ops, where rounding adds up. docs/verdicts.md gives the method."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from opcheck.config.options import Tolerance
from opcheck.fx import tensors
from opcheck.fx.graph import Site
from opcheck.judge.compare import (
    Difference,
    align,
    distance,
    largest,
    magnitudes,
    outside_tolerance,
    wrong_values,
)

_RELATIVE = {torch.float32: 1e-3, torch.float64: 1e-6}
_ABSOLUTE_PER_RELATIVE = 1e-2
_MOST_HALF_EPSILONS = 50
_HALF_EPSILONS_PER_ROOT_NODE = 4
_TIMES_MOVEMENT = 4
_SMALLEST_MASK = 1e3
_MASK_SPREAD = 0.02
# A runtime that the user asked to compute in one of these rounds as a model in it would.
_HINTED = {"f16": torch.float16, "bf16": torch.bfloat16}


class Precision:
    """How much rounding a graph may gather, from its coarsest float type and its length."""

    def __init__(self, sites: Collection[Site], runtime_settings: Mapping[str, str] = {}) -> None:
        # Reading a narrow float, or viewing one, rounds nothing.
        computed = [s.call.output for s in sites if not getattr(s.call.target, "is_view", False)]
        dtypes = {t.dtype.to_real() for t in tensors.tensors_in(computed) if tensors.is_inexact(t)}
        dtypes |= {_HINTED[value] for value in runtime_settings.values() if value in _HINTED}
        # 8-bit floats only store values, and 50 of their eps would allow anything.
        dtypes = {torch.bfloat16 if dtype.itemsize == 1 else dtype for dtype in dtypes}
        coarsest = max(dtypes, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)
        self.by_norm = coarsest not in _RELATIVE
        """16-bit floats round too much for a bound on each element."""
        epsilons = min(_MOST_HALF_EPSILONS, _HALF_EPSILONS_PER_ROOT_NODE * math.sqrt(len(sites)))
        self.relative = _RELATIVE.get(coarsest, epsilons * torch.finfo(coarsest).eps)

    def allowed(self, expected: Tensor, error: Tensor) -> Tensor | float:
        if not expected.is_floating_point():
            return 0.0
        sizes, rms = magnitudes(expected, expected.dtype)
        if (masked := _masked(sizes)) is not None:
            rest = self.allowed(expected.masked_fill(masked, 0), error.masked_fill(masked, 0))
            return torch.where(masked, self.relative * sizes, rest)
        if self.by_norm:
            # An error of this norm may sit in few elements, but none may be non-finite.
            within = float(error.double().norm()) <= self.relative * rms * math.sqrt(error.numel())
            return torch.finfo(error.dtype).max if within else self.relative * (sizes + rms) / 2
        # Less for small outputs, but never less than what a sigmoid's tail is off by.
        absolute = _ABSOLUTE_PER_RELATIVE * min(1.0, max(0.1, 100 * rms))
        return self.relative * (sizes + rms + absolute)

    def __str__(self) -> str:
        if self.by_norm:
            return f"a relative L2 error of {self.relative:.2g}"
        return f"{self.relative:g} * (|expected| + rms)"


class OutputJudge:
    """Holds PyTorch's outputs for one set of inputs, and judges each stage's against them."""

    def __init__(
        self,
        expected: Sequence[Any],
        precision_of: Callable[[int], Precision],
        movements: Callable[[], Iterable[list[Tensor]]],
        *,
        random: Collection[int] = (),
        tolerance: Tolerance | None = None,
    ) -> None:
        self.expected = expected
        self._precision_of = precision_of
        self._movements = movements
        self._random = random
        self._tolerance = tolerance
        self.unstable_share = 0.0
        """Of the last outputs judged: the largest share that passed only by being unstable."""

    @property
    def is_unstable(self) -> bool:
        """Whether so much was excused that the last outputs cannot be called right."""
        return self.unstable_share > 0.5

    @property
    def all_random(self) -> bool:
        return len(self._random) == len(self.expected) > 0

    def judge(self, actual: Sequence[Tensor]) -> Difference | None:
        self.unstable_share = 0.0
        expected = align(self.expected, actual)
        if isinstance(expected, Difference):
            # A size that depends on the data may be as unstable as the data.
            if len(actual) == len(self.expected) and self._has_unstable_size(expected.output):
                self.unstable_share = 1.0
                return None
            return expected
        for index, (got, want) in enumerate(zip(actual, expected, strict=True)):
            if index not in self._random and (difference := self._judge(index, got, want)):
                return difference
        return None

    def judge_eager(self, outputs: Sequence[Any]) -> Difference | None:
        """Judge outputs that PyTorch computed from a graph."""
        return self.judge([tensors.as_real(torch.as_tensor(output)) for output in outputs])

    def _judge(self, index: int, actual: Tensor, expected: Tensor) -> Difference | None:
        if torch.equal(actual, expected):
            return None
        error, precision = distance(actual, expected), self._precision_of(index)
        allowed = precision.allowed(expected, error)
        beyond = error > allowed
        if not beyond.any():
            return None
        if self._tolerance and not outside_tolerance(index, actual, expected, self._tolerance):
            return None

        moves = [moved[index] for moved in self._measured if moved[index].shape == error.shape]
        if moves:
            spread = torch.stack([moved.double() for moved in moves]).amax(0)
            if precision.by_norm and expected.is_floating_point():
                masked = _masked(magnitudes(expected, expected.dtype)[0])
                kept = torch.tensor(True) if masked is None else ~masked
                norms = [float(each.double().where(kept, 0).norm()) for each in (error, *moves)]
                if norms[0] <= _TIMES_MOVEMENT * max(norms[1:]):
                    spread = error.where(kept, spread)
            allowed = allowed + _TIMES_MOVEMENT * spread
        difference = wrong_values(index, actual, expected, error, allowed, str(precision))
        self.unstable_share = max(self.unstable_share, float(beyond.float().mean()))
        return difference

    def _has_unstable_size(self, index: int) -> bool:
        return any(
            moved[index].ndim == 0 and getattr(self.expected[index], "ndim", 0) > 0
            for moved in self._measured
        )

    @cached_property
    def _measured(self) -> list[list[Tensor]]:
        return [moved for moved in self._movements() if len(moved) == len(self.expected)]


def _masked(sizes: Tensor) -> Tensor | None:
    """Elements at one huge value, such as -1e9, far from all others. They would swamp any mean."""
    top = largest(sizes)
    if top < _SMALLEST_MASK:
        return None
    masked = sizes > top * _MASK_SPREAD
    return None if masked.all() or (sizes[masked] < top * (1 - _MASK_SPREAD)).any() else masked
