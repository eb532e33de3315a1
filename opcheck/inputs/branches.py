"""Inputs that take a model another way than the example: a flag, a mode, a threshold, an expert."""

import itertools
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from opcheck.fx import tensors
from opcheck.judge import limits
from opcheck.judge.case import Inputs
from opcheck.judge.padding import is_padding_mask
from opcheck.models import decisions
from opcheck.models.decisions import Decide, Decisions, Place
from opcheck.models.module_runs import Conditions, ModuleRunner

Change = Callable[[Tensor], Tensor]
Clock = Callable[[], float]

_LARGEST_SETTING = 4
_ALWAYS_TRIED = 8
_PUSHES = 12


@dataclass
class Ways:
    """What a search found."""

    inputs: list[Inputs] = field(default_factory=list)
    one_sided: list[Hashable] = field(default_factory=list)
    """The lines or nodes of the branches that always went the same way."""


def ways_of_module(runner: ModuleRunner, conditions: Conditions, *how: Any) -> Ways:
    return find_ways(decisions.of_module(runner, conditions), runner.example, *how)


def find_ways(
    decide: Decide,
    example: Inputs,
    seed: int,
    only_settings: bool,
    clock: Clock = time.process_time,
) -> Ways:
    """With ``only_settings``, inputs of more than a few elements stay as they are.

    Where another process decides, this one's CPU time is no ``clock`` for it.
    """
    first = decide(example)
    if first is None or not first.made:
        return Ways()
    torch.default_generator.manual_seed(seed % 2**63)
    search = _BranchSearch(decide, first, only_settings, clock)
    # What is found is varied in turn, since one branch may lie inside another.
    for start in itertools.chain([example], search.found):
        for inputs in itertools.chain(search.varied(start), search.pushed(start)):
            if search.is_over():
                return search.ways()
            search.consider(inputs)
    return search.ways()


class _BranchSearch:
    def __init__(self, decide: Decide, first: Decisions, only_settings: bool, clock: Clock) -> None:
        self._decide, self._only_settings, self._clock = decide, only_settings, clock
        self._seen: dict[tuple[Place, int], set[bool | float]] = defaultdict(set)
        self._integers: set[int] = set()
        self._runs, self._deadline = 0, clock() + limits.BRANCH_SECONDS
        self.found: list[Inputs] = []
        self._is_new(first)

    def ways(self) -> Ways:
        sides: dict[Place, set[bool | float]] = defaultdict(set)
        for (place, _), seen in self._seen.items():
            sides[place] |= seen
        return Ways(self.found, [at for (at, _), seen in sides.items() if _is_one_sided(seen)])

    def is_over(self) -> bool:
        is_late = self._runs > _ALWAYS_TRIED and self._clock() > self._deadline
        is_open = any(map(_wants_more, self._seen.values()))
        return (
            is_late
            or not is_open
            or len(self.found) == limits.BRANCH_CASES
            or self._runs > limits.BRANCH_RUNS
        )

    def consider(self, inputs: Inputs) -> None:
        self._runs += 1
        if (made := self._decide(inputs)) and self._is_new(made):
            self.found.append(inputs)

    def varied(self, start: Inputs) -> Iterator[Inputs]:
        """Each setting alone, then all data together, then each alone, and masks last."""
        given = [at for at, value in enumerate(start) if torch.is_tensor(value) and value.numel()]
        settings = [at for at in given if start[at].numel() <= _LARGEST_SETTING]
        for at in settings:
            yield from (_with(start, {at: value}) for value in self._settings_like(start[at]))
        data = [] if self._only_settings else [at for at in given if at not in settings]
        masks = [at for at in data if is_padding_mask(start[at])]
        rest = [at for at in data if at not in masks]
        for group in [rest, *([at] for at in rest[: 4 * (len(rest) > 1)] + masks)]:
            for changes in _CHANGES if group else ():
                yield _with(start, {at: changes[_kind(start[at])](start[at]) for at in group})
        for at, number in itertools.product(
            filter(lambda at: _kind(start[at]) == 1, data), sorted(self._integers)
        ):
            last = start[at].clone()
            last[..., -1] = number
            yield from (_with(start, {at: each}) for each in (last, torch.full_like(last, number)))

    def pushed(self, start: Inputs) -> Iterator[Inputs]:
        """Along the gradient of each comparison, until all of it comes out one way or the other."""
        free = [
            at
            for at, value in enumerate(start)
            if torch.is_tensor(value) and value.is_floating_point()
        ]
        if self._only_settings or not free:
            return

        def margins(values: dict[int, Tensor]) -> list[Tensor]:
            made = self._decide(_with(start, {at: v.requires_grad_() for at, v in values.items()}))
            return made.margins if made else []

        count = len(margins({at: start[at].detach().clone() for at in free}))
        for number, direction in itertools.product(reversed(range(count)), (1, -1)):
            values = {at: start[at].detach().clone() for at in free}
            for push in range(_PUSHES):
                if len(found := margins(values)) <= number or (direction * found[number] > 0).all():
                    break
                with torch.enable_grad():
                    aim = (direction * found[number]).clamp(max=0).sum()
                slopes = torch.autograd.grad(aim, list(values.values()), materialize_grads=True)
                values = {
                    at: value.detach() + slope.nan_to_num().sign() * _step(start[at]) * 2**push
                    for (at, value), slope in zip(values.items(), slopes, strict=True)
                }
                yield _with(start, {at: value.clone() for at, value in values.items()})

    def _settings_like(self, value: Tensor) -> Iterator[Tensor]:
        if value.dtype == torch.bool:
            yield ~value
        elif tensors.is_inexact(value):
            yield from (value * 0, -value, value * 0 + 1, value * 0.01, value * 100 + 100)
        else:
            near = (
                n + step for n in sorted(self._integers) for step in (0, 1, -1) if n + step >= 0
            )
            yield from (torch.full_like(value, n) for n in dict.fromkeys([*near, 0, 1, 2, 3]))
            yield value + 1

    def _is_new(self, made: Decisions) -> bool:
        """Another side of a branch, a number beyond those seen so far, or no hits at all."""
        self._integers |= {number for number in made.integers if abs(number) < 2**31}
        is_new, turns = False, Counter[Place]()
        for place, value in made.made:
            # Each turn of a loop may take a branch of its own, as over experts.
            turns[place] += isinstance(value, bool)
            seen = self._seen[place, turns[place]]
            if value not in seen and (_wants_more(seen) or value == 0) and _extends(seen, value):
                seen.add(value)
                is_new = True
        return is_new


