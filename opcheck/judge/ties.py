"""Ops that have several right answers where elements are equal."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from opcheck.fx.call import Call
from opcheck.judge.compare import distance
from opcheck.judge.excuses import Excuse

_POOLS = [f"aten.max_pool{rank}d_with_indices" for rank in (1, 2, 3)]


def settle_ties(
    call: Call, values: Sequence[Any], actual: Sequence[Tensor], output: Any
) -> Sequence[Tensor]:
    """The runtime's outputs, with PyTorch's in place of those that are another right answer."""
    pooling = call.family in _POOLS
    if call.used is None or not (pooling or call.family in ("aten.topk", "aten.sort")):
        return actual
    arguments = call.named(values)
    source = arguments["self"]
    if arguments.get("stable") or source.ndim == 0:
        return actual
    dim = -int(call.family[len("aten.max_pool")]) if pooling else arguments["dim"]

    def is_right(picked: Tensor) -> bool:
        wanted = output[0]
        if arguments.get("sorted") is False:
            picked, wanted = picked.sort(dim).values, wanted.sort(dim).values
        return not distance(picked, wanted).any()

    def points_right(indices: Tensor) -> bool:
        flat, at = (source.flatten(dim), indices.flatten(dim)) if pooling else (source, indices)
        axis = -1 if pooling else dim
        if ((at < 0) | (at >= flat.shape[axis])).any():
            return False
        distinct = pooling or bool(at.sort(axis).values.diff(dim=axis).all())
        return distinct and is_right(flat.gather(axis, at).reshape(indices.shape))

    settled = [
        output[position] if (points_right if position else is_right)(got) else got
        for position, got in zip(call.used, actual, strict=True)
    ]
    if any(distance(ours, got).any() for ours, got in zip(settled, actual, strict=True)):
        Excuse.TIE.use()
    return settled
