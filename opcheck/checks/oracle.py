"""What is right: the user's module, or an exported program where there is none."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch

from opcheck.exporter.private import pytree
from opcheck.exporter.steps import Arguments, split_arguments
from opcheck.fx import tensors
from opcheck.fx.program import Program
from opcheck.fx.trace import Trace
from opcheck.inputs.other_values import other_values
from opcheck.isolation.forking import isolated
from opcheck.isolation.link import Died
from opcheck.isolation.snapshot import Copies, Pristine, Request
from opcheck.judge.rounding import DISTURBED_RUNS, graph_noise
from opcheck.models.module_runs import Conditions, FirstCalls, ModuleRunner, Rejected
from opcheck.support.errors import InputError, root_cause

Limits = tuple[float, float] | None
"""Seconds and gigabytes, for inputs that nobody chose."""


class Oracle:
    """Takes the leaves of the arguments, and gives the outputs that the file should.

    Every run starts from the same state. It raises ``Rejected`` if the reference does, and
    ``Died`` if that crashes or passes its limits.
    """

    def __init__(self, arguments: Arguments) -> None:
        self.example, self._structure = pytree.tree_flatten(arguments)
        self._keywords = list(arguments[1])

    def run(self, inputs: Sequence[Any], limits: Limits = None) -> list[Any]:
        raise NotImplementedError

    def run_each(self, sets: Sequence[Sequence[Any]], limits: Limits) -> list[list[Any] | None]:
        """None for inputs on which there is no answer."""
        answers: list[list[Any] | None] = [None] * len(sets)
        for index, inputs in enumerate(sets):
            with contextlib.suppress(Rejected, Died, MemoryError):
                answers[index] = self.run(inputs, limits)
        return answers

    def run_example(self) -> list[Any]:
        return self.run(self.example)

    def run_other_values(self, seed: int, gentle: bool, number: int, limits: Limits) -> list[Any]:
        candidates = other_values(self.example, seed, gentle)
        return self.run(next(itertools.islice(candidates, number, None)), limits)

    def draw(self, inputs: Sequence[Any], seed: int) -> list[Any]:
        """A run with other random numbers."""
        raise NotImplementedError

    def noise(self, inputs: Sequence[Any]) -> Iterator[Sequence[Any]]:
        """The outputs of runs that round in other ways."""
        raise NotImplementedError

    def trace(self, inputs: Sequence[Any], empty: Trace) -> Trace:
        raise NotImplementedError

    def arguments(self, inputs: Sequence[Any]) -> Arguments:
        arguments: Arguments = pytree.tree_unflatten(inputs, self._structure)
        return arguments

    def leaves_of(self, input_set: Any) -> list[Any]:
        """One of the user's input sets: like ``args``, or a dict of keywords."""
        listed = isinstance(input_set, tuple | list)
        args, kwargs = split_arguments(input_set if listed else (input_set,))
        ordered = {key: kwargs[key] for key in (*self._keywords, *kwargs) if key in kwargs}
        leaves, structure = pytree.tree_flatten((args, ordered))
        if structure != self._structure:
            example = self.arguments(self.example)
            raise InputError(
                f"it has {len(args)} positional arguments and the keywords {list(kwargs)}, where"
                f" the example has {len(example[0])} and {self._keywords}, or it nests differently"
            )
        return leaves


class ModuleOracle(Oracle):
    """The user's module, run on a fresh copy each time."""

    def __init__(
        self,
        model: torch.nn.Module,
        arguments: Arguments,
        pristine: Pristine | None = None,
        select: Callable[[Sequence[Any]], list[Any]] = tensors.tensors_in,
    ) -> None:
        """``select`` picks the file's outputs from the leaves that the module returns."""
        super().__init__(arguments)
        self.model = model
        self.select = select
        self._pristine = pristine or Copies(ModuleRunner(model, arguments))
        self._conditions = Conditions.FROZEN

    @staticmethod
    def first_requests(seed: int) -> list[Request]:
        """What every check asks for, and a snapshot can work on while the export runs."""
        return [
            (ModuleRunner.first_calls, Conditions.FROZEN),
            (ModuleRunner.on_other_values, Conditions.FROZEN, seed, False, 0),
        ]

    @cached_property
    def first_calls(self) -> FirstCalls:
        """Also finds the conditions under which the module runs."""
        errors = []
        on_cpu = all(
            t.is_cpu for t in (*tensors.tensors_in(self.example), *self.model.parameters())
        )
        for self._conditions in list(Conditions)[: 2 if on_cpu else None]:
            try:
                calls: FirstCalls = self.call(ModuleRunner.first_calls)
            except Rejected as error:
                errors.append(error)
            else:
                return calls
        raise errors[-1]

    def call(self, *request: Any, limits: Limits = None) -> Any:
        """Call a method of ``ModuleRunner``."""
        if limits and self._conditions == Conditions.ON_ITS_DEVICE:
            raise Rejected("a bad made-up index would poison the GPU's context")
        return self._pristine.call(request[0], self._conditions, *request[1:], limits=limits)

    def run(self, inputs: Sequence[Any], limits: Limits = None) -> list[Any]:
        return self.select(self.call(ModuleRunner.run, inputs, limits=limits))

    def run_each(self, sets: Sequence[Sequence[Any]], limits: Limits) -> list[list[Any] | None]:
        """A module that keeps no state can do all of them on one copy."""
        calls = self.first_calls
        if len(sets) > 1 and calls.again is None and not calls.changed:
            with contextlib.suppress(Rejected, Died, MemoryError):
                answers = self.call(ModuleRunner.run_each, sets, limits=limits)
                return [None if each is None else self.select(each) for each in answers]
        return super().run_each(sets, limits)

    def run_example(self) -> list[Any]:
        return self.select(self.first_calls.outputs)

    def run_other_values(self, seed: int, gentle: bool, number: int, limits: Limits) -> list[Any]:
        request = (ModuleRunner.on_other_values, seed, gentle, number)
        return self.select(self.call(*request, limits=limits))

    def draw(self, inputs: Sequence[Any], seed: int) -> list[Any]:
        return self.select(self.call(ModuleRunner.seeded, inputs, seed))

    def noise(self, inputs: Sequence[Any]) -> Iterator[Sequence[Any]]:
        for number in range(DISTURBED_RUNS):
            with contextlib.suppress(Rejected):
                yield self.select(self.call(ModuleRunner.disturbed, inputs, number))

    def trace(self, inputs: Sequence[Any], empty: Trace) -> Trace:
        filled: Trace = self.call(ModuleRunner.traced, inputs, empty)
        return filled


class ProgramOracle(Oracle):
    """A graph as its own reference, which cannot show a fault of capture."""

    def __init__(self, program: Program, arguments: Arguments) -> None:
        super().__init__(arguments)
        self._program = program

    def run(self, inputs: Sequence[Any], limits: Limits = None) -> list[Any]:
        def run() -> list[Any]:
            copies = [v.detach().cpu().clone() if torch.is_tensor(v) else v for v in inputs]
            try:
                with torch.no_grad():
                    return self._program.run(copies)
            except Exception as error:
                raise Rejected(root_cause(error)) from None

        return isolated(run, *limits) if limits else run()

    def draw(self, inputs: Sequence[Any], seed: int) -> list[Any]:
        return self.run(inputs)

    def noise(self, inputs: Sequence[Any]) -> Iterator[Sequence[Any]]:
        return graph_noise(lambda evaluate: self._program.run(inputs, evaluate), self.run(inputs))

    def trace(self, inputs: Sequence[Any], empty: Trace) -> Trace:
        self._program.run(inputs, empty.evaluate)
        return empty
