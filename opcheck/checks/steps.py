"""Following a model through a course, with its own state, beside the reference with its own."""

import math
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from opcheck.fx import tensors
from opcheck.inputs.state import Ends
from opcheck.judge import limits
from opcheck.judge.case import Case, Inputs, Judged, Origin, Outputs
from opcheck.judge.nearness import error_against, masked_in
from opcheck.judge.outcome import MATCH, Differs, Inconclusive, Match
from opcheck.judge.padding import without_padding
from opcheck.locate.failure import Failure
from opcheck.models.comparison import Comparison
from opcheck.models.loop import Carried, Course, Step, last_scores
from opcheck.models.model import Model
from opcheck.models.pairing import PairedFile
from opcheck.results import rules
from opcheck.results.base import number
from opcheck.results.steps import Steps

PROBE = "steps"

_DRIFT = (
    "Each call is right on the reference's state, but the small errors add up. Keep the state,"
    " and the nodes that update it, in a wider type, and look for a constant that was rounded."
)
_HIDDEN = "Look at how the file computes the state that the module keeps inside."


@dataclass(frozen=True)
class _Answered:
    """A model whose outputs are known already."""

    outputs: list[Tensor] | Differs

    def run(self, inputs: Inputs) -> list[Tensor] | Differs:
        return self.outputs


