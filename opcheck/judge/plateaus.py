"""Elements that a ReLU or a clamp holds at one value, which hides how far rounding moves them."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class _Plateau:
    members: Tensor
    farthest: float = 0.0
    most_leavers: int = 0


class Plateaus:
    """Any element at a bound may lie just behind it, so those that leave speak for the others."""

    def __init__(self, expected: Tensor) -> None:
        levels = {0.0, float(expected.min()), float(expected.max())}
        self._plateaus = [_Plateau(expected == level) for level in levels]

    def observe(self, movement: Tensor) -> None:
        """Take in one run that rounds in another way."""
        for plateau in self._plateaus:
            moved = movement[plateau.members]
            if leavers := int(moved.count_nonzero()):
                plateau.farthest = max(plateau.farthest, float(moved.max()))
                plateau.most_leavers = max(plateau.most_leavers, leavers)

    def excused(self, error: Tensor, times: float) -> Tensor:
        """Those that leave about as rarely, and as little, as under rounding."""
        excused = torch.zeros_like(error, dtype=torch.bool)
        for plateau in self._plateaus:
            is_held = 2 * plateau.most_leavers < int(plateau.members.sum())
            leavers = plateau.members & (error > 0)
            if is_held and int(leavers.sum()) <= times * plateau.most_leavers:
                excused |= leavers & (error <= times * plateau.farthest)
        return excused
