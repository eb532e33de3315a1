"""Changed copies of a narrow file, run on real inputs with the kernels that will really run."""

import contextlib
import itertools
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx_ir as ir

from opcheck.judge import limits
from opcheck.judge.case import Case
from opcheck.judge.criteria.agreement import Totals
from opcheck.judge.outcome import Differs
from opcheck.judge.snr import decibels
from opcheck.locate.file.comparison import FileComparison
from opcheck.locate.file.originals import find_originals
from opcheck.onnx_graph import storage
from opcheck.onnx_graph.editing import Edit
from opcheck.onnx_graph.file import OnnxFile
from opcheck.onnx_graph.quantized import Pair, Unit, units_of
from opcheck.onnx_graph.requantizing import Recipe, Requantizer
from opcheck.results.records import Level

_LEAST_SHARED_BYTES, _PAGE = 16_384, 65_536
_RANKING_SECONDS = 16.0
_FEWEST_ROWS, _MOST_ROWS = 4, 256
_numbers = itertools.count()


@dataclass(frozen=True)
class Tried:
    """How one copy did."""

    totals: Totals
    level: Level
    """The gravest of any one case."""
    db: float
    grade: float
    """The ratio of a lost channel, if there is one."""
    size: int
    seconds: float


@dataclass
class ValueRange:
    """Of the values that one pair rounds, as the float model has them."""

    lows: list[float] = field(default_factory=list)
    highs: list[float] = field(default_factory=list)
    signal: float = 0.0
    clipped: float = 0.0
    rounded: float = 0.0
    """These three are sums of squares."""


