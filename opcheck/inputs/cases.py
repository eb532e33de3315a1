"""The inputs that a whole model is tried on, whichever command checks it."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property

from opcheck.config.options import Options
from opcheck.fx import tensors
from opcheck.inputs import edge, ordinary
from opcheck.inputs.clues import Clues
from opcheck.inputs.data.fitting import Fitter
from opcheck.inputs.data.source import Data
from opcheck.inputs.data.stream import Stream
from opcheck.inputs.materialized import seed_with
from opcheck.inputs.sizes import SizeCases
from opcheck.isolation.snapshot import Request
from opcheck.judge import limits
from opcheck.judge.case import Case
from opcheck.models.module_runs import Conditions, ModuleRunner
from opcheck.support.progress import OnProgress


def first_requests(seed: int) -> list[Request]:
    """What every check asks of a module, and a snapshot can work on while the export runs."""
    return [
        (ModuleRunner.first_calls, Conditions.FROZEN),
        (ModuleRunner.run_recipe, Conditions.FROZEN, ordinary.ordinary_cases, seed),
    ]


class Cases:
    """Made-up inputs that the reference rejects are left out."""

    def __init__(self, clues: Clues, options: Options, example: Case | None = None) -> None:
        self._clues, self.reference, self._options = clues, clues.reference, options
        self.example = example or Case("example", [clues.reference.example], "real")
        self.sizes = SizeCases(clues, self.example, options.seed)

    def user(self, whoever_wants: bool = False) -> Iterator[Case]:
        """They are read as they are needed, and perhaps only once."""
        clues, dynamic = self._clues, {(each.leaf, each.axis) for each in self._clues.axes.axes}
        fitter = Fitter(
            Data.of(self._options.inputs),
            self.reference.example,
            clues.input_names(),
            clues.leaves_of,
            lambda leaf, axis: (leaf, axis) in dynamic,
            self.reference.caveats,
        )
        return fitter.cases(whoever_wants)

    def stream(self, progress: OnProgress) -> Stream:
        data = Data.of(self._options.inputs)
        whole = Stream(self.user(True), self.reference) if data.is_share else None
        return Stream(self.user(), self.reference, progress, data.length).judged_like(whole)

    def ordinary(self) -> Iterator[Case]:
        """The made-up ones that the probes ask for. Each is made when it is needed."""
        probes = self._options.probes
        if "example" in probes:
            yield from self.other_values
        if "shapes" in probes:
            yield from self.sizes.all()
        if "example" in probes and "materialized" in probes:
            yield from self._accepted(self._clues.values())
            yield from self.ordinary_edges

    def unusual(self) -> Iterator[Case]:
        if "edge" in self._options.probes:
            yield from self._unusual_values()
            yield from self.sizes.emptied

    @cached_property
    def other_values(self) -> list[Case]:
        reference, seed = self.reference, self._options.seed
        twins = ordinary.twins_apart(reference.example, reference.input_names, seed)
        others = ordinary.other_value_cases(reference.example, seed, self._clues.has_foreign_ops)
        answered = [case for case in self._ordinary if case.probe == "example"]
        candidates = itertools.chain(answered, itertools.islice(others, len(answered), None))
        found = itertools.islice(self._accepted(candidates, may_be_infinite=True), 1)
        return [
            *self._accepted(itertools.islice(twins, limits.MOST_TWINS), may_be_infinite=True),
            *found,
        ]

    @cached_property
    def _ordinary(self) -> list[Case]:
        if self._clues.has_foreign_ops:
            return []
        recipe = ordinary.ordinary_cases, self._options.seed
        cases = ordinary.ordinary_cases(self.reference.example, self._options.seed)
        self.reference.prepare(cases, recipe)
        return cases

    @cached_property
    def ordinary_edges(self) -> list[Case]:
        """A narrow file is made for values like the example's. On zeros it must still be finite."""
        cases = [case for case in self._ordinary if case.probe == "edge"]
        if self._clues.is_lossy:
            zeros = [replace(case, only_finite=True) for case in cases if "zeros" in case.trigger]
            cases = [*(case for case in cases if case.masks), *zeros]
        return list(self._accepted(cases))

    def _unusual_values(self) -> Iterator[Case]:
        clues, example = self._clues, self.reference.example
        has_few_nodes = clues.node_count <= limits.NODES_FOR_MANY_DRAWS
        draws = edge.draws_for(example, limits.MODEL_EDGE_DRAWS if has_few_nodes else 1)
        for kind in () if clues.has_foreign_ops or clues.is_lossy else edge.edge_classes():
            cases = []
            for draw in range(draws if kind.applies_to([example[at] for at in clues.used]) else 0):
                seed_with(self._options.seed, kind.name, draw)
                steps = [kind.overwrite(example, clues.used, draw)]
                cases.append(
                    Case("edge", steps, "unusual", kind.name, may_overflow=kind.may_overflow)
                )
            self.reference.prepare(cases)
            takes = clues.can_take([case.inputs for case in cases])
            yield from self._accepted(itertools.compress(cases, takes))

    def _accepted(self, cases: Iterable[Case], may_be_infinite: bool = False) -> Iterator[Case]:
        """A NaN or an infinity shows that ordinary values are not what the model is made for."""
        for case in cases:
            outputs = self.reference.accepted(case)
            if outputs is None:
                continue
            floats = tensors.tensors_in(outputs)
            is_unusual = case.origin == "unusual" and not case.may_overflow
            if is_unusual or not any(
                (t.isnan() if may_be_infinite else ~t.isfinite()).any() for t in floats
            ):
                yield case
