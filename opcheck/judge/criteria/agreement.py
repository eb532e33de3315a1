"""A model on the user's own inputs, judged by how often its answer changes."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from opcheck.config.options import Options
from opcheck.fx import tensors
from opcheck.judge import limits, measures, snr
from opcheck.judge.case import Case, Judged, Outputs, Scored, Source
from opcheck.judge.criteria import tasks
from opcheck.judge.criteria.criterion import BothSides, Criterion, Traits
from opcheck.judge.criteria.snr import Snr
from opcheck.judge.outcome import MATCH, Differs, Inconclusive, Match, Outcome
from opcheck.judge.padding import is_padding_mask, without_padding
from opcheck.judge.tally import Score, Tally
from opcheck.results import rules
from opcheck.results.records import Level
from opcheck.support.errors import InputError

EXACT = "match up to rounding"
FAILED = "failed"
"""Among the worst: the cases that fail on their own."""
_MOST_WORST = 10


class Worse(NamedTuple):
    """An input whose answer has changed."""

    order: tuple[float, float, int]
    source: Source
    score: Score
    case: Case


class Totals:
    """Of one model, over any number of cases."""

    def __init__(self) -> None:
        self.count = 0
        self.tallies: dict[str, Tally] = defaultdict(Tally)
        self.powers: dict[str, tuple[float, float]] = defaultdict(lambda: (0.0, 0.0))
        """By output: the sums of the squares of the signal and of the noise."""

    def add(self, judged: Judged) -> None:
        self.count += len(judged.case.sources)
        for name, _, score in judged.scores:
            self.tallies[name].add(score)
        for name, (signal, noise) in judged.powers.items():
            self.powers[name] = self.powers[name][0] + signal, self.powers[name][1] + noise

    @property
    def dbs(self) -> dict[str, float]:
        return {name: _db(*powers) for name, powers in self.powers.items()}

    @property
    def sums(self) -> dict[str, tuple[float, ...]]:
        """Those of several add up, place by place."""
        tallies = {f"measure {name}": tally.sums for name, tally in self.tallies.items()}
        # A log has no infinity.
        powers = {f"output {n}": (s, min(noise, 1e300)) for n, (s, noise) in self.powers.items()}
        return {"count": (self.count,), **tallies, **powers}

    @classmethod
    def of(cls, sums: Mapping[str, Sequence[float]]) -> "Totals":
        totals = cls()
        for key, amounts in sums.items():
            match key.partition(" "):
                case "measure", _, name:
                    totals.tallies[name].merge(amounts)
                case "output", _, name:
                    totals.powers[name] = amounts[0], amounts[1]
                case _:
                    totals.count = int(amounts[0])
        return totals


class SameAnswers(Criterion):
    """It scores every case of the user's. With enough of them, it judges in place of decibels."""

    def __init__(self, traits: Traits, options: Options) -> None:
        super().__init__(traits, options)
        self._snr = Snr(traits, options)
        self._measures: list[measures.Measure] = []
        self._batched: set[int] = set()
        self._noisiest_db = math.inf
        self.decides = False
        sums = getattr(options.inputs, "sums", {})
        self.totals, self._is_summed = Totals.of(sums), bool(sums)
        """Jobs may have been through all the inputs already."""
        self.worst: dict[str, list[Worse]] = defaultdict(list)

    def begin(self, head: Sequence[tuple[Case, Outputs]], is_long: bool) -> None:
        """Choose the measures, by the first of the user's cases and the reference's outputs."""
        traits, metric, every = self.traits, self.options.metric, range(len(self.traits.names))
        head = [(case, list(map(tensors.as_real, map(torch.as_tensor, o)))) for case, o in head]
        if not head or len(head[0][1]) != len(every):
            return
        self._batched = {at for at in every if all(o[at].shape[:1] == (c.batch,) for c, o in head)}
        chosen = [at for at in self._snr.takes(head[0][0]) if at not in traits.random]
        if callable(metric):
            name = f"your metric, {getattr(metric, '__name__', type(metric).__name__)}"
            self._measures = [measures.Own(name, every, metric)]
        elif chosen:
            rows = [
                tasks.Row(
                    [
                        x[row]
                        for x in tensors.tensors_in(case.inputs)
                        if x.shape[:1] == (case.batch,)
                    ],
                    [each[row] if at in self._batched else each for at, each in enumerate(outputs)],
                    case.label,
                )
                for case, outputs in head
                for row in range(min(case.rows, 2 * limits.ENOUGH_INPUTS))
            ]
            self._measures = tasks.measures_for(rows, sorted(chosen), traits, metric)
        self.decides = bool(is_long and chosen) and self.options.min_snr_db is None
        if chosen and not is_long:
            self.caveats.append(
                "There are too few inputs to decide by agreement, which takes"
                f" {limits.ENOUGH_INPUTS}, so the signal-to-noise ratio of each one counts too."
            )

    def takes(self, case: Case) -> Collection[int]:
        return self.traits.lossy if self.decides and case.probe != "steps" else ()

    def judge(self, sides: BothSides, outputs: Sequence[int]) -> Judged:
        """Noise is no fault of one case. A lost output is, and so is a wrong shape."""
        case, names = sides.case, self.traits.names
        pairs = [(sides.actual[at], sides.expected[at]) for at in outputs]
        if case.sources and all(a.shape == e.shape and _is_finite(a) for a, e in pairs):
            return Judged(case)
        judged = self._snr.judge(sides, outputs)
        outcome = judged.outcome
        boxes = {at for m in self._measures if isinstance(m, measures.Boxes) for at in m.outputs}
        if not judged.ratios:
            at = outcome.output if isinstance(outcome, Differs) else None
            is_recount = at in boxes and sides.actual[at].ndim == sides.expected[at].ndim
            return Judged(case) if is_recount or isinstance(outcome, Inconclusive) else judged
        decided = {names[at] for m in self._measures if m.is_decision for at in m.outputs}
        least = min(limits.COLLAPSED_DB, self._noisiest_db - limits.CLEARLY_NEARER_DB)
        for ratio in judged.ratios:
            is_lost = ratio.has_lost_channel and case.is_real and ratio.name not in decided
            if is_lost or ratio.db == -math.inf or (case.origin == "derived" and ratio.db < least):
                return judged
        return Judged(case, ratios=judged.ratios)

    def scored(self, sides: BothSides, judged: Judged) -> Judged:
        """With what this criterion sums up, whichever has judged the case."""
        case = sides.case
        if not case.sources:
            return judged
        actual = [tensors.as_real(each) for each in sides.actual]
        expected = [tensors.as_real(torch.as_tensor(each)) for each in sides.expected]
        try:
            scores = list(self._scores(case, actual, expected) if self._measures else ())
        except InputError as error:
            raise InputError(f"On {case.trigger}, {error}.") from error
        powers = dict(self._powers(case, actual, expected))
        ratios = [snr.Ratio(name, _db(*both)) for name, both in powers.items()]
        ratios = ratios if judged.level == "none" else []
        scores = scores if self._measures else list(_matches(judged, actual, expected))
        return replace(judged, scores=scores, powers=powers, ratios=judged.ratios or ratios)

    def observe(self, judged: Judged) -> None:
        self._snr.observe(judged)
        if not (case := judged.case).sources:
            return
        if not judged.scores and isinstance(judged.outcome, Differs):
            name = next((measure.name for measure in self._measures), EXACT)
            failed = Score(0, actual=judged.outcome.symptom)
            judged = replace(judged, scores=[(name, each, failed) for each in case.sources])
        if not self._is_summed:
            self.totals.add(judged)
        if judged.level != "none" and len(self.worst[FAILED]) < _MOST_WORST:
            self.worst[FAILED].append(Worse((0, 0, 0), case.sources[0], Score(0), replace(case)))
        self._noisiest_db = min([self._noisiest_db, *(ratio.db for ratio in judged.ratios)])
        for name, source, score in judged.scores:
            if score.weight and (score.value < 1 or score.kl):
                # A copy of the case does not keep the reference's answer alive.
                new = Worse((-score.kl, score.value, source.position), source, score, replace(case))
                ranked = sorted([new, *self.worst[name]], key=lambda each: each.order)
                distinct = {each.source: each for each in reversed(ranked)}
                self.worst[name] = [e for e in ranked if distinct[e.source] is e][:_MOST_WORST]

    def conclude(self) -> Outcome:
        if self.decides and not any(tally.rows for tally in self.totals.tallies.values()):
            return Inconclusive(rules.NO_VALID_INPUTS, "neither side gives any answer on yours")
        return MATCH

    def gravest(self, totals: Totals) -> tuple[str, Tally, Level]:
        """The measure that comes out worst, or else the task's own."""
        names = [*(measure.name for measure in self._measures), *totals.tallies]
        found = [(n, totals.tallies[n], self.level(n, totals.tallies[n])) for n in names]
        found.sort(key=lambda each: (each[2] != "error", each[2] == "none", not each[1].rows))
        return found[0] if found else (EXACT, Tally(), "none")

    def bounds(self, name: str) -> tuple[float, float] | None:
        """The values under which it is an error, and a warning. None where the KL counts."""
        if (own := self.options.min_agreement) is not None:
            return own, own
        return None if name == tasks.TOP_TOKEN else limits.AGREEMENT

    def level(self, name: str, tally: Tally, deviations: float = 0) -> Level:
        """With ``deviations``, of a value that is so much worse than the measured one."""
        is_asked = self.decides or self.options.min_agreement is not None
        bounds = self.bounds(name)
        if name == EXACT or (not is_asked and self.options.min_snr_db is not None):
            return "none"
        if not is_asked:
            return "error" if bounds and tally.high < bounds[0] else "none"
        value = tally.value - deviations * tally.deviation
        if bounds is None:
            value, bounds = -tally.kl * (1 + deviations / 10), (-limits.KL[0], -limits.KL[1])
        return "error" if value < bounds[0] else "warning" if value < bounds[1] else "none"

    def verdict(self) -> Judged | None:
        """What all the cases together show, on the worst of them, if that is a fault."""
        name, tally, level = self.gravest(self.totals)
        bounds, worst = self.bounds(name), self.worst[name]
        if bounds and self.decides and tally.low < bounds[0] <= tally.high:
            self.caveats.append(
                f"There are too few inputs to be sure: the agreement may be anywhere from"
                f" {tally.low:.3f} to {tally.high:.3f}, and the limit is {bounds[0]:g}."
            )
        if level == "none" or not worst:
            return None
        at = level != "error"
        detail = f"the mean KL is {tally.kl:.3g}, over {limits.KL[at]:g}"
        if bounds:
            detail = f"the agreement ({name}) is {rounded_down(tally.value)}, under {bounds[at]:g}"
        outcome = Differs(rules.ANSWERS_CHANGE, "changes too many answers", detail, output=0)
        ratios = [snr.Ratio(output, db) for output, db in self.totals.dbs.items()]
        ratios = ratios or [snr.Ratio(self.traits.names[0], _db(1, 1 - tally.value))]
        return Judged(replace(worst[0].case, trigger=""), outcome, level, ratios)

    def _scores(self, case: Case, actual: Outputs, expected: Outputs) -> Iterator[Scored]:
        masks = [case.inputs[at] for at in self.traits.mask_inputs]
        masks = [mask.cpu() != 0 for mask in masks if is_padding_mask(mask) and not mask.all()]
        lowest: dict[tuple[str, int], Score] = {}
        for measure in self._measures:
            own, is_metric = measure.outputs, isinstance(measure, measures.Own)
            may_differ = (
                is_metric or isinstance(measure, measures.Boxes) or own[0] in self.traits.ranked
            )
            if not may_differ and actual[own[0]].shape != expected[own[0]].shape:
                continue
            sides = [[side[at] for at in own] for side in (actual, expected)]
            has_rows = self._batched.issuperset(own) and (case.by_row or not is_metric)
            has_rows &= all(each.shape[:1] == (case.batch,) for side in sides for each in side)
            for row in range(case.rows if has_rows else 1):
                index = slice(row, row + 1) if is_metric else row
                got, want = ([each[index] if has_rows else each for each in side] for side in sides)
                for mask in masks[:1] if has_rows and not may_differ else ():
                    if tasks.runs_over_tokens(want[0], mask[row], self.traits.names[own[0]]):
                        got, want = ([side[0][mask[row][-len(side[0]) :]]] for side in (got, want))
                is_void = not may_differ and (not want[0].numel() or bool(want[0].isnan().all()))
                score = Score(1, 0) if is_void else measure.score(got, want)
                if score.value < lowest.setdefault((measure.name, row), score).value:
                    lowest[measure.name, row] = score
        for (name, row), score in lowest.items():
            yield name, case.sources[row if case.by_row else 0], score

    def _powers(
        self, case: Case, actual: Outputs, expected: Outputs
    ) -> Iterator[tuple[str, tuple[float, float]]]:
        masks = [case.inputs[at] for at in self.traits.mask_inputs]
        for at in set(self._snr.takes(case)).difference(self.traits.ranked, self.traits.random):
            if expected[at].is_floating_point() and expected[at].shape == actual[at].shape:
                both = without_padding([actual[at], expected[at]], masks, case.inputs)
                if case.by_row and at in self._batched:
                    both = [each[: case.rows] for each in both]
                yield self.traits.names[at], _powers(*both)


