"""A model that is called again and again: how each call's inputs follow from the call before."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from opcheck.fx import tensors
from opcheck.judge.case import Inputs, Outputs

Place = tuple[int, int]
"""An input's position, and one of its axes."""


class Step(NamedTuple):
    """One call of the reference."""

    inputs: Inputs
    outputs: Outputs


class Carried(NamedTuple):
    """Among a step's inputs, it stands for this output of the step before."""

    output: int


@dataclass(frozen=True)
class Loop:
    """The part that each input plays. All numbers are positions among the reference's."""

    example: Inputs
    dynamic: Mapping[Place, range]
    links: Mapping[int, int] = field(default_factory=dict)
    """For each output that is state, the input that it feeds."""
    is_hidden: bool = False
    """Whether the reference keeps state inside, which the file takes in and gives out."""
    data: int | None = None
    """What is new in each call: tokens, a frame, a chunk."""
    axis: int | None = None
    """The data's axis of time, where that is known."""
    past: Place | None = None
    """A state that grows, and the axis along which it does."""
    masks: tuple[int, ...] = ()
    """Those that cover the past and the new data together."""
    positions: tuple[int, ...] = ()
    logits: int | None = None
    """The output that scores the next token, in a language model."""

    def length(self, inputs: Inputs) -> int:
        return 1 if self.data is None or self.axis is None else inputs[self.data].shape[self.axis]

    def seen(self, inputs: Inputs) -> int:
        return inputs[self.past[0]].shape[self.past[1]] if self.past else 0

    def allows(self, length: int) -> bool:
        """Whether one call may bring so much data."""
        sizes = self.dynamic.get((self.data, self.axis), ())  # type: ignore[arg-type]
        return length == self.length(self.example) or length in sizes

    def fits(self, inputs: Inputs) -> bool:
        return len(inputs) == len(self.example) and all(
            got.ndim == known.ndim
            and all(
                size == usual or size in self.dynamic.get((at, axis), ())
                for axis, (size, usual) in enumerate(zip(got.shape, known.shape, strict=True))
            )
            for at, (got, known) in enumerate(zip(inputs, self.example, strict=True))
            if isinstance(known, Tensor)
        )

    def with_data(self, inputs: Inputs, data: Tensor | None, padding: Tensor | None) -> Inputs:
        """Masks and positions made to fit the state and the data.

        A first call has ``padding``: False where there is some. In a later one, they go on from
        those that ``inputs`` hold.
        """
        made, old = list(inputs), self.length(inputs)
        if self.data is not None:
            made[self.data] = data
        new = self.length(made)
        total = self.seen(made) + new
        for at in self._alongside:
            made[at] = inputs[at][:, -1:].expand(-1, new).clone()
        for at in self.masks:
            mask = inputs[at]
            if mask.ndim > 2:
                made[at] = _causal(self.example[at], len(mask), new, total)
            else:
                before = mask if padding is None else padding.to(mask.dtype)
                grown = torch.cat([before, mask.new_ones(len(mask), total * (padding is None))], 1)
                made[at] = grown[:, : before.shape[1] + new][:, -total:].clone()
        for at in self.positions:
            value = inputs[at]
            if not self._is_per_token(at):
                made[at] = value + old if padding is None else torch.zeros_like(value)
            elif padding is None:
                made[at] = value[..., -1:] + torch.arange(1, new + 1).to(value)
            else:
                counted = (padding.cumsum(1) - 1).clamp(min=0).to(value)
                rows = counted if value.shape[-2:-1] == padding.shape[:1] else counted[0]
                made[at] = rows.expand(*value.shape[:-1], new).clone()
        return made

    @property
    def _alongside(self) -> list[int]:
        """Further inputs with a value for each new token, such as its type."""
        data = None if self.data is None else self.example[self.data]
        known = {self.data, *self.links.values(), *self.masks, *self.positions}
        return [
            at
            for at, value in enumerate(self.example)
            if at not in known and (at, 1) in self.dynamic and self.axis == 1 and data is not None
            if tensors.is_integer(data) and value.shape == data.shape and value.shape[1] > 1
        ]

    def _is_per_token(self, at: int) -> bool:
        value, new = self.example[at], self.length(self.example)
        is_last = self.axis is not None and value.shape[-1:] == (new,)
        return is_last and (value.ndim > 1 or (new > 1 and bool((value.diff() == 1).all())))


