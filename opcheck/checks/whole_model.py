"""The one check of a whole model against its reference, case after case."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import replace

from opcheck.checks.declared_shapes import untrue_shape
from opcheck.checks.record import RunRecord
from opcheck.checks.steps import PROBE, Followed
from opcheck.exporter.observed import Guard
from opcheck.fx import tensors
from opcheck.inputs.cases import Cases
from opcheck.inputs.courses import Courses
from opcheck.judge import limits
from opcheck.judge.case import Case, Judged
from opcheck.judge.outcome import Differs, Inconclusive, Match
from opcheck.locate.failure import Failure, add_failure
from opcheck.locate.locator import Locator
from opcheck.locate.size_search import SizeSearch, is_of_size
from opcheck.models.comparison import Comparison
from opcheck.models.model import Model
from opcheck.results import messages, rules
from opcheck.results.records import Result, Verdict
from opcheck.support import debug

# Each keeps the reference's outputs, and each that fails may cost a search.
_MOST_KEPT_OF_THE_USERS = 4


class WholeModel:
    """Gathers the outcomes of all cases into the model's one result."""

    def __init__(
        self, model: Model, comparison: Comparison, locator: Locator, record: RunRecord
    ) -> None:
        self._model, self._comparison, self._locator = model, comparison, locator
        self._record = record
        self._compared_on: dict[str, None] = {}
        self._is_proved = self._steps_fail = False
        self._notable: dict[str, tuple[float, Judged]] = {}
        self._doubts: dict[Inconclusive, Case] = {}
        self.judged: list[Judged] = []
        """The cases in order, but for most of the user's and those that repeat a failure."""
        self.failures: list[Failure] = []
        self.remarks: dict[str, None] = {}

    @property
    def verdict(self) -> Verdict:
        """On the values alone, whatever else the model is warned of."""
        if self._steps_fail or any(each.level != "none" for each in self.judged):
            return "fail"
        return "pass" if self._is_proved else "bypass"

    @property
    def ran_example(self) -> bool:
        return any(each.case.probe == "example" and not each.failure for each in self.judged)

    @property
    def _is_wrong(self) -> bool:
        return any(each.level == "error" for each in self.judged)

    def judge(self, case: Case) -> Judged:
        """Leaves no mark on the result."""
        comparison, model = self._comparison, self._model
        labels = [tensors.is_integer(output) for output in comparison.expected(case)]
        if any(labels) and not (comparison.traits.kind or comparison.traits.random):
            # A label that flips is settled at its node for far less than measuring rounding costs.
            hasty = comparison.judge(case, model, in_haste=True)
            if isinstance(wrong := hasty.outcome, Differs) and wrong.mismatch:
                hasty = (
                    self._locator.settle(hasty, model) if labels[wrong.mismatch.output] else hasty
                )
            if isinstance(hasty.outcome, Match):
                return hasty
        return self._repeated(self._locator.settle(comparison.judge(case, model), model))

    def _repeated(self, judged: Judged) -> Judged:
        """A fault that comes and goes would be blamed on whatever is changed next."""
        wrong, traits = judged.outcome, self._comparison.traits
        is_plain = not (self._is_wrong or traits.kind or traits.noisy or judged.case.probe == PROBE)
        if not (isinstance(wrong, Differs) and wrong.mismatch and is_plain):
            return judged
        again = self._comparison.judge(judged.case, self._model).outcome
        now = again.mismatch.count if isinstance(again, Differs) and again.mismatch else 0
        if now and abs(now - wrong.mismatch.count) <= 1 + limits.SAME_ERROR_AGAIN * now:
            return judged
        symptom = "gives wrong values that change from run to run"
        return replace(judged, outcome=replace(wrong, rule=rules.UNREPEATABLE, symptom=symptom))

    def _judge_roughly(self, case: Case) -> Judged:
        """Once the model is known to be wrong, a gross error needs no measuring."""
        hasty = self._comparison.judge(case, self._model, in_haste=True)
        mismatch = hasty.outcome.mismatch if isinstance(hasty.outcome, Differs) else None
        is_open = mismatch and float(mismatch.excess) < limits.GROSS_EXCESS
        return self.judge(case) if is_open else hasty

    def count(self, real: Iterable[Case]) -> None:
        """Judge each, and look no further."""
        for case in real:
            failed = sum(each.level == "error" for each in self.judged if each.case.sources)
            # From here on, the user's cases are only counted.
            is_settled = failed >= _MOST_KEPT_OF_THE_USERS
            self._enter(
                self._comparison.judge(case, self._model, True) if is_settled else self.judge(case)
            )

    def check(self, real: Iterable[Case], made_up: Iterable[Case], courses: Courses | None) -> None:
        """A model that is wrong anyway needs no more made-up inputs."""
        self.count(real)
        notable = {id(each): each for _, each in self._notable.values()}
        self.judged += (e for e in notable.values() if all(e is not old for old in self.judged))
        self.judged += filter(None, [self._comparison.agreement.verdict()])
        for case in () if self._is_wrong else made_up:
            if all(e.level == "none" or e.case.trigger != case.trigger for e in self.judged):
                self._enter(self.judge(case))
            if self._is_wrong:
                break
        if courses and "example" in self._record.options.probes:
            self._follow(courses)
        self._conclude()
        self.failures = [*self._locator.locate(self.judged), *self.failures]

    def find_sizes_that_work(self, cases: Cases, guards: Sequence[Guard] = ()) -> None:
        """Of the first failure at another size. Noise that crosses its limit has no pattern."""
        failure = next(filter(is_of_size, self.failures), None)
        if failure and self.judged[0].level == "none":
            deadline = time.monotonic() + self._record.options.timeout
            search = SizeSearch(
                cases.sizes, cases.sizes.axes, self._judge_roughly, guards, deadline
            )
            at = self.failures.index(failure)
            self.failures[at : at + 1] = search.explained(failure)

    def enter_result(self, cases: Cases, quoted_error: str = "") -> None:
        record, comparison = self._record, self._comparison
        record.sizes_tried = cases.sizes.tried(each.case for each in self.judged)
        record.caveats += [*comparison.reference.caveats, *cases.sizes.caveats]
        record.caveats += (caveat for each in comparison.criteria for caveat in each.caveats)
        record.caveats += [
            f"The whole model's comparison on {case.trigger or 'the example'} is inconclusive:"
            f" {why.detail or why.rule.title}."
            for why, case in self._doubts.items()
            if self._is_proved
        ]
        record.not_compared = self.verdict == "bypass" and bool(self.judged)
        record.results.append(self._result(quoted_error))

    def _result(self, quoted_error: str) -> Result:
        origin, compared_on = self._record.origin, tuple(self._compared_on)
        if self.failures:
            # What failing nodes explain is in their results already, so the rest comes first.
            findings = [failure.finding for failure in self.failures]
            ranked = sorted(findings, key=lambda finding: finding.explained_by_nodes)
            location = next(iter(min(ranked, key=messages.gravity).suspect_locations), origin)
            return messages.failed(ranked, "model", location=location, compared_on=compared_on)
        if not self._is_proved:
            none = Inconclusive(rules.NO_VALID_INPUTS, "the chosen probes have none for it")
            why = next(iter(self._doubts), none)
            return messages.bypassed(why.rule, "model", why.detail, location=origin)
        tried = self._record.sizes_tried.items()
        sizes = ", ".join(f"{name} from {each[0]} to {each[-1]}" for name, each in tried)
        remarks = filter(None, [*self.remarks, sizes and f"Sizes tried: {sizes}."])
        fields = {"compared_on": compared_on, "quoted_error": quoted_error}
        return messages.passed(rules.MODEL_PASS, "model", " ".join(remarks), **fields)

    def _enter(self, judged: Judged) -> None:
        case, outcome = judged.case, judged.outcome
        self._comparison.observe(judged)
        alike = [e for e in self.judged if e.case.probe == "user" and e.level == judged.level]
        if case.probe != "user" or len(alike) < _MOST_KEPT_OF_THE_USERS:
            self.judged.append(judged)
        elif judged.level == "none" and judged.ratios:
            # A wrong node, or an overflow that the runtime hides, may show on these alone.
            floats = (x for x in case.inputs if tensors.is_inexact(x) and x.numel())
            largest = max((float(x.abs().max()) for x in floats), default=0.0)
            for what, size in (("noise", -min(r.db for r in judged.ratios)), ("values", largest)):
                if what not in self._notable or size > self._notable[what][0]:
                    self._notable[what] = size, judged
        # Zeros, say, may match whatever the model does.
        counts = case.probe != "edge"
        if isinstance(outcome, Inconclusive):
            has_room = not case.sources or len(self._doubts) < _MOST_KEPT_OF_THE_USERS
            if counts and has_room and (case.is_real or outcome.rule is not rules.RANDOM):
                self._doubts.setdefault(outcome, case)
            return
        if counts or case.origin == "unusual" or judged.level != "none":
            self._compared_on[case.probe] = None
        if isinstance(outcome, Match) and counts:
            self._is_proved = True
            if len(self.remarks) < _MOST_KEPT_OF_THE_USERS:
                self.remarks[outcome.remark] = None
            if untrue := untrue_shape(self._model, case, self._comparison.expected(case)):
                add_failure(self.failures, untrue)

    def _follow(self, courses: Courses) -> None:
        """The first run always, since it tells the step. Further ones until one is wrong."""
        record, comparison = self._record, self._comparison
        for course in () if comparison.traits.random else courses:
            followed = Followed(course, self._model, comparison, self.judge, courses)
            with debug.timed(f"{course.count} steps {course.trigger}".strip()):
                followed.run()
            if record.steps is None or followed.first_wrong is not None:
                record.steps = followed.record()
            self._compared_on[PROBE] = None
            if followed.doubt:
                self._doubts.setdefault(followed.doubt, Case(PROBE, [], trigger="its later steps"))
            if followed.wrong and not (followed.first_wrong == 0 and self._is_wrong):
                self._enter(followed.wrong)
            if followed.failure and not self._is_wrong:
                self._steps_fail = True
                self.failures.append(followed.failure)
            if followed.first_wrong is not None or self._is_wrong:
                break
        record.caveats += courses.caveats

    def _conclude(self) -> None:
        outcome = self._comparison.conclude()
        if isinstance(outcome, Differs):
            finding = outcome.finding(stage="file", probe="user", party="file")
            self.failures.append(Failure(finding, outcome))
        elif isinstance(outcome, Match):
            self.remarks[outcome.remark] = None
        else:
            self._is_proved, self._doubts = False, {outcome: self.judged[0].case}
