"""Runs of a model in which only rounding, ties and stale memory change."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from opcheck.exporter.private import TorchDispatchMode, pytree
from opcheck.fx import tensors
from opcheck.fx.call import Call
from opcheck.fx.graph import Evaluate, Site, eager, run_call
from opcheck.judge import float64, limits, op_traits
from opcheck.judge.compare import comparable, distance, magnitudes, widen

DISTURBED_RUNS = limits.DISTURBED_RUNS


def graph_noise(
    run: Callable[[Evaluate], Sequence[Any]],
    expected: Sequence[Any],
    computed_in: torch.dtype | None = None,
) -> Iterator[list[Tensor]]:
    """The expected outputs, moved as rounding moves a graph's. The graph itself may be wrong."""
    try:
        calm = run(eager)
    except Exception:
        return
    disturbed: list[Evaluate] = [Disturbance(n, computed_in) for n in range(DISTURBED_RUNS)]
    for evaluate in (float64.evaluate_in_double, *disturbed):
        try:
            outputs = run(evaluate)
        except Exception:  # An op has no double kernel, or a nudge left its domain.
            continue
        if len(outputs) == len(calm) == len(expected):
            yield list(map(_moved, expected, calm, outputs))


def _moved(expected: Tensor, calm: Tensor, disturbed: Tensor) -> Tensor:
    expected = comparable(expected, torch.zeros(()))
    calm, disturbed = comparable(calm, expected), comparable(disturbed, expected)
    if not expected.shape == calm.shape == disturbed.shape:
        return disturbed if calm.shape == expected.shape else expected
    if not expected.is_floating_point():
        # A choice that flips is no excuse unless the expected value is one of its two sides.
        calm, disturbed = calm.to(expected.dtype), disturbed.to(expected.dtype)
        return torch.where(calm == expected, disturbed, calm.where(disturbed == expected, expected))
    expected = widen(expected)
    calm, disturbed = calm.to(expected.dtype), disturbed.to(expected.dtype)
    shifted = expected + (disturbed - calm).nan_to_num_(nan=0, posinf=0, neginf=0)
    # Where float64 mends a wrong graph, the movement is the fault itself.
    nearer = distance(disturbed, expected) < distance(shifted, expected)
    return torch.where(nearer | (distance(calm, expected) == 0), disturbed, shifted)