def _is_one_sided(seen: set[bool | float]) -> bool:
    return len(seen) == 1 and isinstance(next(iter(seen)), bool)


def _wants_more(seen: set[bool | float]) -> bool:
    """Python may compare a number with anything, so that gets several, and a size gets 0."""
    if all(isinstance(value, bool) for value in seen):
        return len(seen) < 2
    return len(seen) < limits.BRANCH_CASES - 1


def _extends(seen: set[bool | float], value: bool | float) -> bool:
    return not seen or value == 0 or not min(seen) <= value <= max(seen)


def _with(inputs: Inputs, changed: dict[int, Tensor]) -> Inputs:
    return [changed.get(at, value) for at, value in enumerate(inputs)]


def _step(value: Tensor) -> float:
    return (float(value.detach().nan_to_num(0, 0, 0).abs().mean()) or 1.0) / 4


def _kind(value: Tensor) -> int:
    return 0 if tensors.is_inexact(value) else 2 if value.dtype == torch.bool else 1


def _drawn(value: Tensor) -> Tensor:
    """Within the example's range, so as to stay valid."""
    return torch.randint(int(value.min()), int(value.max()) + 1, value.shape).to(value)


def _last_off(value: Tensor) -> Tensor:
    changed = torch.ones_like(value)
    changed[..., -1] = 0
    return changed


def _shifted(value: Tensor) -> Tensor:
    """Each channel by an amount of its own, as from one picture or speaker to the next."""
    axis = int(torch.randint(value.ndim, ())) if value.ndim > 1 else 0
    shifts = torch.randn([size if at == axis else 1 for at, size in enumerate(value.shape)])
    return value / 4 + (shifts * 8 * _step(value)).to(value)


_CHANGES: list[tuple[Change, Change, Change]] = [
    (lambda x: x * 0.5, _drawn, _drawn),
    (torch.neg, lambda x: torch.full_like(x, int(x.max())), torch.ones_like),
    (lambda x: x * 4, lambda x: x - (x > 1).to(x.dtype), _last_off),
    (lambda x: x * 0.01, _drawn, _drawn),
    (lambda x: x * 100, lambda x: x + (x > 1), torch.logical_not),
    (lambda x: x.abs().to(x), lambda x: torch.full_like(x, int(x.min())), _drawn),
    (lambda x: -x.abs().to(x), _drawn, _drawn),
    (torch.zeros_like, _drawn, _drawn),
    (lambda x: x.flatten()[:1].expand(x.numel()).reshape(x.shape).clone(), _drawn, _drawn),
    *[(_shifted, _drawn, _drawn)] * 4,
]
"""For floats, integers and booleans."""