def rounded_down(value: float) -> str:
    """So that a value under its limit never reads as the limit."""
    return f"{math.floor(round(value * 1e4, 6)) / 1e4:.4f}"


def _db(signal: float, noise: float) -> float:
    return snr.decibels(math.sqrt(noise / signal) if signal else noise and math.inf)


def _is_finite(output: Tensor) -> bool:
    return not output.is_floating_point() or bool(output.float().sum().isfinite())


def _powers(actual: Tensor, expected: Tensor) -> tuple[float, float]:
    got, want = actual.float(), expected.float()
    if (want.numel() and not float(want.min()) > limits.ROUNDED_MASK) or not _is_finite(want):
        usable = want.isfinite() & (want > limits.ROUNDED_MASK)
        if usable.any():
            got, want = got[usable], want[usable]
    signal, noise = (float(each.square().sum()) for each in (want, got - want))
    return signal, math.inf if math.isnan(noise) else noise


def _matches(judged: Judged, actual: Outputs, expected: Outputs) -> Iterator[Scored]:
    """Of a model that may differ by rounding alone."""
    case, outcome = judged.case, judged.outcome
    wrong = dict.fromkeys(range(len(case.sources)), Score(0, actual=_symptom(outcome)))
    if isinstance(outcome, Differs) and outcome.mismatch and outcome.mismatch.worst:
        got, want = actual[outcome.mismatch.output], expected[outcome.mismatch.output]
        worst = outcome.mismatch.worst
        wrong = dict.fromkeys(wrong, Score(0, 1, 0, str(worst.expected), str(worst.actual)))
        if case.by_row and got.shape == want.shape and got.shape[:1] == (case.batch,):
            errors = (got.double() - want.double()).abs().reshape(len(got), -1)
            rows = {*(errors > float(worst.allowed)).any(1).nonzero().flatten().tolist()}
            others = {row: Score(0, actual=outcome.symptom) for row in rows}
            wrong = others | {worst.index[0]: wrong[0]}
    for row, source in enumerate(case.sources):
        right = Score(1, not isinstance(outcome, Inconclusive))
        yield EXACT, source, wrong.get(row, right) if isinstance(outcome, Differs) else right


def _symptom(outcome: Outcome) -> str:
    return "" if isinstance(outcome, Match | Inconclusive) else outcome.symptom
