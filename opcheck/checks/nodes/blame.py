"""Whose fault a node's failure is: ONNX's checker and reference evaluator decide."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx
import torch

from opcheck.checks.nodes.runner import Bench, Outcome, Trial, judge
from opcheck.exporter.lowering import Lowered
from opcheck.judge.compare import Difference, align, magnitudes, outside_tolerance
from opcheck.results import rules
from opcheck.runtimes.protocol import RuntimeFailure
from opcheck.support.errors import one_line

REFERENCE_SECONDS = 20.0
_UNDECIDED = "ONNX's checker and reference evaluator could not tell translation from runtime"


@dataclass(frozen=True)
class Attribution:
    stage: str
    evidence: str = ""


SIDES_WITH_PYTORCH = Attribution("runtime", "ONNX's reference evaluator sides with PyTorch.")
WRONG_TOO = Attribution("translation", "ONNX's reference evaluator gives the wrong answer too.")


def undecided(why: str) -> Attribution:
    return Attribution("translation", f"{_UNDECIDED}: {why}.")


def attribute(bench: Bench, trial: Trial, outcome: Outcome) -> Attribution:
    lowered = bench.lowered(trial.call)
    if outcome.rule is rules.UNTRANSLATABLE:
        return Attribution("translation")
    if not isinstance(lowered, Lowered):
        return Attribution("runtime", "With no ONNX between, front end and kernel look alike.")
    if complaint := _checker_complaint(lowered, outcome):
        return Attribution("translation", f"ONNX's checker rejects the translation: {complaint}")
    if outcome.rule is rules.MISSING_KERNEL:
        return Attribution("runtime", "ONNX's checker accepts the translation.")
    if bench.worker.runtime == "reference":
        return undecided("the reference evaluator is the runtime here")

    seconds = min(REFERENCE_SECONDS, bench.options.timeout)
    try:
        second = [t.clone() for t in bench.execute(lowered, trial.values, "reference", seconds)]
    except RuntimeFailure:
        return undecided("the reference evaluator cannot run it either")
    opinion = judge(trial, second)
    if not opinion.failed:
        return SIDES_WITH_PYTORCH
    if opinion.rule is outcome.rule is rules.WRONG_VALUES and not _alike(
        bench.execute(lowered, trial.values), second
    ):
        return undecided("the reference evaluator gives a third answer")
    return WRONG_TOO


def _checker_complaint(lowered: Lowered, outcome: Outcome) -> str:
    if outcome.rule is rules.WRONG_VALUES:
        return ""
    try:
        onnx.checker.check_model(lowered.declared, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        return one_line(str(error))
    return ""


def _alike(first: Sequence[torch.Tensor], second: Sequence[torch.Tensor]) -> bool:
    if isinstance(align(first, second), Difference):
        return False
    for one, other in zip(first, second, strict=True):
        share = max(1e-4, 8 * torch.finfo(one.dtype).eps) if one.is_floating_point() else 0.0
        if outside_tolerance(0, one, other, (share, share * magnitudes(other, other.dtype)[1])):
            return False
    return True
