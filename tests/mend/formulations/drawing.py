"""Calls whose tensors are drawn anew for each seed: their sizes, and their values."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

# Sizes by name, which are dynamic in an export. A batch, `b`, may be empty, and so may `e`.
SIZES = {"b": (0, 3), "e": (0, 20), "n": (1, 40), "m": (1, 6), "h": (5, 13), "w": (5, 13)}
SIZES["l"] = (60, 5000)
SPECIAL = [math.nan, math.inf, -math.inf, 0.0, 1.0, -1.0, 1e-30, 1e30, -30.0, 100.0, 0.1, -1e-6]
FINITE = [0.0, 1.0, -1.0, 0.5, 2.0]


class T:
    """A tensor to draw. Integers lie below `high`, which may name a size."""

    def __init__(self, *shape, dtype=torch.float32, low=-9, high=10, special=SPECIAL, then=None):
        self.shape, self.dtype, self.low, self.high = shape, dtype, low, high
        self.special, self.then = special, then

    def draw(self, sizes, flavour):
        shape = [sizes.get(size, size) for size in self.shape]
        if self.dtype == torch.bool:
            x = torch.rand(shape) < (0.5, 0.1, 0.9)[flavour]
        elif self.dtype.is_floating_point:
            x = torch.randn(shape, dtype=torch.float64) * 3
            x = x.round() + 0.0 if flavour == 1 else x  # Ties.
            x = self._seasoned(x, flavour).to(self.dtype)
        else:
            x = torch.randint(self.low, sizes.get(self.high, self.high), shape, dtype=self.dtype)
            x = x if self.special is SPECIAL else self._seasoned(x, flavour)
        return self.then(x) if self.then else x

    def _seasoned(self, x, flavour):
        if flavour != 2:
            return x
        special = torch.tensor(self.special, dtype=x.dtype)
        return torch.where(
            torch.rand(x.shape) < 0.3, special[torch.randint(len(special), x.shape)], x
        )


def ints(*shape, dtype=torch.int64, **more):
    return T(*shape, dtype=dtype, **more)


def index(*shape, below, **more):
    return ints(*shape, low=0, high=below, **more)


def mask(*shape, **more):
    return T(*shape, dtype=torch.bool, **more)


def finite(*shape, **more):
    return T(*shape, special=FINITE, **more)


def double(*shape, **more):
    return T(*shape, dtype=torch.float64, **more)


@dataclass
class Case:
    op: torch._ops.OpOverload
    args: tuple
    kwargs: dict
    compared: Callable | None
    """Picks what PyTorch promises out of the result, where that is not all of it."""

    @property
    def tensors(self):
        return [leaf for leaf in tree_leaves((self.args, self.kwargs)) if isinstance(leaf, T)]

    def draw(self, seed):
        """Seed 0 gives sizes that an export leaves dynamic, and seed 1 the smallest."""
        chance = random.Random(seed)
        sizes = {name: chance.randint(*span) for name, span in SIZES.items()}
        if seed < 2:
            sizes = {name: span[1 - seed] for name, span in SIZES.items()}
        torch.manual_seed(seed)
        return [tensor.draw(sizes, seed % 3) for tensor in self.tensors]

    def call(self, function, tensors):
        supply = iter(tensors)
        args, kwargs = tree_map_only(T, lambda _: next(supply), (self.args, self.kwargs))
        result = function(*args, **kwargs)
        return tree_leaves(self.compared(result) if self.compared else result)

    def __str__(self):
        return self.op.name().replace("aten::", "").replace("::", ".")


def find_op(name):
    """None if this torch lacks it."""
    namespace, _, rest = name.rpartition("::")
    packet, _, overload = rest.partition(".")
    packet = getattr(getattr(torch.ops, namespace or "aten"), packet, None)
    return getattr(packet, overload or "default", None)


def cases(names, *args, compared=None, **kwargs):
    ops = (find_op(name) for name in names.split())
    return [Case(op, args, kwargs, compared) for op in ops if op is not None]
