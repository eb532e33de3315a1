"""What a model's own graph tells of the inputs that are worth trying."""

import contextlib
import functools
import itertools
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from opcheck.config.options import Options
from opcheck.fx import source, tensors
from opcheck.fx.program import Program
from opcheck.inputs import branches, crash_guard, tables
from opcheck.inputs.assumptions import Assumptions
from opcheck.inputs.file_axes import axes_of_file
from opcheck.inputs.materialized import Materializer
from opcheck.inputs.program_axes import DynamicAxes
from opcheck.inputs.shapes import Axes, Axis
from opcheck.inputs.symbols import Sizes, symbols_in
from opcheck.inputs.thresholds import crossings
from opcheck.isolation.forking import isolated
from opcheck.isolation.link import Died
from opcheck.judge import limits
from opcheck.judge.case import Case, Inputs
from opcheck.judge.model import OutputJudge
from opcheck.judge.outcome import Differs
from opcheck.judge.padding import is_padding_mask, left_padding
from opcheck.models import decisions, escapes
from opcheck.models.candidates import EagerCandidate
from opcheck.models.habits import Habits, habits_of_file
from opcheck.models.module_reference import ModuleReference
from opcheck.models.module_runs import Rejected
from opcheck.models.pairing import PairedFile
from opcheck.models.reference import Reference
from opcheck.results.base import Location

_MOST_NAMED = 3


class Clues:
    """With none, the example and its dynamic dimensions are all there is to go by."""

    is_lossy = False
    """Whether the model is meant to differ, and so was made for values like the example's."""
    has_foreign_ops = False
    """Whether it has ops whose preconditions are not known."""
    node_count = 0
    """Where there are few nodes, unusual values are drawn several times."""

    def __init__(self, reference: Reference, axes: Axes, used: Collection[int], seed: int) -> None:
        """``used`` are the positions of the inputs that the model reads."""
        self.reference, self.axes, self.used, self._seed = reference, axes, used, seed

    def habits(self) -> list[Habits]:
        return [self.reference.habits]

    def values(self) -> Iterator[Case]:
        return iter(())

    def sizes(self, tried: Sequence[Sizes]) -> Iterator[list[Sizes]]:
        """Lists of candidates, likeliest first. ``tried`` grows between the steps."""
        return iter(())

    def has_path_for_empty(self, dimension: Axis, emptied: Case) -> bool:
        return False

    def can_take(self, sets: Sequence[Inputs]) -> list[bool]:
        """Of unusual values."""
        return [True] * len(sets)

    def leaves_of(self, input_set: Any) -> list[Any]:
        return self.reference.leaves_of(input_set)

    def input_names(self) -> list[list[str]]:
        """Each set of keys that ``leaves_of`` takes."""
        return [self.reference.input_names]

    def _of_module(self) -> branches.Ways:
        how = self._seed, self.is_lossy or self.has_foreign_ops
        with contextlib.suppress(Rejected, Died, MemoryError):
            if isinstance(reference := self.reference, ModuleReference):
                ways: branches.Ways = reference.call(
                    branches.ways_of_module, *how, origin="made up"
                )
                return ways
        return branches.Ways()

    def _other_ways(self, ways: branches.Ways) -> Iterator[Case]:
        for inputs in ways.inputs:
            pairs = zip(inputs, self.reference.example, strict=True)
            masks = [left_padding(new) for new, old in pairs if is_padding_mask(old)]
            trigger = "values that take another way through the model"
            yield Case("materialized", [inputs], trigger=trigger, masks=masks)
        own = (
            at
            for at in ways.one_sided
            if not isinstance(at, Location) or not source.is_installed(at)
        )
        if places := ", ".join(map(str, itertools.islice(filter(None, own), _MOST_NAMED))):
            self.reference.caveats.append(
                f"A search found no input that takes the other side of the branch at {places}. If"
                " there is one, give it with --inputs to get it checked."
            )


