"""One call on one set of inputs: lowered, run in the runtime, and judged."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from opcheck.config.options import Options, Tolerance
from opcheck.exporter.fx_packing import PackedCall, pack_call
from opcheck.exporter.lowering import Lowered, lower
from opcheck.exporter.steps import Exporter
from opcheck.fx import tensors
from opcheck.fx.call import Call
from opcheck.fx.graph import run_call, subgraphs_of
from opcheck.judge import instability, op_traits
from opcheck.judge.compare import Difference, align
from opcheck.judge.model import OutputJudge, Precision
from opcheck.judge.node import judge_values
from opcheck.results import rules
from opcheck.results.records import Mismatch
from opcheck.runtimes.protocol import RuntimeFailure
from opcheck.runtimes.registry import OPENVINO_FX
from opcheck.runtimes.worker.client import Worker
from opcheck.support.errors import root_cause

_FAILURES = {
    "error": (rules.RUNTIME_ERROR, "is rejected by the runtime"),
    "missing-kernel": (rules.MISSING_KERNEL, "has no kernel in the runtime"),
    "untranslatable": (rules.UNTRANSLATABLE, "cannot be converted by OpenVINO"),
    "crash": (rules.CRASH, "crashes the runtime"),
    "timeout": (rules.TIMEOUT, "does not finish in the runtime"),
}


@dataclass(frozen=True)
class Trial:
    """A call with its inputs and eager PyTorch's output."""

    call: Call
    values: Sequence[Any]
    output: Any
    tolerance: Tolerance | None = None
    may_overflow: bool = False


@dataclass(frozen=True)
class Outcome:
    rule: rules.Rule
    summary: str = ""
    mismatch: Mismatch | None = None
    slight: bool = False

    @property
    def failed(self) -> bool:
        return self.rule.level != "none"

    @classmethod
    def of(cls, problem: Difference | RuntimeFailure) -> "Outcome":
        if isinstance(problem, Difference):
            return cls(problem.rule, problem.summary, problem.mismatch, problem.slight)
        rule, summary = _FAILURES[problem.kind]
        return cls(rule, f"{summary}: {problem.text}")


AGREED = Outcome(rules.NODE_PASS)


class Bench:
    def __init__(self, exporter: Exporter, worker: Worker, options: Options) -> None:
        self.exporter = exporter
        self.worker = worker
        self.options = options
        self.takes_onnx = worker.runtime != OPENVINO_FX
        self._lowered: dict[str, Lowered | PackedCall | Outcome] = {}
        self._hung: dict[str, Outcome] = {}

    def lowered(self, call: Call) -> Lowered | PackedCall | Outcome:
        """The call's ONNX, or why there is none."""
        if call.signature not in self._lowered:
            try:
                self._lowered[call.signature] = (
                    lower(call, self.exporter) if self.takes_onnx else pack_call(call)
                )
            except Exception as error:
                self._lowered[call.signature] = self._untranslatable(call, error)
        return self._lowered[call.signature]

    def too_large(self, size: int) -> Outcome | None:
        limit = self.options.memory_limit_gb
        if size <= limit * 1e9:
            return None
        return Outcome(rules.TOO_LARGE, f"{size / 1e9:.3g} GB, and memory_limit_gb is {limit:g}")

    def attempt(self, trial: Trial) -> Outcome:
        call = trial.call
        lowered = self._hung.get(call.signature) or self.lowered(call)
        if isinstance(lowered, Outcome):
            return lowered
        try:
            actual = self.execute(lowered, trial.values)
        except RuntimeFailure as failure:
            outcome = Outcome.of(failure)
            if failure.kind == "timeout":
                self._hung[call.signature] = outcome
            if failure.kind == "missing-kernel":
                dtypes = ", ".join(sorted(map(tensors.dtype_name, call.dtypes)))
                outcome = Outcome(outcome.rule, f"has no kernel for {dtypes} in {failure.text}")
        else:
            outcome = judge(trial, actual)
        if outcome.failed and op_traits.is_undefined(call, trial.values):
            return Outcome(rules.NO_VALID_INPUTS, "PyTorch promises nothing on the inputs tried")
        return outcome

    def execute(
        self,
        lowered: Lowered | PackedCall,
        values: Sequence[Any],
        runtime: str | None = None,
        timeout: float | None = None,
    ) -> list[torch.Tensor]:
        """The outputs, valid until the worker's next run."""
        outputs = self.worker.run(
            lowered.runnable,
            lowered.feeds(values),
            timeout=timeout or self.options.timeout,
            runtime=runtime,
        )
        return list(map(tensors.from_array, outputs))

    def _untranslatable(self, call: Call, error: Exception) -> Outcome:
        if self.takes_onnx and not self.exporter.registry.is_registered(call.target):
            return Outcome(rules.UNTRANSLATABLE, "has no ONNX translation")
        return Outcome(rules.UNTRANSLATABLE, f"cannot be translated: {root_cause(error)}")


def judge(trial: Trial, actual: Sequence[torch.Tensor]) -> Outcome:
    call = trial.call
    expected = align(call.select(trial.output), actual)
    if call.is_control_flow and not op_traits.is_random(call) and not op_traits.is_opaque(call):
        return _judge_control_flow(trial, actual)
    if isinstance(expected, Difference):
        return Outcome.of(expected)
    if op_traits.is_opaque(call):
        return Outcome(rules.NO_PYTORCH_MEANING)
    if op_traits.is_random(call):
        return Outcome(rules.RANDOM)
    if op_traits.is_uninitialised(call):
        return Outcome(rules.UNINITIALISED)

    actual = op_traits.settle_ties(call, trial.values, actual, trial.output)
    if trial.may_overflow and not all(want.isfinite().all() for want in expected):
        if op_traits.accumulates(call):
            return Outcome(rules.NO_VALID_INPUTS, "the inputs tried overflow in PyTorch")
        actual = [a.where(e.isfinite(), e) for a, e in zip(actual, expected, strict=True)]
    difference = judge_values(call, trial.values, actual, expected, trial.tolerance)
    return Outcome.of(difference) if difference else AGREED


def _judge_control_flow(trial: Trial, actual: Sequence[torch.Tensor]) -> Outcome:
    """It runs many ops, so it is judged like a model."""
    call = trial.call
    output_judge = OutputJudge(
        call.select(trial.output),
        lambda output: Precision([s for graph in subgraphs_of(call) for s in graph.all_sites()]),
        lambda: instability.rounding_noise(
            lambda evaluate: call.select(run_call(call, trial.values, evaluate))
        ),
        tolerance=trial.tolerance,
    )
    if difference := output_judge.judge(actual):
        return Outcome.of(difference)
    return Outcome(rules.ILL_CONDITIONED) if output_judge.is_unstable else AGREED
