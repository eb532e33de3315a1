"""How far a whole graph's outputs move when only rounding, ties and stale memory change."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from opcheck.fx import tensors
from opcheck.fx.call import Call
from opcheck.fx.graph import Evaluate, Site, eager, run_call
from opcheck.judge import op_traits
from opcheck.judge.compare import comparable, distance

_NUDGE_ULPS = {8: 8, 4: 8, 2: 1}
_PAIRS = 2


def rounding_noise(run: Callable[[Evaluate], Sequence[Any]]) -> Iterator[list[Tensor]]:
    """For each of a few disturbed runs, how far every output element moved."""
    try:
        calm = run(eager)
    except Exception:
        return
    for seed in range(_PAIRS):
        # A near-tie that one push does not flip, the opposite push does.
        for direction in (1, -1):
            try:
                disturbed = run(_Disturbance(seed, direction))
            except Exception:
                continue
            yield from movement(disturbed, calm)


def movement(outputs: Sequence[Any], calm: Sequence[Any]) -> Iterable[list[Tensor]]:
    """One list of elementwise distances, or none if the outputs cannot be compared."""
    moved = []
    for after, before in zip(outputs, calm, strict=False):
        before = comparable(before, torch.zeros(()))
        after = comparable(after, before)
        if after.shape != before.shape:
            moved.append(torch.tensor(torch.inf))
        elif before.is_floating_point():
            # Being pushed out of a function's domain says nothing about finite answers.
            apart = distance(after.double(), before.double()).nan_to_num_(posinf=0)
            # Nor does a mask at the dtype's limit, which is another number in float64.
            at_limit = before.double().abs() >= torch.finfo(before.dtype).max / 4
            moved.append(apart.masked_fill_(at_limit, 0))
        else:
            moved.append(torch.where(after != before, torch.inf, 0.0))
    return [moved] if len(outputs) == len(calm) else []


class _Disturbance:
    def __init__(self, seed: int, direction: int) -> None:
        self._generator = torch.Generator().manual_seed(seed)
        self._direction = direction

    def __call__(self, site: Site, values: list[Any]) -> Any:
        call = site.call
        if call.family in ("aten.topk", "aten.sort") and not call.named().get("stable"):
            return self._break_ties(call, values)
        if op_traits.rounds_freely(call) and values:
            values = [self._nudge(values[0]), *values[1:]]
        output = run_call(call, values, self)
        if op_traits.is_uninitialised(call):
            return torch.full_like(output, 50 + 50 * self._direction)
        if (bound := op_traits.summation_errors(call, values)) is not None:
            signs = torch.randint(2, bound.shape, generator=self._generator) * 2 - 1
            moved = (output + bound * signs * self._direction / 2).to(output.dtype)
            return torch.where(output == output.round(), output, moved)
        return output

    def _nudge(self, value: Any) -> Any:
        if not tensors.is_inexact(value) or value.element_size() == 1:
            return value
        limits = torch.finfo(value.dtype)
        share = self._direction * _NUDGE_ULPS[limits.bits // 8] * limits.eps
        noise = torch.rand(value.shape, generator=self._generator).mul_(2).sub_(1).mul_(share)
        value = value.cpu()
        nudged = (value + value * noise).to(value.dtype)
        # Whole numbers are masks and counts, which every runtime gets exactly.
        return torch.where(value.real == value.real.round(), value, nudged)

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