@dataclass
class Followed:
    """One course. ``judge`` is that of a single call, which gets the reference's state."""

    course: Course
    model: Model
    comparison: Comparison
    judge: Callable[[Case], Judged]
    ends: Ends
    own: Mapping[int, Tensor] = field(default_factory=dict)
    """The model's own values for inputs of the next call."""

    wrong: Judged | None = None
    """The first wrong step, if it is wrong on its true inputs and so can be placed."""
    failure: Failure | None = None
    """Else what only the steps together show."""
    first_wrong: int | None = None
    errors: list[float] = field(default_factory=list)
    kls: list[float] = field(default_factory=list)
    tokens: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """For each step, the reference's top tokens and the model's."""
    doubt: Inconclusive | None = None
    _history: list[Inputs] = field(default_factory=list)

    def run(self) -> None:
        course, loop, order = self.course, self.course.loop, list(self.ends.outputs.values())
        model = self.model
        if isinstance(model, PairedFile) and self.ends.kept:
            model = replace(model, kept=self.ends.kept, state={})
        for at, step in enumerate(self.comparison.reference.follow(course), course.start):
            actual = model.run([self.own.get(n, value) for n, value in enumerate(step.inputs)])
            if not isinstance(actual, Differs) and len(actual) == len(order):
                fed = {n: actual[order.index(output)] for output, n in loop.links.items()}
                self.own = {**self.own, **fed}
                self._measure(step, actual, order)
            if self.first_wrong is None and not self._judge(at, step, actual):
                return
            if isinstance(actual, Differs):
                return
        self._judge_language()

    def record(self, texts: Callable[["Followed"], tuple[str, ...]] | None = None) -> Steps:
        course, errors, links = self.course, self.errors, self.course.loop.links
        outputs, inputs = (
            {at: n for n, at in e.items()} for e in (self.ends.outputs, self.ends.inputs)
        )
        quarter = len(errors) // 4
        early, late = errors[quarter : 2 * quarter] or [math.inf], errors[-quarter:] or [0]
        least = max(limits.GROWING * statistics.median(early), limits.ERROR_OF_NO_WEIGHT)
        same = [float((want == got).float().mean()) for want, got in self.tokens]
        return Steps(
            count=max(course.start + len(errors), (self.first_wrong or 0) + 1),
            first_wrong=self.first_wrong,
            trigger=course.trigger,
            state={**{outputs[o]: inputs[at] for o, at in links.items()}, **self.ends.kept},
            errors=tuple(number(float(f"{error:.3g}")) for error in errors),
            grows=statistics.median(late) > least,
            top_token_agreement=statistics.fmean(same) if same else None,
            kl=number(statistics.fmean(self.kls)) if same else None,
            texts=texts(self) if texts and same and min(same) < 1 else (),
        )

    def _judge(self, at: int, step: Step, actual: list[Tensor] | Differs) -> bool:
        """Says whether to go on."""
        loop, comparison = self.course.loop, self.comparison
        carried = {n: Carried(output) for output, n in loop.links.items() if self._history}
        self._history.append([carried.get(n, value) for n, value in enumerate(step.inputs)])
        is_alone = not loop.is_hidden or len(self._history) == 1
        case = self._case(at, step, [step.inputs] if is_alone else [*self._history])
        judged = comparison.judge(case, _Answered(actual))
        if isinstance(judged.outcome, Match) or judged.level == "warning":
            return True
        if is_alone:
            if (forced := self.judge(case)).level == "error":
                self.wrong, self.first_wrong = forced, at
                return True
            if len(self._history) > 1 and judged.level == "error" and self._is_drift(forced):
                judged = comparison.judge(self._case(at, step, [*self._history]), _Answered(actual))
            else:
                judged = forced
        if judged.level == "error" and isinstance(outcome := judged.outcome, Differs):
            self.first_wrong = at
            if is_alone:
                outcome = replace(outcome, symptom="drifts away")
            self._fail(outcome, case.trigger, _DRIFT if is_alone else _HIDDEN)
        elif loop.is_hidden:
            self.doubt = judged.outcome if isinstance(judged.outcome, Inconclusive) else None
            return self.doubt is None
        else:
            # Rounding has carried the two sides apart, so both go on from the reference's state.
            self.own, self._history = {}, []
        return True

    def _is_drift(self, forced: Judged) -> bool:
        """Not where a choice that rounding flips is the cause, or where rounding is not known."""
        is_known = bool(self.comparison.traits.kind) or self.comparison.reference.rounds_over_steps
        return is_known and (forced.outcome == MATCH or forced.level == "warning")

    def _case(self, at: int, step: Step, steps: list[Inputs]) -> Case:
        course = self.course
        masks = [step.inputs[n] for n in course.loop.masks]
        trigger = f"step {at} {course.trigger}".strip()
        case = Case(PROBE, steps, self._origin, trigger, masks=masks)
        self.comparison.reference.remember(case, step.outputs)
        return case

    @property
    def _origin(self) -> Origin:
        """A quantized language model is judged by its tokens, unless a signal collapses."""
        is_quantized = "int" in self.comparison.traits.kind
        return "made up" if is_quantized and self.course.loop.logits is not None else "derived"

    def _measure(self, step: Step, actual: list[Tensor], order: list[int]) -> None:
        loop = self.course.loop
        masks = [step.inputs[at] for at in loop.masks]
        expected: Outputs = [step.outputs[at] for at in order]
        sides = (without_padding(each, masks, step.inputs) for each in (actual, expected))
        pairs = (map(tensors.to_array, pair) for pair in zip(*sides, strict=True))
        errors = (error_against(got, want, masked_in(want)) for got, want in pairs)
        self.errors.append(max(errors, default=0.0))
        if loop.logits is not None:
            want = last_scores(step.outputs[loop.logits]).double().log_softmax(-1)
            got = last_scores(actual[order.index(loop.logits)]).double().log_softmax(-1)
            if got.shape == want.shape:
                terms = torch.where(want > -math.inf, want.exp() * (want - got), 0)
                self.kls.append(max(0.0, float(terms.sum(-1).nan_to_num(math.inf).mean())))
                self.tokens.append((want.argmax(-1), got.argmax(-1)))

    def _judge_language(self) -> None:
        """By the plain run alone: the others are short, and their prompts are no language."""
        is_open = self.first_wrong is None and self.comparison.traits.kind
        if not (is_open and self.kls) or self.course.trigger:
            return
        error, warning = limits.KL
        if (kl := statistics.fmean(self.kls)) > warning:
            limit = error if kl > error else warning
            first = self.course.start + next(n for n, each in enumerate(self.kls) if each > limit)
            self.first_wrong = first if kl > error else None
            detail = f"the mean KL of the next token is {kl:.2g}, over {limit:g}"
            outcome = Differs(rules.TOO_NOISY, "gives other tokens", detail, output=0)
            self._fail(
                outcome, f"from step {first}", "", level="error" if kl > error else "warning"
            )

    def _fail(self, outcome: Differs, trigger: str, advice: str, level: str = "error") -> None:
        rule = rules.MODEL_ERROR if outcome.output is None else rules.MODEL_MISMATCH
        rule = outcome.rule if outcome.rule is rules.TOO_NOISY else rule
        fields = {"stage": "file", "party": "file", "probe": PROBE, "level": level}
        self.failure = Failure(
            outcome.finding(rule, trigger=trigger, advice=advice, **fields), outcome
        )
