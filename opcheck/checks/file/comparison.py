"""A file and its reference, paired: running the whole file, judging it, and lining it up."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from opcheck.checks.cases import Case
from opcheck.checks.file import loudness, random_outputs
from opcheck.config.options import Options
from opcheck.judge.compare import align
from opcheck.judge.model import OutputJudge, gravest
from opcheck.judge.outcome import MATCH, Differs, Inconclusive, Match, Outcome
from opcheck.locate.file.lineup import LineUp
from opcheck.locate.file.matching import EXACT
from opcheck.locate.file.stepping import Stepper
from opcheck.locate.file.walk import Walk
from opcheck.models import pairing
from opcheck.models.candidates import TIMES_NODE_TIMEOUT
from opcheck.models.reference import Reference
from opcheck.models.trace import Trace
from opcheck.onnx_graph import narrow
from opcheck.onnx_graph.pieces import PieceRunner
from opcheck.results import rules
from opcheck.results.cures import SizePattern
from opcheck.runtimes.protocol import Array, Optimization, RuntimeFailure
from opcheck.support.errors import InputError
from opcheck.support.progress import OnProgress

_SLACK_OF_A_RIGHT_FILE = 1e-3
_ROUGHLY_DB = 60
_COLLAPSED_DB, _COLLAPSE_BY_DB = 3, 20
_PADDING = "The signal-to-noise ratios leave out the positions that the mask marks as padding."
_SYMPTOMS = {
    "missing-kernel": (rules.MISSING_KERNEL, "has no kernel in the runtime"),
    "crash": (rules.CRASH, "crashes the runtime"),
    "timeout": (rules.TIMEOUT, "does not finish in the runtime"),
}


@dataclass(frozen=True)
class Judged:
    """How the whole file did on one case."""

    case: Case
    outcome: Outcome
    level: str = "none"
    ratios: Sequence[loudness.Ratio] = ()
    failure: RuntimeFailure | None = None
    sizes: SizePattern | None = None


def rejected(failure: RuntimeFailure) -> Differs:
    rule, symptom = _SYMPTOMS.get(failure.kind, (rules.RUNTIME_ERROR, "is rejected by the runtime"))
    return Differs(rule, symptom, quoted_error=failure.text)


class Comparison:
    def __init__(
        self,
        reference: Reference,
        runner: PieceRunner,
        example: Case,
        options: Options,
        traced: bool = False,
        trace: Callable[[Sequence[Any]], Trace] | None = None,
    ) -> None:
        """``trace`` stands in for the reference's own method."""
        self._trace = trace or reference.trace
        self.reference, self.runner, self.example, self.options = (
            reference,
            runner,
            example,
            options,
        )
        self.file = runner.file
        self.maker = "pytorch" if traced else "file"
        """The party that wrote the file."""
        self.caveats: list[str] = []
        self.kind = narrow.kind_of_file(self.file)
        """How the file is meant to differ. Empty if it is not."""
        if self.kind in narrow.HALVES and reference.computes_in_half:
            self.kind = ""
        self.limits = loudness.Limits.of(self.kind, options.min_snr_db)
        self.pairing = self._paired(traced)
        self._usual: dict[str, float] = {}
        self._last: tuple[Case, OutputJudge] | None = None

    @property
    def is_plain(self) -> bool:
        """Whether the runtime is ONNX Runtime on the CPU."""
        chosen = self.options.runtime_settings.keys() & {"providers", "python"}
        return self.options.runtime == "onnxruntime" and not chosen

    def judge(
        self, case: Case, optimization: Optimization = "default", runner: PieceRunner | None = None
    ) -> Judged:
        level = "warning" if case.probe == "edge" else "error"
        runner = runner or self.runner
        try:
            arrays = runner.run_path(
                runner.file.path, self.pairing.feeds(case.inputs), optimization
            )
        except RuntimeFailure as failure:
            return Judged(case, rejected(failure), level, failure=failure)
        if len(case.expected) != len(self.example.expected):
            return Judged(
                case, Differs(rules.WRONG_SHAPE, "gives another number of outputs"), level
            )
        expected = self.pairing.expected(case.expected)
        actual = self.pairing.actual(arrays, expected)
        if self.kind:
            judged = self._judge_lossy(case, expected, actual, level)
            has_exact = len(self._lossy) < len(expected) and self.options.min_snr_db is None
            if has_exact and judged.level != "error":
                outcome = self._judge_of(case).compare(self._without_lossy(actual, expected))
                return Judged(case, outcome, level) if isinstance(outcome, Differs) else judged
            return judged
        outcome = self._judge_of(case).compare(actual)
        if self._random and not isinstance(outcome, Differs):
            outcome = self._with_random_outputs(case, outcome, runner, optimization)
        if isinstance(outcome, Differs) and self.options.min_snr_db is not None:
            return self._judge_lossy(case, expected, actual, level)
        return Judged(case, outcome, level if isinstance(outcome, Differs) else "none")

    def is_roughly_right(self, case: Case) -> bool:
        """Cheap, since it does not ask how far rounding moves the reference."""
        try:
            arrays = self.runner.run_path(
                self.file.path, self.pairing.feeds(case.inputs), "default"
            )
        except RuntimeFailure:
            return False
        if self.kind or len(case.expected) != len(self.example.expected):
            return self.judge(case).level != "error"
        actual = self.pairing.actual(arrays, self.pairing.expected(case.expected))
        return all(ratio.db > _ROUGHLY_DB for ratio in self.ratios(case, actual))

    def ratios(self, case: Case, actual: Sequence[Tensor]) -> list[loudness.Ratio]:
        expected = self.pairing.expected(case.expected)
        names = {at: name for name, at in self.pairing.inputs.items()}
        for at, value in enumerate(case.inputs):
            if "mask" in f"{self.reference.input_names[at]} {names.get(at)}".lower():
                kept = [loudness.without_padding(each, value) for each in expected]
                if any(new is not old for new, old in zip(kept, expected, strict=True)):
                    expected, actual = kept, [loudness.without_padding(a, value) for a in actual]
                    self.caveats += [_PADDING] * (case.probe in ("example", "user"))
        found = loudness.ratios(list(self.pairing.outputs), expected, actual, self._chosen)
        return [ratio for at, ratio in enumerate(found) if at not in self._random]

    def line_up(self, judged: Judged, search: bool, progress: OnProgress) -> Walk:
        inputs = judged.case.inputs
        trace, feeds = self._trace(inputs), self.pairing.feeds(inputs)
        outputs = self.pairing.outputs.items()
        lineup = LineUp(
            Stepper(self.runner),
            trace,
            {name: (feeds[name], position) for name, position in self.pairing.inputs.items()},
            {name: trace.outputs[at] for name, at in outputs if at < len(trace.outputs)},
            slack=EXACT if search else _SLACK_OF_A_RIGHT_FILE,
            file_runs=judged.failure is None,
        )
        return lineup.run(search, self.options.timeout * TIMES_NODE_TIMEOUT, progress)

    def _judge_lossy(
        self, case: Case, expected: list[Tensor], actual: list[Tensor], level: str
    ) -> Judged:
        aligned = align(expected, actual)
        if isinstance(aligned, Differs):
            if aligned.rule is rules.WRONG_SHAPE and aligned.output in self._chosen:
                detail = f"the size of output {aligned.output} follows a choice that rounding moves"
                return Judged(case, Inconclusive(rules.ILL_CONDITIONED, detail))
            return Judged(case, aligned, level)
        if not (ratios := self.ratios(case, actual)):
            return Judged(case, Inconclusive(rules.RANDOM))
        names = list(self.pairing.outputs)
        levels = {ratio: ratio.level(self.limits) for ratio in ratios}
        worst = min(ratios, key=lambda r: (levels[r] != "error", levels[r] == "none", r.grade))
        if case is self.example:
            self._usual = {ratio.name: ratio.grade for ratio in ratios}
        if levels[worst] != "none" and case.probe not in ("example", "user"):
            # The file was not calibrated for made-up inputs, so only a collapse counts there.
            usual = min(self._usual.get(worst.name, 0), _ROUGHLY_DB)
            least = max(min(_COLLAPSED_DB, self.limits.error), usual - _COLLAPSE_BY_DB)
            is_label = not expected[names.index(worst.name)].is_floating_point()
            has_collapsed = worst.db < (_COLLAPSED_DB if is_label else least)
            levels[worst] = levels[worst] if has_collapsed else "none"
        if levels[worst] == "none":
            return Judged(case, MATCH, ratios=ratios)
        symptom, detail = _noise_in_words(worst, self.limits, levels[worst])
        outcome = Differs(rules.TOO_NOISY, symptom, detail, output=names.index(worst.name))
        return Judged(case, outcome, level if levels[worst] == "error" else "warning", ratios)

    def _with_random_outputs(
        self, case: Case, steady: Outcome, runner: PieceRunner, optimization: Optimization
    ) -> Outcome:
        """Draws cost a run each, so only the example gets them."""
        drawn: Outcome = Inconclusive(rules.RANDOM)
        if case is self.example:
            sides = self.reference, self.pairing, runner, optimization
            drawn = random_outputs.compared(case, self._random, *sides)
        if len(self._random) == len(self.pairing.outputs):
            return drawn
        if isinstance(drawn, Inconclusive):
            drawn = Match(f"Outputs {sorted(self._random)} are random, and draws did not tell.")
        return gravest([steady, drawn])

    def _without_lossy(self, actual: list[Tensor], expected: list[Tensor]) -> list[Tensor]:
        return [expected[at] if at in self._lossy else got for at, got in enumerate(actual)]

    def _judge_of(self, case: Case) -> OutputJudge:
        if self._last is None or self._last[0] is not case:
            judge = OutputJudge(
                self.pairing.expected(case.expected),
                lambda: map(self.pairing.expected, self.reference.noise(case.inputs)),
                tolerance=self.options.tolerance,
                skipped=self._random,
            )
            self._last = case, judge
        return self._last[1]

    @cached_property
    def _random(self) -> set[int]:
        reached = self.file.downstream(lambda node: node.is_random)
        return {at for at, name in enumerate(self.pairing.outputs) if name in reached}

    @cached_property
    def _lossy(self) -> set[int]:
        exact = narrow.exact_outputs(self.file)
        return {at for at, name in enumerate(self.pairing.outputs) if name not in exact}

    @cached_property
    def _chosen(self) -> set[int]:
        choices = ("TopK", "NonMaxSuppression")
        reached = self.file.downstream(lambda node: node.op_type in choices)
        return {at for at, name in enumerate(self.pairing.outputs) if name in reached}

    def _paired(self, traced: bool) -> pairing.Pairing:
        reference, file, options = self.reference, self.file, self.options
        orders = pairing.input_orders(
            file, reference.input_names, reference.example, options.input_map
        )
        if traced:
            orders = [o for o in orders if list(o.values()) == sorted(o.values())] or orders
        tried: list[tuple[float, pairing.Pairing]] = []
        for inputs in orders:
            arrays: list[Array] | None = None
            with contextlib.suppress(RuntimeFailure):
                feeds = pairing.Pairing(file, inputs, {}).feeds(reference.example)
                arrays = self.runner.run_path(file.path, feeds, "default")
            sides = reference.output_names, self.example.expected, arrays
            outputs = pairing.pair_outputs(file, *sides, options.output_map, traced)
            tried.append(
                (self._nearness(pairs := pairing.Pairing(file, inputs, outputs), arrays), pairs)
            )
            if tried[-1][0] > (30 if self.kind else 80):
                break
        db, best = max(tried, key=lambda each: each[0])
        # Another order must be clearly right, or the nearest of many wrong ones would be blamed.
        best = best if db > max(10, tried[0][0] + 10) else tried[0][1]
        self.caveats += _remarks(best, reference, guessed=best is not tried[0][1])
        if db < _ROUGHLY_DB and len(best.outputs) > 1:
            with contextlib.suppress(RuntimeFailure, InputError):
                self.caveats += self._crossed_names(best)
        return best

    def _crossed_names(self, named: pairing.Pairing) -> list[str]:
        """A remark, if the outputs are right but for their names."""
        file, expected = self.file, self.example.expected
        arrays = self.runner.run_path(file.path, named.feeds(self.example.inputs), "default")
        by_value = pairing.pair_outputs(file, [""] * len(expected), expected, arrays, {}, False)
        if self._nearness(pairing.Pairing(file, named.inputs, by_value), arrays) < _ROUGHLY_DB:
            return []
        names = self.reference.output_names
        crossed = {name: at for name, at in by_value.items() if named.outputs.get(name) != at}
        listed = ", ".join(f"{name} holds {names[at] or at}" for name, at in crossed.items())
        return [f"The file is right but for the names of its outputs: {listed}."] * bool(crossed)

    def _nearness(self, pairs: pairing.Pairing, arrays: list[Array] | None) -> float:
        if arrays is None:
            return -math.inf
        expected = pairs.expected(self.example.expected)
        found = loudness.ratios(list(pairs.outputs), expected, pairs.actual(arrays, expected))
        return min((ratio.db for ratio in found), default=-math.inf)


