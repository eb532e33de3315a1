"""Calls of the user's module. Each function here runs on a copy that is thrown away afterwards."""

import contextlib
import itertools
import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any
from unittest import mock

import numpy as np
import torch

from opcheck.exporter.kernel_cache import forget_recurrent_kernels
from opcheck.exporter.private import pytree
from opcheck.exporter.steps import Arguments
from opcheck.fx import python_draws, source, tensors
from opcheck.fx.module_state import StateMarks, state_marks
from opcheck.fx.same_noise import SameNoise
from opcheck.judge import limits
from opcheck.judge.case import Inputs
from opcheck.judge.outcome import Differs
from opcheck.judge.rounding import Disturbance, first_ops_disturbed
from opcheck.judge.scale import has_faint_channels
from opcheck.models.reference import Answer
from opcheck.results import rules
from opcheck.results.base import Location
from opcheck.support import noise
from opcheck.support.errors import root_cause


class Rejected(Exception):
    """The reference itself raises on these inputs."""

    def __init__(self, text: str, location: Location | None = None) -> None:
        super().__init__(text, location)
        self.text = text
        self.location = location

    @property
    def difference(self) -> Differs:
        return Differs(rules.RUNTIME_ERROR, "raises in PyTorch", "", self.text)


class Conditions(IntEnum):
    """How the module is run. Each is tried if it raises under the one before."""

    FROZEN = 0
    """On the CPU, where TF32 does not blur it, and with no graph kept for a backward pass."""
    WITH_GRADIENTS = 1
    ON_ITS_DEVICE = 2


@dataclass
class FirstCalls:
    """What calling the module again and again on the example shows."""

    outputs: list[Any]
    names: list[str]
    """Of those outputs that are numbers. Empty where there is none."""
    again: list[Any] | None = None
    """A later call's outputs, if they are not the first's. Empty if that call raises."""
    seconds: float = 0.0
    nudged: list[Any] | None = None
    changed: StateMarks = field(default_factory=dict)
    symbolic: dict[str, Location | None] = field(default_factory=dict)
    """The autograd Functions with a ``symbolic`` method that it applied."""


class ModuleRunner:
    """Takes the leaves of the arguments, and gives the leaves of what the module returns."""

    def __init__(self, model: torch.nn.Module, arguments: Arguments, is_ahead: bool = False):
        """``is_ahead`` of the checks, it has time for runs that they may ask for later."""
        self.model, self._is_ahead = model, is_ahead
        self.example, self.structure = pytree.tree_flatten(arguments)

    def arguments(self, inputs: Inputs) -> Arguments:
        arguments: Arguments = pytree.tree_unflatten(inputs, self.structure)
        return arguments

    def run(self, conditions: Conditions, inputs: Sequence[Any], fast_path: bool = False) -> Any:
        return self.apply(conditions, inputs, _leaves_returned, fast_path=fast_path)

    def apply(
        self,
        conditions: Conditions,
        inputs: Sequence[Any],
        function: Callable[..., Any],
        *more: Any,
        fast_path: bool = False,
    ) -> Any:
        """What ``function(model, args, kwargs, *more)`` returns."""
        self._prepare(conditions)
        copies = [_copy(value, conditions) for value in inputs]
        args, kwargs = self.arguments(copies)
        forget_recurrent_kernels()
        # Without gradients, torch's transformer takes a path that zeroes the padded positions.
        slow_path = mock.patch.object(torch.backends.mha, "_is_fastpath_enabled", fast_path)
        with slow_path, mock.patch.object(torch, "cond", _plain_cond):
            try:
                with torch.set_grad_enabled(torch.is_grad_enabled() or conditions > 0):
                    return function(self.model, args, kwargs, *more)
            except MemoryError:
                raise
            except Exception as error:
                raise Rejected(root_cause(error), source.location_of_error(error)) from None

    def run_each(self, conditions: Conditions, sets: Sequence[Inputs]) -> list[Answer]:
        """One call after the other, on the same copy."""
        answers = []
        for inputs in sets:
            start = time.process_time()
            try:
                answers.append(Answer(self.run(conditions, inputs), time.process_time() - start))
            except Rejected as error:
                answers.append(Answer(error.difference))
        return answers

    def run_recipe(self, conditions: Conditions, make: Any, *arguments: Any) -> list[Answer]:
        sets = [case.inputs for case in make(self.example, *arguments)]
        return [
            answer._replace(nudged=self._nudged_ahead(conditions, inputs, answer.outputs))
            for inputs, answer in zip(sets, self.run_each(conditions, sets), strict=True)
        ]

    def first_calls(self, conditions: Conditions) -> FirstCalls:
        self._prepare(conditions)
        before, torch_random = state_marks(self.model), torch.get_rng_state()
        start = time.process_time()
        with _symbolic_functions() as symbolic:
            outputs, names = self.apply(conditions, self.example, _named_leaves)
        calls = FirstCalls(outputs, names, symbolic=symbolic)
        # A counter or a coin may give the first answer many times before it gives another.
        for number in range(limits.REPEATED_CALLS):
            after = state_marks(self.model)
            changed = {name: mark for name, mark in after.items() if before.get(name) != mark}
            calls.changed |= changed
            if number and not (changed and time.process_time() - start < limits.REPEATING_SECONDS):
                break
            torch.set_rng_state(torch_random)
            before, [(again, seconds, _)] = after, self.run_each(conditions, [self.example])
            calls.seconds = seconds
            again = [] if isinstance(again, Differs) else again
            if len(again) != len(calls.outputs) or not all(map(_same, again, calls.outputs)):
                calls.again = again
                break
        if calls.again is None and not calls.changed:
            calls.nudged = self._nudged_ahead(conditions, self.example, outputs)
        return calls

    def in_eval_mode(self, conditions: Conditions) -> Any:
        self.model.eval()
        return self.run(conditions, self.example)

    def without_gradients(self, conditions: Conditions) -> Any:
        with torch.no_grad():
            return self.run(conditions, self.example, fast_path=True)

    def seeded(self, conditions: Conditions, inputs: Sequence[Any], seed: int) -> Any:
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)
        with noise.fresh():
            return self.run(conditions, inputs)

    def with_same_noise(self, conditions: Conditions, function: Any, *arguments: Any) -> Any:
        with SameNoise(), python_draws.as_numbers():
            return function(self, conditions, *arguments)

    def laws(self, conditions: Conditions) -> set[str]:
        with (watching := SameNoise()), python_draws.as_numbers():
            self.run(conditions, self.example)
        return watching.laws

    def disturbed(self, conditions: Conditions, inputs: Inputs, *how: Any) -> Any:
        with Disturbance(*how).eagerly():
            return self.run(conditions, inputs)

    def nudged(self, conditions: Conditions, inputs: Inputs) -> Any:
        with first_ops_disturbed():
            return self.run(conditions, inputs)

    def _nudged_ahead(self, conditions: Conditions, inputs: Inputs, outputs: Any) -> Any:
        if self._is_ahead and any(map(has_faint_channels, tensors.tensors_in(outputs))):
            with contextlib.suppress(Rejected):
                return self.nudged(conditions, inputs)
        return None

    def _prepare(self, conditions: Conditions) -> None:
        for tensor in itertools.chain(self.model.parameters(), self.model.buffers()):
            if tensor.is_cpu and tensor.is_shared():  # A fork does not copy such memory.
                tensor.data = tensor.data.clone()
            if conditions < Conditions.ON_ITS_DEVICE and not tensor.is_cpu:
                tensor.data = tensor.data.cpu()
            if conditions == Conditions.FROZEN and tensor.is_leaf and tensor.requires_grad:
                tensor.requires_grad_(False)


