"""Elements that a ReLU or a clamp holds at one value, which hides how far rounding moves them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from opcheck.judge import limits
from opcheck.judge.compare import largest, widen


@dataclass
class _Plateau:
    members: Tensor
    rim: Tensor
    """The flat positions of the free elements that are nearest to it, and move as it would."""
    farthest: float = 0.0
    most_leavers: int = 0


class Plateaus:
    """Any element at a bound may lie just behind it, so those that leave speak for the others."""

    def __init__(self, expected: Tensor) -> None:
        levels = {0.0, float(expected.min()), float(expected.max())}
        self._plateaus = [_Plateau(expected == level, _rim(expected, level)) for level in levels]

    def observe(self, movement: Tensor) -> None:
        """Take in one run that rounds in another way."""
        for plateau in self._plateaus:
            moved = movement[plateau.members]
            plateau.farthest = max(plateau.farthest, largest(movement.flatten()[plateau.rim]))
            if leavers := int(moved.count_nonzero()):
                plateau.farthest = max(plateau.farthest, float(moved.max()))
                plateau.most_leavers = max(plateau.most_leavers, leavers)

    def excused(self, error: Tensor, times: float) -> Tensor:
        """Those that leave about as rarely, and as little, as under rounding."""
        excused = torch.zeros_like(error, dtype=torch.bool)
        for plateau in self._plateaus:
            count = int(plateau.members.sum())
            is_held = 2 * plateau.most_leavers < count
            # A few runs may move none of a small plateau's elements over its edge.
            usual = max(times * plateau.most_leavers, count >= limits.SMALLEST_PLATEAU)
            leavers = plateau.members & (error > 0)
            if is_held and int(leavers.sum()) <= usual:
                excused |= leavers & (error <= times * plateau.farthest)
        return excused


def _rim(expected: Tensor, level: float) -> Tensor:
    gaps = (widen(expected).flatten() - level).abs().nan_to_num_(nan=0, posinf=0)
    free = gaps.nonzero().flatten()
    return free[gaps[free].topk(min(limits.PLATEAU_RIM, len(free)), largest=False).indices]
