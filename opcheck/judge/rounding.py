"""The one model of rounding: runs in which only rounding, ties and stale memory change."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from opcheck.exporter.private import pytree, schema_of
from opcheck.fx import tensors
from opcheck.fx.call import Call
from opcheck.fx.interception import Intercepted, plainly, written_by
from opcheck.judge import limits, op_traits
from opcheck.judge.compare import magnitudes, widen
from opcheck.judge.unrounded import Unrounded

DISTURBED_RUNS = limits.DISTURBED_RUNS

T = TypeVar("T")


def other_roundings(run: Callable[[], T], computed_in: torch.dtype | None = None) -> Iterator[T]:
    """What ``run``, which calls PyTorch, gives under each disturbance."""
    for number in range(DISTURBED_RUNS):
        try:
            with Disturbance(number, computed_in).eagerly():
                outputs = run()
        except Exception:  # A nudge left an op's domain.
            continue
        yield outputs


def first_ops_disturbed() -> contextlib.AbstractContextManager[Any]:
    """A part of the first push, for about the cost of a plain run."""
    disturbance, left = Disturbance(1), limits.NUDGED_OPS

    def evaluate(call: Call) -> Any:
        nonlocal left
        if left <= 0:
            return plainly(call)
        output = disturbance.evaluate(call)
        left -= op_traits.rounds(call.family) and any(map(_is_fractional, tensors.leaves(output)))
        return output

    return Intercepted(evaluate)


class Disturbance:
    """One other way to round every op. Enter ``eagerly()`` round a module or a graph.

    Number 0 rounds nothing, or only as ``computed_in`` does. The others push each result at random,
    and come in pairs: a choice that one push leaves as it was, the opposite push flips.
    """

    def __init__(self, number: int, computed_in: torch.dtype | None = None) -> None:
        """``computed_in`` is a narrow type that the other side uses in place of float32."""
        self._generator = torch.Generator().manual_seed((number - 1) // 2 % 2**32)
        self._direction = number and (1 if number % 2 else -1)
        self._computed_in = computed_in

    def eagerly(self) -> contextlib.AbstractContextManager[Any]:
        return Intercepted(self.evaluate if self._direction or self._computed_in else Unrounded())

    def nudged(self, value: Any, epsilons: float = 1) -> Any:
        """A float tensor, with each element moved by up to this many of its last digits."""
        if not _is_float(value):
            return value
        return self._pushed(value, epsilons * self._eps(value) * widen(value).abs())

    def evaluate(self, call: Call) -> Any:
        if op_traits.is_uninitialised(call):
            return plainly(call).fill_(limits.STALE_MEMORY * (self._direction > 0))
        if not (written := written_by(call)):
            return self._computed(call, call.family)
        # Its arguments are replaced by nudged copies, so the results have to be written back.
        returned = schema_of(call.target).returns
        family = call.family.removesuffix("_")
        if not op_traits.rounds(family) or len(written) != len(returned):
            return plainly(call)
        is_written = {id(each) for each in written}
        apart = call.map_arguments(lambda a: a.clone() if id(a) in is_written else a)
        results = tensors.tensors_in(self._computed(apart, family))
        for target, result in zip(written, results, strict=True):
            (target if target.shape == result.shape else target.resize_(result.shape)).copy_(result)
        return written[0] if len(written) == 1 else tuple(written)

    def _computed(self, call: Call, family: str) -> Any:
        if self._direction and op_traits.may_break_ties(call):
            return self._break_ties(call)
        if not call.args or not op_traits.rounds(family) or op_traits.is_exact_copy(call):
            return pytree.tree_map(self._stored, plainly(call))
        call = call.map_arguments(self._stored)
        first, *others = call.args
        terms = None
        if op_traits.is_plain_sum(family):
            terms = plainly(call.map_arguments(_size))
        if op_traits.rounds_freely(family) and _is_fractional(first):
            first = self._pushed(first, limits.FREE_EPS * _wide_eps(first) * widen(first).abs())
        if op_traits.is_foldable(family) and self._eps(first) > _wide_eps(first):
            # The merged weights are rounded again, so their error does not shrink with the sum.
            first = self._pushed(first, self._eps(first) * _channel_rms(first))
            if not op_traits.is_in_training(call):  # It would write to the copies.
                others = list(map(self.nudged, others))

        def rounded(result: Any) -> Any:
            if not _is_fractional(result):
                return self._stored(result)
            sizes = magnitudes(result, result.dtype)[0]
            reach = self._eps(result) * sizes
            reach += _wide_eps(result) * _freedom(family, first, sizes, terms)
            return self._stored(self._pushed(result, reach))

        output = plainly(replace(call, args=(first, *others)))
        return pytree.tree_map(lambda each: _as_parts(rounded, each), output)

    def _eps(self, value: Tensor) -> float:
        is_narrowed = self._computed_in and value.dtype == torch.float32
        return torch.finfo((is_narrowed and self._computed_in) or value.dtype).eps

    def _stored(self, value: Any) -> Any:
        """As ``computed_in`` holds it. An overflow is a fault, and no rounding."""
        if not (self._computed_in and _is_float(value) and value.dtype == torch.float32):
            return value
        narrow = value.to(self._computed_in).float()
        return narrow.where(narrow.isfinite(), value)

    def _pushed(self, value: Tensor, reach: Tensor) -> Tensor:
        shares = torch.rand(value.shape, generator=self._generator, device="cpu").mul_(2).sub_(1)
        moved = (value + reach * shares.mul_(self._direction).to(value.device)).to(value.dtype)
        # A mask at the dtype's limit must not become infinite.
        stays = ~(value.abs() < torch.finfo(value.dtype).max * limits.MASK_SHARE_OF_MAX)
        return torch.empty_like(value).copy_(torch.where(stays, value, moved))

    def _break_ties(self, call: Call) -> tuple[Tensor, Tensor]:
        """Let the first of equal elements win, or the last."""
        arguments = call.named()
        source, dim = arguments["self"], arguments["dim"]
        descending = arguments.get("largest", arguments.get("descending"))
        source = source if self._direction > 0 else source.flip(dim)
        ordered, indices = source.sort(dim=dim, descending=descending, stable=True)
        if self._direction < 0:
            indices = source.shape[dim] - 1 - indices
        count = arguments.get("k", source.shape[dim])
        chosen = ordered.narrow(dim, 0, count), indices.narrow(dim, 0, count)
        if arguments.get("sorted") is False:
            # Any order is right, but only an order: a sum over the chosen must stay as it is.
            order = torch.randperm(chosen[0].shape[dim], generator=self._generator)
            order = (order if self._direction > 0 else order.flip(0)).to(source.device)
            return chosen[0].index_select(dim, order), chosen[1].index_select(dim, order)
        return chosen


def _freedom(family: str, first: Any, sizes: Tensor, terms: Any) -> Any:
    """In eps of float32, in which narrow floats are computed: what the op's method may add."""
    if terms is not None:
        total = widen(terms.abs()).nan_to_num_(nan=0, posinf=0)
        return total.unsqueeze(-1) if terms.is_complex() else total
    if op_traits.accumulates(family):
        return limits.FREE_EPS * sizes.mean(-1, keepdim=True)
    if op_traits.rounds_freely(family):
        return limits.FREE_EPS * sizes + limits.TAIL_EPS * op_traits.tail_scale(family, first)
    return 0


def _size(value: Any) -> Any:
    return value.abs().to(value.dtype) if tensors.is_inexact(value) else value


def _as_parts(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, Tensor) and value.is_complex():
        return torch.view_as_complex(change(torch.view_as_real(value.resolve_conj()).contiguous()))
    return change(value)


def _is_fractional(value: Any) -> bool:
    """A tensor of whole numbers is a mask or a count, which every runtime gets exactly."""
    if not _is_float(value):
        return False
    exact = 1 / torch.finfo(value.dtype).eps
    rounded = (value != value.round()) | ((value.abs() > exact) & value.isfinite())
    return bool(rounded.any())


def _is_float(value: Any) -> bool:
    if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_nested:
        return False
    return value.is_floating_point() and value.element_size() > 1


def _channel_rms(value: Tensor) -> Tensor:
    axes = [axis for axis in range(value.dim()) if axis != 1]
    return magnitudes(value, value.dtype)[0].square().mean(axes, keepdim=True).sqrt_()


def _wide_eps(value: Tensor) -> float:
    return torch.finfo(torch.promote_types(value.dtype, torch.float32)).eps
