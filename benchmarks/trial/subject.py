"""A model with a description of its inputs, from which any number of them can be drawn."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch.utils._pytree import tree_leaves

from benchmarks.trial import plain

VOCABULARY = 99


@dataclass(frozen=True)
class Input:
    shape: tuple[int | str, ...]
    """A name stands for one of the subject's sizes."""
    draw: Callable = torch.randn


def tokens(*shape, high=VOCABULARY):
    return Input(shape, lambda size: torch.randint(3, high, size))


def padding_mask(*shape):
    def draw(size):
        mask = torch.ones(size, dtype=torch.int64)
        mask[1:, size[1] - size[1] // 4 :] = 0
        return mask

    return Input(shape, draw)


IMAGE = Input(("batch", 3, "height", "width"))


class Flat(torch.nn.Module):
    """Takes tensors by position and returns a tuple of them, as an ONNX file does."""

    def __init__(self, model, call=None):
        super().__init__()
        self.model, self.call = model, call or (lambda model, *inputs: model(*inputs))

    def forward(self, *inputs):
        outputs = tree_leaves(self.call(self.model, *inputs))
        return tuple(each for each in outputs if isinstance(each, torch.Tensor))


@dataclass(frozen=True)
class Subject:
    model: Flat
    inputs: dict[str, Input]
    sizes: dict[str, int]
    """Of the example."""
    fixed: frozenset[str] = frozenset()
    """The sizes that are not dynamic, such as those that the model takes no other value of."""

    def draw(self, seed, **sizes):
        sizes = {**self.sizes, **{k: v for k, v in sizes.items() if k not in self.fixed}}
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            return tuple(
                each.draw([sizes.get(size, size) for size in each.shape])
                for each in self.inputs.values()
            )

    def answer(self, inputs):
        """What eager PyTorch gives, or None if the model rejects the inputs."""
        try:
            with torch.no_grad():
                return self.model(*(each.clone() for each in inputs))
        except Exception:
            return None

    def with_fixed_sizes_found(self):
        others = {name: 2 * size for name, size in self.sizes.items() if name != "batch"}
        fixed = [k for k, size in others.items() if self.answer(self.draw(0, **{k: size})) is None]
        return replace(self, fixed=self.fixed.union(fixed))

    @property
    def dynamic_axes(self):
        free = self.sizes.keys() - self.fixed
        return {
            name: {axis: size for axis, size in enumerate(each.shape) if size in free}
            for name, each in self.inputs.items()
        }

    def target(self):
        shapes = (tuple(self.dynamic_axes.values()),)
        return self.model, self.draw(0), {"dynamic_shapes": shapes, "input_names": [*self.inputs]}

    def settle(self, run):
        return plain.on_other_sizes(self, run)