class Disturbance:
    """Rounds each op in another way. Runs come in pairs: what one push leaves, its opposite flips.

    Call it on a graph's sites, or enter ``eagerly()`` round a module.
    """

    def __init__(self, number: int, computed_in: torch.dtype | None = None) -> None:
        """``computed_in`` is a narrow type that the runtime uses in place of float32."""
        self._generator = torch.Generator().manual_seed(number // 2)
        self._direction = -1 if number % 2 else 1
        self._least_eps = torch.finfo(computed_in).eps if computed_in else 0.0

    def __call__(self, site: Site, values: list[Any]) -> Any:
        call = site.call
        if call.family in ("aten.topk", "aten.sort") and not call.named().get("stable"):
            return self._break_ties(call, values)
        if op_traits.is_uninitialised(call):
            return torch.full_like(run_call(call, values), 50 + 50 * self._direction)
        return self.apply(call.family, values, lambda inputs: run_call(call, inputs, self))

    def eagerly(self) -> contextlib.AbstractContextManager[Any]:
        return _Disturbed(self)

    def apply(self, family: str, values: Sequence[Any], run: Callable[[list[Any]], Any]) -> Any:
        if not values or not op_traits.rounds(family):
            return run(list(values))
        first, *others = values
        is_free = op_traits.rounds_freely(family)
        if is_free and _is_fractional(first):
            first = self._nudged(first, limits.FREE_EPS * _wide_eps(first) * widen(first).abs())
        if op_traits.is_foldable(family) and _is_narrow(first):
            # The merged weights are rounded again, so their error does not shrink with the sum.
            eps = torch.finfo(first.dtype).eps
            first = self._nudged(first, eps * _channel_rms(first))
            others = [self._nudged(x, eps * widen(x).abs()) if _is_narrow(x) else x for x in others]
        output = run([first, *others])

        def rounded(result: Any) -> Any:
            if not _is_fractional(result):
                return result
            sizes = magnitudes(result, result.dtype)[0]
            reach = sizes * max(torch.finfo(result.dtype).eps, self._least_eps)
            if op_traits.is_plain_sum(family):
                terms = run([v.abs() if tensors.is_inexact(v) else v for v in values])
                reach += _wide_eps(result) * magnitudes(terms, terms.dtype)[0]
            elif op_traits.accumulates(family):
                reach += limits.FREE_EPS * _wide_eps(result) * sizes.mean(-1, keepdim=True)
            elif is_free:
                tail = limits.TAIL_EPS * op_traits.tail_scale(family, first)
                reach += _wide_eps(result) * (limits.FREE_EPS * sizes + tail)
            return self._nudged(result, reach)

        return pytree.tree_map(lambda each: _as_parts(rounded, each), output)

    def _nudged(self, value: Tensor, reach: Tensor) -> Tensor:
        shares = torch.rand(value.shape, generator=self._generator).mul_(2).sub_(1)
        value = value.cpu()
        moved = (value + reach.cpu() * shares.mul_(self._direction)).to(value.dtype)
        # A mask at the dtype's limit must not become infinite.
        stays = ~(value.abs() < torch.finfo(value.dtype).max * limits.MASK_SHARE_OF_MAX)
        return torch.empty_like(value).copy_(torch.where(stays, value, moved))

    def _break_ties(self, call: Call, values: list[Any]) -> tuple[Tensor, Tensor]:
        """Let the first of equal elements win, or the last."""
        arguments = call.named(values)
        source, dim = arguments["self"], arguments["dim"]
        descending = arguments.get("largest", arguments.get("descending"))
        source = source if self._direction > 0 else source.flip(dim)
        ordered, indices = source.sort(dim=dim, descending=descending, stable=True)
        if self._direction < 0:
            indices = source.shape[dim] - 1 - indices
        count = arguments.get("k", source.shape[dim])
        chosen = ordered.narrow(dim, 0, count), indices.narrow(dim, 0, count)
        if arguments.get("sorted") is False:
            # Any order is right, so each place may hold the best of them or the worst.
            end = chosen[0].shape[dim] - 1 if self._direction < 0 else 0
            best, at = (each.narrow(dim, end, 1).expand_as(each).clone() for each in chosen)
            return best, at
        return chosen


class _Disturbed(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, disturbance: Disturbance) -> None:
        super().__init__()
        self._disturbance = disturbance

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        schema = getattr(func, "_schema", None)
        if schema is None or schema.is_mutable or func.is_view:
            return func(*args, **(kwargs or {}))
        family = str(func.overloadpacket)
        return self._disturbance.apply(family, args, lambda inputs: func(*inputs, **(kwargs or {})))


def _as_parts(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, Tensor) and value.is_complex():
        return torch.view_as_complex(change(tensors.as_real(value).contiguous()))
    return change(value)


def _is_fractional(value: Any) -> bool:
    """A tensor of whole numbers is a mask or a count, which every runtime gets exactly."""
    if not (isinstance(value, Tensor) and value.is_floating_point() and value.element_size() > 1):
        return False
    exact = 1 / torch.finfo(value.dtype).eps
    rounded = (value != value.round()) | ((value.abs() > exact) & value.isfinite())
    return bool(rounded.any())


def _is_narrow(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in tensors.HALVES


def _channel_rms(value: Tensor) -> Tensor:
    axes = [axis for axis in range(value.dim()) if axis != 1]
    return magnitudes(value, value.dtype)[0].square().mean(axes, keepdim=True).sqrt_()


def _wide_eps(value: Tensor) -> float:
    return torch.finfo(torch.promote_types(value.dtype, torch.float32)).eps