@dataclass(frozen=True)
class Course:
    """One run of several calls. It can be sent to another process."""

    loop: Loop
    first: Inputs
    count: int
    trigger: str = ""
    """What sets it apart from the plain run, in words."""
    start: int = 0
    """The number of its first step. It is 1 where another file makes the first call."""
    seed: int = 0
    is_gentle: bool = False
    """Whether the data must stay like the example's, as a narrow file needs."""
    own: Mapping[int, Tensor] = field(default_factory=dict)
    """What other files gave the model for inputs of its first call."""

    def followed(
        self, run: Callable[[Inputs], Outputs | None], inputs: Inputs, number: int, room: float
    ) -> tuple[list[Step], Inputs | None]:
        """As many steps as fit in ``room`` bytes, and the inputs of the next, if there is one."""
        steps: list[Step] = []
        following: Inputs | None = inputs
        while following is not None and (room > 0 or self.loop.is_hidden):
            outputs = run(following) if self.loop.fits(following) else None
            if outputs is None or not _is_sound(outputs, self.loop.links):
                return steps, None
            steps.append(step := Step(following, outputs))
            room -= tensors.byte_size(outputs)
            following = self.after(step, number + len(steps))
        return steps, following

    def after(self, step: Step, number: int) -> Inputs | None:
        """The inputs of the step with this number."""
        loop, inputs = self.loop, list(step.inputs)
        for output, at in loop.links.items():
            inputs[at] = step.outputs[output].to(inputs[at].dtype)
        # A cache of a fixed size is full, though a slice past its end may not raise.
        is_full = loop.positions and not loop.is_hidden
        is_full = is_full and all(inputs[at].equal(step.inputs[at]) for at in loop.links.values())
        if number >= self.count or is_full:
            return None
        generator = torch.Generator().manual_seed((self.seed * 1000003 + number) % 2**63)
        return loop.with_data(inputs, self._data(step, generator), None)

    def _data(self, step: Step, generator: torch.Generator) -> Tensor | None:
        loop = self.loop
        if loop.data is None:
            return None
        last, example = step.inputs[loop.data], loop.example[loop.data]
        shape = [len(last), *example.shape[1:]] if example.ndim and loop.axis else [*last.shape]
        if not tensors.is_integer(example):
            return drawn_like(example, shape, generator, self.is_gentle)
        if loop.axis is not None and loop.allows(1):
            shape[loop.axis] = 1
        if loop.logits is not None and len(last) == torch.Size(shape).numel():
            scores = last_scores(step.outputs[loop.logits]).float()
            # A greedy text may repeat one token for ever, so the further runs draw theirs.
            if self.trigger:
                scores = scores - torch.empty_like(scores).exponential_(generator=generator).log()
            return scores.argmax(-1).reshape(shape).to(last.dtype)
        return drawn_like(example, shape, generator, self.is_gentle)


def drawn_like(
    example: Tensor, shape: list[int], generator: torch.Generator, gentle: bool
) -> Tensor:
    """Other data in the example's range."""
    example = example.detach().cpu()
    if tensors.is_integer(example):
        low, high = int(example.min()), int(example.max())
        low = min(low, 0) if low == high else low
        return torch.randint(low, high + 1, shape, generator=generator).to(example.dtype)
    if not (gentle or example.any()):
        return torch.randn(shape, generator=generator).to(example.dtype)
    if gentle:
        picked = example[torch.meshgrid(*map(_cycled, shape, example.shape), indexing="ij")]
    else:
        picked = example.flatten()[torch.randint(example.numel(), shape, generator=generator)]
    return (picked * (1 - torch.rand(shape, generator=generator) / 4)).to(example.dtype)


def last_scores(logits: Tensor) -> Tensor:
    """For each row, those of the token that comes next."""
    return logits[:, -1] if logits.ndim == 3 else logits


def resolved(inputs: Inputs, before: Outputs) -> Inputs:
    return [before[each.output] if isinstance(each, Carried) else each for each in inputs]


def _cycled(size: int, length: int) -> Tensor:
    return torch.arange(size) % length


def _causal(example: Tensor, batch: int, new: int, total: int) -> Tensor:
    """With the example's values for what may be seen, and for the future."""
    seen, hidden = example[..., -1, -1].flatten()[0], example[..., 0, -1].flatten()[0]
    rows = new if example.shape[-2] > 1 else 1
    is_seen = torch.arange(total) <= torch.arange(total - rows, total)[:, None]
    return torch.where(is_seen, seen, hidden).expand(batch, *example.shape[1:-2], -1, -1).clone()


def _is_sound(outputs: Outputs, links: Mapping[int, int]) -> bool:
    """Else the model is not made for these inputs. Minus infinity may be a mask."""
    floats = (each for each in tensors.tensors_in(outputs) if each.is_floating_point())
    answers = tensors.tensors_in([each for at, each in enumerate(outputs) if at not in links])
    is_finite = all(not each.numel() or each.max() < torch.inf for each in floats)
    return is_finite and (not answers or any(each.numel() for each in answers))
