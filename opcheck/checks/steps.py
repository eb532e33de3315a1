"""Following a model through a course, with its own state, beside the reference with its own."""

import math
import statistics
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from torch import Tensor

from opcheck.fx import tensors
from opcheck.inputs.courses import Courses
from opcheck.judge import limits
from opcheck.judge.case import Case, Inputs, Judged, Origin, Outputs
from opcheck.judge.measures import token_scores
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
_TOO_NARROW = "Give the costliest layers more bits. --min-agreement sets a limit of your own."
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
    courses: Courses

    wrong: Judged | None = None
    """The first wrong step, if it is wrong on its true inputs and so can be placed."""
    failure: Failure | None = None
    """Else what only the steps together show."""
    first_wrong: int | None = None
    errors: list[float] = field(default_factory=list)
    kls: list[float] = field(default_factory=list)
    same: list[float] = field(default_factory=list)
    """For each step, the share of the rows whose top token is the reference's."""
    texts: tuple[str, ...] | None = None
    doubt: Inconclusive | None = None
    _history: list[Inputs] = field(default_factory=list)
    """The calls since both sides last had the same state."""
    _own: Mapping[int, Tensor] = field(default_factory=dict)
    _written: list[Tensor] = field(default_factory=list)

    def run(self) -> None:
        course, model, self._own = self.course, self.model, self.course.own
        if isinstance(model, PairedFile) and self.courses.ends.kept:
            model = replace(model, kept=self.courses.ends.kept, state={})
        for at, step in enumerate(self.comparison.reference.follow(course), course.start):
            inputs = [self._own.get(n, value) for n, value in enumerate(step.inputs)]
            actual = model.run(inputs)
            if outputs := self._placed(actual):
                self._own = {**self._own, **{n: outputs[o] for o, n in course.loop.links.items()}}
                self._measure(step, Step(inputs, outputs))
            if (self.first_wrong is None and not self._judge(at, step, actual)) or not outputs:
                return
        self._judge_language()

    def record(self) -> Steps | None:
        course, errors, ends = self.course, self.errors, self.courses.ends
        outputs, inputs = ({at: n for n, at in e.items()} for e in (ends.outputs, ends.inputs))
        state = {outputs[output]: inputs[at] for output, at in course.loop.links.items()}
        quarter = len(errors) // 4
        early, late = errors[quarter : 2 * quarter] or [math.inf], errors[-quarter:] or [0]
        least = max(limits.GROWING * statistics.median(early), limits.ERROR_OF_NO_WEIGHT)
        steps = Steps(
            count=max(course.start + len(errors), (self.first_wrong or 0) + 1),
            first_wrong=self.first_wrong,
            trigger=course.trigger,
            state=state | dict(ends.kept),
            errors=tuple(number(float(f"{error:.3g}")) for error in errors),
            grows=statistics.median(late) > least,
            top_token_agreement=statistics.fmean(self.same) if self.same else None,
            kl=number(statistics.fmean(self.kls)) if self.kls else None,
            texts=self.texts or (),
        )
        return steps if steps.state else None

    def _placed(self, actual: list[Tensor] | Differs) -> Outputs:
        """The model's outputs where the reference has them. Empty if it gave none."""
        order = list(self.courses.ends.outputs.values())
        if isinstance(actual, Differs) or len(actual) != len(order):
            return []
        placed = dict(zip(order, actual, strict=True))
        return [placed.get(at) for at in range(max(order) + 1)]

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
        elif self._origin != "made up":
            # Rounding has carried the two sides apart, so both go on from the reference's state.
            self._own, self._history = {}, []
        return True

    def _is_drift(self, forced: Judged) -> bool:
        """Not where a choice that rounding flips is the cause, or where rounding is not known."""
        is_known = bool(self.comparison.traits.kind) or self.comparison.reference.rounds_over_steps
        if self._origin == "made up":  # Then the KL says whether it has gone too far.
            return False
        return is_known and (forced.outcome == MATCH or forced.level == "warning")

    def _case(self, at: int, step: Step, steps: list[Inputs]) -> Case:
        course, loop = self.course, self.course.loop
        masks = [step.inputs[n] for n in loop.masks]
        trigger = f"step {at} {course.trigger}".strip()
        # Attention idles on a text's first token, whose values are so small that noise drowns them.
        is_lone = bool(loop.past) and loop.seen(step.inputs) + loop.length(step.inputs) == 1
        only_finite = is_lone and self._origin == "made up"
        case = Case(PROBE, steps, self._origin, trigger, masks=masks, only_finite=only_finite)
        self.comparison.reference.remember(case, step.outputs)
        return case

    @property
    def _origin(self) -> Origin:
        """A quantized language model is judged by its tokens, unless a signal collapses."""
        is_quantized = "int" in self.comparison.traits.kind
        return "made up" if is_quantized and self.course.loop.logits is not None else "derived"

    def _measure(self, step: Step, own: Step) -> None:
        loop = self.course.loop
        masks = [step.inputs[at] for at in loop.masks]
        sides = (without_padding(each.outputs, masks, step.inputs) for each in (own, step))
        pairs = (map(tensors.to_array, p) for p in zip(*sides, strict=False) if p[0] is not None)
        errors = (error_against(got, want, masked_in(want)) for got, want in pairs)
        self.errors.append(max(errors, default=0.0))
        if loop.logits is None or own.outputs[loop.logits].shape != step.outputs[loop.logits].shape:
            return
        same, kl = token_scores(*(last_scores(each.outputs[loop.logits]) for each in (own, step)))
        self.same.append(float(same.float().mean()))
        self.kls.append(float(kl.mean()))
        self._written.append(step.inputs[loop.data or 0])
        if self.texts is None and not (same.all() or self.course.trigger or loop.is_hidden):
            row = int((~same).nonzero()[0])
            before = [int(token) for each in self._written for token in each[row].flatten()]
            self.texts = self.courses.texts(row, before, *self._continued(step, own, row))

    def _continued(self, step: Step, own: Step, row: int) -> Iterator[list[int]]:
        """What each side writes from here on, if left alone."""
        course = replace(self.course, start=0, count=limits.SHOWN_TOKENS - 1)
        logits = course.loop.logits or 0

        def run(inputs: Inputs) -> Outputs | None:
            return self._placed(self.model.run(inputs)) or None

        theirs = self.comparison.reference.follow(
            replace(course, first=course.after(step, 0) or [])
        )
        ours = course.followed(run, course.after(own, 0) or [], 0, math.inf)[0]
        for steps in ([step, *theirs], [own, *ours]):
            yield [int(last_scores(each.outputs[logits])[row].argmax()) for each in steps]

    def _judge_language(self) -> None:
        """By the plain run alone: the others are short, and their prompts are no language."""
        options, is_narrow = self.comparison.options, self.comparison.traits.kind
        if self.first_wrong is not None or self.course.trigger or not (is_narrow and self.kls[1:]):
            return
        if (least := options.min_agreement) is not None:
            values, (error, warning) = [-each for each in self.same], (-least, -least)
            text = "the top token is the same in {:.1%} of the steps, under {:.1%}"
        elif options.min_snr_db is None:
            values, (error, warning) = self.kls, limits.KL
            text = "the mean KL of the next token is {:.2g}, over {:g}"
        else:
            return
        if (mean := statistics.fmean(values)) > warning:
            level, limit = ("error", error) if mean > error else ("warning", warning)
            first = self.course.start + next(n for n, each in enumerate(values) if each > limit)
            self.first_wrong = first if level == "error" else None
            detail = text.format(abs(mean), abs(limit))
            outcome = Differs(rules.ANSWERS_CHANGE, "gives other tokens", detail, output=0)
            self._fail(outcome, f"from step {first}", _TOO_NARROW, level)

    def _fail(self, outcome: Differs, trigger: str, advice: str, level: str = "error") -> None:
        rule = rules.MODEL_ERROR if outcome.output is None else rules.MODEL_MISMATCH
        rule = outcome.rule if outcome.rule in (rules.TOO_NOISY, rules.ANSWERS_CHANGE) else rule
        fields = {"stage": "file", "party": "file", "probe": PROBE, "level": level}
        finding = outcome.finding(rule, trigger=trigger, advice=advice, **fields)
        self.failure = Failure(finding, outcome)