def _noise_in_words(ratio: loudness.Ratio, limits: loudness.Limits, level: str) -> tuple[str, str]:
    if ratio.has_lost_channel and ratio.db >= limits.error:
        return "loses a channel", (
            f"{ratio.name}{ratio.channel} is at {ratio.channel_db:.1f} dB, though all of the output"
            f" is at {ratio.db:.1f} dB"
        )
    if ratio.db == -math.inf:
        return "gives NaN or infinity", f"output {ratio.name} is not finite where it should be"
    if ratio.is_relabelled and ratio.db >= limits.warning:
        return "gives other labels", f"most of output {ratio.name} differs"
    limit = limits.error if level == "error" else limits.warning
    return "is too noisy", (
        f"output {ratio.name} has a signal-to-noise ratio of {ratio.db:.1f} dB, under {limit:g}"
    )


def _remarks(pairs: pairing.Pairing, reference: Reference, guessed: bool) -> list[str]:
    remarks = []
    if guessed:
        names = reference.input_names
        listed = ", ".join(f"{name} = {names[at] or at}" for name, at in pairs.inputs.items())
        remarks.append(f"The inputs are in another order. By their effect, they are {listed}.")
    names = reference.output_names
    positions = list(pairs.outputs.values())
    if positions != sorted(positions) and not all(names[at] for at in positions):
        listed = ", ".join(f"{name} = {names[at] or at}" for name, at in pairs.outputs.items())
        remarks.append(f"The outputs are in another order. By their values, they are {listed}.")
    if lacking := [name or str(at) for at, name in enumerate(names) if at not in positions]:
        remarks.append(f"The file lacks these outputs of the reference: {', '.join(lacking)}.")
    if extra := [name for name in pairs.file.output_names if name not in pairs.outputs]:
        remarks.append(f"The reference has nothing to compare with: {', '.join(extra)}.")
    return remarks