class Bench:
    def __init__(self, comparison: FileComparison, cases: Sequence[Case]) -> None:
        self.comparison, self._file = comparison, comparison.file
        self.cases = cases
        self._pool = comparison.runner.worker.folder / f"weights_{next(_numbers)}.data"
        self._pooled: dict[str, ir.ExternalTensor] = {}
        self._spreads: dict[int, dict[Pair, ValueRange]] = {}
        self._alone: dict[tuple[Recipe, frozenset[Unit]], float] = {}

    @cached_property
    def units(self) -> list[Unit]:
        return units_of(self._file)

    @cached_property
    def requantizer(self) -> Requantizer:
        find_originals(self.units, self.comparison.reference)
        return Requantizer(self._file, self.units)

    @cached_property
    def few(self) -> Sequence[Case]:
        """As many as each layer can be run on alone. A power of 2, so that it rarely varies."""
        first = self.cases[0]
        seconds = self.comparison.reference.answer(first).seconds * (1 + len(self.units))
        count = 2 ** int(math.log2(1 + _RANKING_SECONDS / (seconds + 1e-6)))
        return self.cases[: max(-(-_FEWEST_ROWS // first.rows), min(count, _MOST_ROWS))]

    @cached_property
    def as_it_is(self) -> Tried:
        return self.run(None, self.few)

    @cached_property
    def explains_the_noise(self) -> bool:
        """Whether the file is the float model again once all its units are wide."""
        if not self.units or self.as_it_is.grade == -math.inf:
            return False
        wide = self.tried(Recipe(wide=frozenset(self.units)), self.few[:_FEWEST_ROWS])
        return wide.grade > min(limits.ROUGHLY_EQUAL_DB, self.as_it_is.grade + limits.EXPLAINED_DB)

    @cached_property
    def without_saturation(self) -> Tried | None:
        """The same numbers as uint8, if that is much better: no kernel saturates on those."""
        weights = (each for unit in self.units for each in unit.weights.values())
        if not any(each.steps.dtype == np.int8 and each.axis is not None for each in weights):
            return None
        exact = self.run(
            Requantizer(self._file, self.units).edit(Recipe(weights="unsigned")), self.few
        )
        return exact if exact.db > self.as_it_is.db + limits.SATURATION_DB else None

    @property
    def is_saturation_the_cause(self) -> bool:
        """Not if a channel stays lost without it."""
        exact = self.without_saturation
        return bool(exact and exact.grade > self.as_it_is.grade + limits.SATURATION_DB)

    def alone(self, units: Sequence[Unit], recipe: Recipe = Recipe()) -> float:  # noqa: B008
        """The grade with only these narrow."""
        if (key := (recipe, frozenset(units))) not in self._alone:
            others = replace(recipe, wide=frozenset(self.units).difference(units))
            self._alone[key] = self.tried(others, self.few).grade
        return self._alone[key]

    def tried(self, recipe: Recipe, cases: Sequence[Case]) -> Tried:
        return self.run(self.requantizer.edit(recipe), cases)

    def run(self, edit: Edit | None, cases: Sequence[Case]) -> Tried:
        comparison, totals, levels, times = self.comparison, Totals(), set(), []
        with self._saved(edit) as (path, size):
            model = comparison.model(runner=comparison.runner.on(OnnxFile(path)))
            for _ in range(3):  # The first loads it.
                start, outputs = time.perf_counter(), model.run(self.cases[0].inputs)
                times.append(time.perf_counter() - start)
            if isinstance(outputs, Differs):
                return Tried(totals, "error", -math.inf, -math.inf, size, 0)
            for case in cases:
                totals.add(judged := comparison.judge(case, model, in_haste=True))
                levels.add(judged.level)
        by_answers = decibels(math.sqrt(1 - comparison.agreement.gravest(totals)[1].value))
        db = min(totals.dbs.values(), default=by_answers)
        lost = [r.grade for r in comparison.ratios(self.cases[0], outputs) if r.has_lost_channel]
        level: Level = (
            "error" if "error" in levels else "warning" if "warning" in levels else "none"
        )
        return Tried(totals, level, db, min([db, *lost]), size, min(times))

    def passes(self, tried: Tried, deviations: float = 0) -> bool:
        agreement = self.comparison.agreement
        levels = (agreement.level(*each, deviations) for each in tried.totals.tallies.items())
        is_lost = tried.grade < tried.db and tried.grade < limits.NEARLY_LOST_CHANNEL_DB
        return {tried.level, *levels} == {"none"} and not is_lost

    def spreads(self, count: int) -> dict[Pair, ValueRange]:
        """On so many of the cases."""
        if count not in self._spreads:
            self._spreads[count] = self._spreads_on(self.cases[:count])
        return self._spreads[count]

    def _spreads_on(self, cases: Sequence[Case]) -> dict[Pair, ValueRange]:
        requantizer, file = self.requantizer, self._file
        pairs = [pair for pair in requantizer.askers if pair.quantize.input(0) not in file.fixed]
        found = {pair: ValueRange() for pair in pairs if not pair.scale.ndim}
        edit = requantizer.edit(Recipe(wide=frozenset(self.units)))
        for number, pair in enumerate(found):
            edit.add("Identity", [requantizer.unrounded(pair)], [name := f"opcheck_{number}"])
            edit.outputs.append(edit.declare(name, ir.DataType.FLOAT).name or "")
        with self._saved(edit) as (path, _):
            for case in cases if found else ():
                feeds = self.comparison.pairing.feeds(case.inputs)
                arrays = self.comparison.runner.run_path(path, feeds, "default")[-len(found) :]
                for (pair, spread), array in zip(found.items(), arrays, strict=True):
                    values = array[array > limits.ROUNDED_MASK]
                    spread.lows.append(float(values.min(initial=0)))
                    spread.highs.append(float(values.max(initial=0)))
                    spread.signal += float(values @ values)
                    spread.clipped += float(np.square(values - values.clip(*pair.range)).sum())
                    spread.rounded += float(pair.scale) ** 2 / 12 * np.count_nonzero(values)
        return found

    @contextlib.contextmanager
    def _saved(self, edit: Edit | None) -> Iterator[tuple[Path, int]]:
        """With the size that it would have on its own."""
        file, runner = self._file, self.comparison.runner
        if edit is None:
            yield file.path, file.size
            return
        model = edit.edited()
        size = file.size + storage.weight_bytes(model) - storage.weight_bytes(file.model)
        if (
            self.comparison.is_plain
        ):  # Writing all weights for each copy would take most of the time.
            for name, value in model.graph.initializers.items():
                value.const_value = value.const_value and self._shared(name, value.const_value)
            path = self._pool.with_name(f"copy_{next(_numbers)}.onnx")
            path.write_bytes(storage.serialized(model))
        else:
            path = runner.save(model)
        try:
            yield path, size
        finally:
            for each in path.parent.glob(f"{path.name}*"):
                with contextlib.suppress(PermissionError):  # Windows keeps a file that is mapped.
                    each.unlink()

    def _shared(self, name: str, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        # A bias changes under its name, and shape inference reads only what is in the file.
        if len(tensor.shape) < 2 or tensor.nbytes < _LEAST_SHARED_BYTES:
            return tensor
        if name not in self._pooled:
            with self._pool.open("ab") as pool:
                pool.write(bytes(-pool.tell() % _PAGE))
                place = self._pool.name, pool.tell(), tensor.nbytes, tensor.dtype
                pool.write(tensor.tobytes())
            self._pooled[name] = ir.ExternalTensor(
                *place, shape=ir.Shape(tensor.shape.numpy()), name=name
            )
        return self._pooled[name]