@contextlib.contextmanager
def _symbolic_functions() -> Iterator[dict[str, Location | None]]:
    found: dict[str, Location | None] = {}
    apply = vars(torch.autograd.Function)["apply"]

    def noted(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if hasattr(cls, "symbolic") and cls.__name__ not in found:
            found[cls.__name__] = source.origin_of(None)
        return apply.__get__(None, cls)(*args, **kwargs)

    with mock.patch.object(torch.autograd.Function, "apply", classmethod(noted)):
        yield found


def _plain_cond(pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
    """torch's own compiles both branches at each call, and hides their ops from whoever watches."""
    return (true_fn if pred else false_fn)(*operands)


def _copy(value: Any, conditions: Conditions) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    copy = value.detach().to(value.device if conditions > 1 else "cpu", copy=True)
    return copy.requires_grad_(value.requires_grad and conditions > 0)


def _leaves_returned(model: torch.nn.Module, args: Any, kwargs: Any) -> list[Any]:
    return [_plain(leaf) for leaf in tensors.leaves(model(*args, **kwargs))]


def _named_leaves(model: torch.nn.Module, args: Any, kwargs: Any) -> tuple[list[Any], list[str]]:
    returned, names = model(*args, **kwargs), []
    with contextlib.suppress(ValueError):  # A container may be registered without names.
        found = pytree.tree_flatten_with_path(returned)[0]
        names = [
            path_name(path) for path, leaf in found if isinstance(leaf, torch.Tensor | int | float)
        ]
    leaves = [_plain(leaf) for leaf in tensors.leaves(returned)]
    return leaves, [name if any(map(str.isalpha, name)) else "" for name in names]


def path_name(path: Sequence[Any]) -> str:
    return ".".join(str(part).strip("[].'") for part in path)


def _plain(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return leaf.detach().to("cpu", copy=True)
    return leaf if isinstance(leaf, bool | int | float | str) else None


def _same(one: Any, other: Any) -> bool:
    if not (isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor)):
        return type(one) is type(other) and bool(one == other)
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    return torch.equal(one, other) or bool(((one == other) | (one.isnan() & other.isnan())).all())