class ProgramClues(Clues):
    axes: DynamicAxes

    def __init__(
        self, reference: Reference, program: Program, axes: DynamicAxes, options: Options
    ) -> None:
        super().__init__(
            reference,
            axes,
            [i for i, node in enumerate(program.inputs) if node.users],
            options.seed,
        )
        self._program, self._options = program, options
        knows_domain = Materializer(options.seed, options.domains).knows_domain
        self.has_foreign_ops = not all(knows_domain(site.call) for site in program.sites)
        self.node_count = len(program.sites)

    def values(self) -> Iterator[Case]:
        program = self._program
        known = self.axes.example.values.keys()
        if any(s.call.is_control_flow or symbols_in(s.call.output) - known for s in program.sites):
            yield from self._other_ways(self._of_module())

    def sizes(self, tried: Sequence[Sizes]) -> Iterator[list[Sizes]]:
        """Those that break assumptions of the capture which the other cases do not."""
        assumptions = Assumptions(self._program, self.axes)
        for sizes in tried:
            assumptions.note_run(sizes)
        for sizes in filter(self.axes.is_affordable, assumptions.breaking()):
            yield [sizes]
            if sizes in tried:
                assumptions.note_run(sizes)

    def has_path_for_empty(self, dimension: Axis, emptied: Case) -> bool:
        def graph_differs() -> bool:
            actual = EagerCandidate(self._program).run(emptied.inputs)
            return isinstance(actual, Differs) or isinstance(judge.compare(actual), Differs)

        judge = OutputJudge(self.reference.expected(emptied))
        with contextlib.suppress(Died):
            return isolated(graph_differs)
        return False

    def can_take(self, sets: Sequence[Inputs]) -> list[bool]:
        """A mismatch would have the graph run on them too, which may kill this process."""

        def rehearse(inputs: Inputs) -> None:
            with contextlib.suppress(Exception):
                self._program.run(inputs)

        if not any(map(tensors.is_integer, self.reference.example)):
            return [True] * len(sets)
        trials = [functools.partial(rehearse, inputs) for inputs in sets]
        return crash_guard.survivors(trials, self._options.timeout, self._options.memory_limit_gb)


class FileClues(Clues):
    def __init__(self, reference: Reference, file: PairedFile, is_lossy: bool, seed: int) -> None:
        pairing = file.pairing
        axes = axes_of_file(pairing, reference.example)
        super().__init__(reference, axes, list(pairing.inputs.values()), seed)
        self._pairing, self._runner, self.is_lossy = pairing, file.runner, is_lossy
        self.node_count = len(pairing.file.nodes)

    def habits(self) -> list[Habits]:
        return [*super().habits(), habits_of_file(self._pairing.file, self._pairing.inputs)]

    def values(self) -> Iterator[Case]:
        reference = self.reference
        for stale in self._stale_tables:
            if stale.position is not None:
                inputs, trigger = stale.reading_them(reference.example)
                yield Case("materialized", [inputs], trigger=trigger)
        yield from self._other_ways(self._of_module())
        if decide := decisions.of_file(self._runner, self._pairing):
            how = self._seed, self.is_lossy, time.monotonic
            yield from self._other_ways(branches.find_ways(decide, reference.example, *how))

    def sizes(self, tried: Sequence[Sizes]) -> Iterator[list[Sizes]]:
        """Those that read stale positions, or that Python compares otherwise than the example's."""
        axes = self.axes
        example = {each: axes.size_of(each, axes.example) for each in axes.dimensions}
        lengths = [int(each.rows.min()) + 1 for each in self._stale_tables if each.position is None]
        for length, (dimension, size) in itertools.product(lengths, example.items()):
            if size < length and dimension.axis:
                yield axes.with_size(dimension, length)
        yield from map(axes.with_sizes, crossings(example, self._thresholds))

    def has_path_for_empty(self, dimension: Axis, emptied: Case) -> bool:
        return (self.axes.size_of(dimension, self.axes.example), 0) in self._thresholds

    def can_take(self, sets: Sequence[Inputs]) -> list[bool]:
        """Whether the integers fit the file's, which may be narrower."""
        positions = self._pairing.inputs
        return [
            all(
                not tensors.is_integer(inputs[at]) or (feeds[name] == inputs[at].numpy()).all()
                for name, at in positions.items()
            )
            for inputs, feeds in zip(sets, map(self._pairing.feeds, sets), strict=True)
        ]

    def leaves_of(self, input_set: Any) -> list[Any]:
        """A set may also be by the names of the file's inputs, as its feeds are."""
        positions = self._pairing.inputs
        if not isinstance(input_set, Mapping) or input_set.keys() != positions.keys():
            return self.reference.leaves_of(input_set)
        inputs = list(self.reference.example)
        for name, at in positions.items():
            inputs[at] = input_set[name]
        return inputs

    def input_names(self) -> list[list[str]]:
        return [self.reference.input_names, list(self._pairing.inputs)]

    @functools.cached_property
    def _thresholds(self) -> list[tuple[int, int]]:
        reference = self.reference
        return escapes.size_thresholds(reference) if isinstance(reference, ModuleReference) else []

    @functools.cached_property
    def _stale_tables(self) -> list[tables.StaleRows]:
        return list(
            itertools.islice(
                tables.stale_rows(self.reference, self._pairing), limits.MOST_STALE_TABLES
            )
        )
