"""Whole-model inputs for each probe, with the reference's outputs on them."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from opcheck.checks.oracle import Oracle
from opcheck.config.options import Options
from opcheck.fx import tensors
from opcheck.fx.program import Program
from opcheck.inputs import crash_guard, edge
from opcheck.inputs.materialized import Materializer
from opcheck.inputs.other_values import other_values
from opcheck.inputs.shapes import DynamicAxes
from opcheck.inputs.symbols import Sizes
from opcheck.isolation.link import Died
from opcheck.models.candidates import TIMES_NODE_TIMEOUT
from opcheck.models.module_runs import Rejected
from opcheck.support.errors import InputError

_MOST_EDGE_DRAWS = 12
_MOST_NODES_FOR_MANY_DRAWS = 50


@dataclass(frozen=True)
class Case:
    """One set of inputs, as leaves, and the right outputs."""

    probe: str
    inputs: Sequence[Any]
    expected: Sequence[Any]
    trigger: str = ""
    may_overflow: bool = False
    chosen: bool = False
    """Whether these are the user's own inputs."""
    hint: str = ""
    """What explains a fault of capture that this case shows."""
    sizes: Sizes | None = None


class Cases:
    """Makes the cases. Made-up inputs that the reference rejects are left out."""

    def __init__(
        self, oracle: Oracle, program: Program, axes: DynamicAxes, options: Options
    ) -> None:
        self._oracle = oracle
        self._program = program
        self._axes = axes
        self._options = options
        self._limits = options.timeout * TIMES_NODE_TIMEOUT, options.memory_limit_gb
        self._materializer = Materializer(options.seed, options.domains)
        self._has_foreign_ops = not all(
            self._materializer.knows_domain(site.call) for site in program.sites
        )
        self.caveats: list[str] = []

    def example(self) -> Case:
        oracle = self._oracle
        expected = _insisting(oracle.run_example, "The example inputs")
        return Case("example", oracle.example, expected, chosen=True)

    def user(self) -> Iterator[Case]:
        for number, given in enumerate(self._options.inputs):
            try:
                inputs = self._oracle.leaves_of(given)
            except InputError as error:
                raise InputError(f"Input set {number} does not fit the model: {error}.") from None
            expected = _insisting(lambda: self._oracle.run(inputs), f"Input set {number}")  # noqa: B023
            yield Case("user", inputs, expected, f"input set {number}", chosen=True)

    def other_values(self) -> Iterator[Case]:
        """An example of zeros, or one that gives only NaN, proves nothing."""
        oracle, seed, gentle = self._oracle, self._options.seed, self._has_foreign_ops
        for number, inputs in enumerate(other_values(oracle.example, seed, gentle)):
            with self._unless_rejected("other values"):
                expected = oracle.run_other_values(seed, gentle, number, self._limits)
                if not any(t.isnan().any() for t in tensors.tensors_in(expected)):
                    yield Case("example", inputs, expected, "with other values")
                    return

    def repeats_apart(self) -> Iterator[Case]:
        """Where the example passes one tensor twice, the export reads only one of the two."""
        example, names = self._oracle.example, [node.name for node in self._program.inputs]
        hint = "The example passes one tensor twice, so the graph reads only one of them."
        first: dict[int, int] = {}
        self._materializer.reseed("repeats")
        for leaf, value in enumerate(example):
            twin = first.setdefault(id(value), leaf)
            if isinstance(value, torch.Tensor) and twin != leaf:
                inputs = [*example[:leaf], _another(value), *example[leaf + 1 :]]
                trigger = f"different values for {names[twin]} and {names[leaf]}"
                yield from self._if_accepted("example", inputs, trigger, hint=hint)

    def at_sizes(self, probe: str, sizes: Sizes) -> Iterator[Case]:
        """One case, or none if the reference rejects these sizes."""
        trigger = self._axes.describe(sizes)
        self._materializer.reseed(trigger)
        inputs = self._axes.resize(self._oracle.example, sizes)
        return self._if_accepted(probe, inputs, trigger, sizes=sizes)

    def resized(self, probe: str, aims: list[list[Sizes]]) -> list[Case]:
        """From each list, the first sizes that the reference accepts."""
        found: list[Case] = []
        for candidates in aims:
            for sizes in candidates:
                if any(case.sizes == sizes for case in found):
                    break
                if case := next(self.at_sizes(probe, sizes), None):
                    found.append(case)
                    break
        if probe == "shapes" and any(aims) and not found:
            self.caveats.append("The model rejects every other size that was tried.")
        return found

    def edge_values(self, kinds: Sequence[edge.EdgeClass]) -> Iterator[Case]:
        example = self._oracle.example
        free = [i for i, node in enumerate(self._program.inputs) if node.users]
        few_nodes = len(self._program.sites) <= _MOST_NODES_FOR_MANY_DRAWS
        draws = edge.draws_for(example, _MOST_EDGE_DRAWS if few_nodes else 1)
        for kind in kinds if not self._has_foreign_ops else ():
            drawn = []
            for draw in range(draws if kind.applies_to([example[i] for i in free]) else 0):
                self._materializer.reseed(kind.name, draw)
                drawn.append(kind.overwrite(example, free, draw))
            answers = self._oracle.run_each(drawn, (self._options.timeout, self._limits[1]))
            for inputs, expected, survives in zip(
                drawn, answers, self._graph_survives(drawn), strict=True
            ):
                finite = all(t.isfinite().all() for t in tensors.tensors_in(expected))
                if expected is not None and survives and (finite or not kind.may_overflow):
                    yield Case("edge", inputs, expected, kind.name, kind.may_overflow)

    def _if_accepted(
        self, probe: str, inputs: list[Any], trigger: str, **fields: Any
    ) -> Iterator[Case]:
        expected = None
        with self._unless_rejected("" if probe == "edge" else trigger):
            expected = self._oracle.run(inputs, self._limits)
        if expected is not None and (probe != "edge" or self._graph_survives([inputs])[0]):
            yield Case(probe, inputs, expected, trigger, **fields)

    def _graph_survives(self, drawn: list[list[Any]]) -> list[bool]:
        """A mismatch would have the decomposed graph run on these inputs too."""

        def rehearse(inputs: list[Any]) -> None:
            with contextlib.suppress(Exception):
                self._program.run(inputs)

        if not any(map(tensors.is_integer, self._oracle.example)):
            return [True] * len(drawn)
        trials = [functools.partial(rehearse, inputs) for inputs in drawn]
        return crash_guard.survivors(trials, self._options.timeout, self._limits[1])

    @contextlib.contextmanager
    def _unless_rejected(self, what: str) -> Iterator[None]:
        """Only the reference's own exception means that the inputs are not for it."""
        try:
            yield
        except Rejected:
            pass
        except (Died, MemoryError) as error:
            if what:
                cause = str(error) or "it ran out of memory"
                self.caveats.append(f"PyTorch gave no answer with {what}: {cause}.")


def _insisting(run: Callable[[], list[Any]], name: str) -> list[Any]:
    try:
        return run()
    except Rejected as error:
        raise InputError(f"{name}: the model itself raises {error.text}") from None


def _another(tensor: torch.Tensor) -> torch.Tensor:
    """Near the old values or among them, so that they stay valid as token ids, masks and so on."""
    if tensors.is_inexact(tensor):
        return tensor * (1 - torch.rand(tensor.shape) / 2).to(tensor)
    return tensor.roll(1)
