"""Whose fault a node's failure is: ONNX's checker and reference evaluator decide."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import onnx
import torch

from opcheck.checks.nodes.runner import NodeRunner
from opcheck.exporter.lowering import Lowered
from opcheck.fx.call import Call
from opcheck.judge import limits
from opcheck.judge.compare import align, magnitudes, outside_tolerance
from opcheck.judge.excuses import Excuse
from opcheck.judge.node import NodeCase, judge_node
from opcheck.judge.outcome import MATCH, Differs, Inconclusive, Match
from opcheck.locate.failure import Failure, party_of
from opcheck.models.dynamo import REFERENCE_SECONDS, SIDES_WITH_PYTORCH
from opcheck.results import rules
from opcheck.runtimes.protocol import PYTHON, RuntimeFailure
from opcheck.support.errors import one_line

_UNDECIDED = "ONNX's checker and reference evaluator could not tell translation from runtime"


@dataclass(frozen=True)
class _Opinion:
    stage: str
    evidence: str = ""
    quoted_error: str = ""


class Blame:
    """Turns a difference into a failure with a stage. Equal calls share one second opinion."""

    def __init__(self, runner: NodeRunner) -> None:
        self._runner = runner
        self._known: dict[tuple[object, ...], tuple[_Opinion, NodeCase | None]] = {}

    def failure(
        self, call: Call, difference: Differs, case: NodeCase | None, probe: str, trigger: str
    ) -> Failure:
        key = ((case.call if case else call).signature, difference.rule, probe, trigger)
        if key not in self._known:
            # Only the first case is kept, since each holds activations.
            opinion = self._second_opinion(case, difference) if case else _Opinion("translation")
            if case and opinion.stage == "translation" and self._is_right_in_plain(case):
                opinion = _Opinion("runtime", "It is right in plain ONNX Runtime on the CPU.")
            self._known[key] = opinion, case
        opinion, case = self._known[key]
        shown = difference
        if difference.slight and opinion.stage == "runtime":
            Excuse.IMPRECISE_KERNEL.use()
            shown = replace(shown, rule=rules.IMPRECISE_KERNEL, symptom="is slightly imprecise")
        own = self._runner.exporter.translations.get(call.target)
        is_own = own is not None and opinion.stage == "translation"
        finding = shown.finding(
            level="warning" if probe == "edge" else shown.rule.level,
            stage=opinion.stage,
            probe=probe,
            trigger=trigger,
            attribution=opinion.evidence,
            attribution_error=opinion.quoted_error,
            party="translation" if is_own else party_of(opinion.stage),
            translation=_name_of(own) if is_own else "",
        )
        return Failure(finding, difference, case=case, op=call.op)

    def _is_right_in_plain(self, case: NodeCase) -> bool:
        """The reference evaluator has gaps and faults too, which must not clear another runtime."""
        runner, lowered = self._runner, self._runner.lowered(case.call)
        is_own = runner.worker.runtime in ("onnxruntime", "reference")
        if (is_own and PYTHON not in runner.options.runtime_settings) or not isinstance(
            lowered, Lowered
        ):
            return False
        with contextlib.suppress(RuntimeFailure):
            plain = runner.execute(lowered, case.values, "onnxruntime")
            return isinstance(judge_node(case, plain), Match)
        return False

    def _second_opinion(self, case: NodeCase, difference: Differs) -> _Opinion:
        runner, lowered = self._runner, self._runner.lowered(case.call)
        if difference.rule is rules.UNTRANSLATABLE:
            return _Opinion("translation")
        if not isinstance(lowered, Lowered):
            return _Opinion("runtime", "With no ONNX between, front end and kernel look alike.")
        if difference.rule is not rules.WRONG_VALUES and (complaint := _checker_complaint(lowered)):
            return _Opinion("translation", "ONNX's checker rejects the translation.", complaint)
        if difference.rule is rules.MISSING_KERNEL:
            return _Opinion("runtime", "ONNX's checker accepts the translation.")
        if runner.worker.runtime == "reference":
            return _undecided("the reference evaluator is the runtime here")

        seconds = min(REFERENCE_SECONDS, runner.options.timeout)
        try:
            second = [t.clone() for t in runner.execute(lowered, case.values, "reference", seconds)]
        except RuntimeFailure:
            return _undecided("the reference evaluator cannot run it either")
        opinion = judge_node(case, second)
        if isinstance(opinion, Inconclusive) and opinion.rule is rules.RANDOM:
            return _Opinion("translation", "It differs on PyTorch's own random numbers too.")
        if not isinstance(opinion, Differs):
            return _Opinion("runtime", SIDES_WITH_PYTORCH)
        if opinion.rule is difference.rule is rules.WRONG_VALUES and not _alike(
            runner.execute(lowered, case.values), second
        ):
            return _undecided("the reference evaluator gives a third answer")
        return _Opinion("translation", "ONNX's reference evaluator gives the wrong answer too.")


def _undecided(why: str) -> _Opinion:
    return _Opinion("translation", f"{_UNDECIDED}: {why}.")


def _name_of(translation: object) -> str:
    function = translation[0] if isinstance(translation, list | tuple) else translation
    return str(getattr(function, "__name__", getattr(function, "name", type(function).__name__)))


def _checker_complaint(lowered: Lowered) -> str:
    try:
        onnx.checker.check_model(lowered.declared, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        return one_line(str(error))
    return ""


def _alike(first: Sequence[torch.Tensor], second: Sequence[torch.Tensor]) -> bool:
    if isinstance(align(first, second), Differs):
        return False
    for one, other in zip(first, second, strict=True):
        share = 0.0
        if one.is_floating_point():
            last_digits = limits.SAME_WRONG_ANSWER_EPS * torch.finfo(one.dtype).eps
            share = max(limits.SAME_WRONG_ANSWER, last_digits)
        tolerance = share, share * magnitudes(other, other.dtype)[1]
        if outside_tolerance(0, one, other, tolerance) != MATCH:
            return False
    return True
