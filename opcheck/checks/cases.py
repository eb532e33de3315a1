"""Whole-model inputs for each probe, with the original model's outputs on them."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from opcheck.checks.oracle import Reference
from opcheck.config.options import Options
from opcheck.fx import tensors
from opcheck.fx.program import Program
from opcheck.probes import crash_guard, edge
from opcheck.probes.materialized import Materializer, is_foreign
from opcheck.probes.shapes import DynamicAxes
from opcheck.probes.symbols import Sizes
from opcheck.support.errors import InputError, root_cause

_MOST_EDGE_DRAWS = 12
_MOST_NODES_FOR_MANY_DRAWS = 50


@dataclass(frozen=True)
class InputSet:
    probe: str
    inputs: Sequence[Any]
    expected: Sequence[Any]
    trigger: str = ""
    may_overflow: bool = False
    splits_repeat: bool = False
    """Whether two inputs differ that are one tensor in the example."""


class InputSets:
    def __init__(
        self, reference: Reference, program: Program, axes: DynamicAxes, options: Options
    ) -> None:
        self._reference = reference
        self._program = program
        self._axes = axes
        self._options = options
        self._materializer = Materializer(options.seed, options.domains)
        self.accepted: dict[str, list[Sizes]] = {"shapes": [], "edge": []}
        """By probe, the other sizes that the model has accepted so far."""

    def example(self) -> InputSet:
        real = functools.partial(
            self._real, "example", self._reference.example, "The example inputs"
        )
        try:
            return real()
        except InputError as error:
            # Some modules run only while they are exported. Their program still has an answer.
            self._reference.give_up_module(f"the module raises {root_cause(error)}")
            with contextlib.suppress(InputError):
                return real()
            raise

    def user(self) -> Iterator[InputSet]:
        for number, given in enumerate(self._options.inputs):
            try:
                inputs = self._reference.leaves_of(given)
            except InputError as error:
                raise InputError(f"Input set {number} does not fit the model: {error}.") from None
            yield self._real("user", inputs, f"Input set {number}", f"input set {number}")

    def repeats_apart(self) -> Iterator[InputSet]:
        """Where the example passes one tensor twice, the export reads only one of the two."""
        example, names = self._reference.example, [node.name for node in self._program.inputs]
        first: dict[int, int] = {}
        self._materializer.reseed("repeats")
        for leaf, value in enumerate(example):
            twin = first.setdefault(id(value), leaf)
            if isinstance(value, torch.Tensor) and twin != leaf:
                inputs = [*example[:leaf], _other_values(value), *example[leaf + 1 :]]
                if (expected := self._rehearsed_outputs(inputs)) is not None:
                    trigger = f"different values for {names[twin]} and {names[leaf]}"
                    yield InputSet("example", inputs, expected, trigger, splits_repeat=True)

    def shapes(self) -> Iterator[InputSet]:
        yield from self._resized("shapes", self._axes.other_sizes())

    def edge(self) -> Iterator[InputSet]:
        example = self._reference.example
        free = [i for i, node in enumerate(self._program.inputs) if node.users]
        few_nodes = len(self._program.sites) <= _MOST_NODES_FOR_MANY_DRAWS
        draws = edge.draws_for(example, _MOST_EDGE_DRAWS if few_nodes else 1)

        def overwritten(kind: edge.EdgeClass, draw: int) -> list[Any]:
            self._materializer.reseed(kind.name, draw)
            return kind.overwrite(example, free, draw)

        kinds = [kind for kind in edge.EDGE_CLASSES if kind.applies_to([example[i] for i in free])]
        plan = [(kind, draw) for kind in kinds for draw in range(draws)]
        survived = self._survivors([functools.partial(overwritten, *step) for step in plan])
        for (kind, draw), alive in zip(plan, survived, strict=True):
            inputs = overwritten(kind, draw)
            expected = self._accepted_outputs(inputs) if alive else None
            if expected is not None and (not kind.may_overflow or _all_finite(expected)):
                yield InputSet("edge", inputs, expected, kind.name, kind.may_overflow)
        yield from self._resized("edge", self._axes.empty_sizes())

    def _real(self, probe: str, inputs: Sequence[Any], name: str, trigger: str = "") -> InputSet:
        try:
            return InputSet(probe, inputs, self._reference.run_real(inputs), trigger)
        except Exception as error:
            raise InputError(f"{name}: the model itself raises {root_cause(error)}") from error

    def _resized(self, probe: str, aims: list[list[Sizes]]) -> Iterator[InputSet]:
        for candidates in aims:
            for sizes in candidates:
                if sizes in self.accepted[probe]:
                    break
                self._materializer.reseed(self._axes.describe(sizes))
                inputs = self._axes.resize(self._reference.example, sizes)
                if (expected := self._rehearsed_outputs(inputs, probe == "edge")) is not None:
                    self.accepted[probe].append(sizes)
                    yield InputSet(probe, inputs, expected, self._axes.describe(sizes))
                    break

    def _rehearsed_outputs(self, inputs: list[Any], risky: bool = False) -> list[Any] | None:
        """Somebody else's op may crash on inputs that nobody chose, and a loop may never end."""
        risky = risky or any(is_foreign(site.call) for site in self._program.sites)
        if risky and not self._survivors([inputs.copy])[0]:
            return None
        return self._accepted_outputs(inputs)

    def _accepted_outputs(self, inputs: Sequence[Any]) -> list[Any] | None:
        try:
            return self._reference.run(inputs)
        except Exception:
            return None

    def _survivors(self, makers: Sequence[Any]) -> list[bool]:
        def rehearse(make: Any) -> None:
            inputs = make()
            self._reference.run(inputs)
            # A mismatch would have the decomposed graph run on these inputs too.
            if any(map(tensors.is_integer, inputs)):
                with contextlib.suppress(Exception):
                    self._program.run(inputs)

        trials = [functools.partial(rehearse, make) for make in makers]
        return crash_guard.survivors(trials, self._options.timeout, self._options.memory_limit_gb)


def _other_values(tensor: torch.Tensor) -> torch.Tensor:
    """Near the old ones or among them, so that they stay valid as token ids, masks and so on."""
    if tensors.is_inexact(tensor):
        return tensor * (1 - torch.rand(tensor.shape) / 2).to(tensor)
    return tensor.roll(1)


def _all_finite(outputs: Sequence[Any]) -> bool:
    return all(tensor.isfinite().all() for tensor in tensors.tensors_in(list(outputs)))
