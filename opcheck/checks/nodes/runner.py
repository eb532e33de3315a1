"""One call on one set of inputs: lowered, run in the runtime, and judged."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import onnx
import onnx_ir as ir
import torch

from opcheck.checks.nodes.random_nodes import judge_law
from opcheck.config.options import Options
from opcheck.exporter.fx_packing import PackedCall
from opcheck.exporter.lowering import Lowered
from opcheck.fx import tensors
from opcheck.fx.call import Call
from opcheck.fx.same_noise import draws
from opcheck.judge import op_traits
from opcheck.judge.excuses import Excuse
from opcheck.judge.model import gravest
from opcheck.judge.node import NodeCase, judge_node
from opcheck.judge.outcome import Differs, Inconclusive, Outcome
from opcheck.models.model import as_difference
from opcheck.models.route import Lowering
from opcheck.onnx_graph import formats, op_kinds, same_noise, storage
from opcheck.results import rules
from opcheck.runtimes.protocol import RuntimeFailure
from opcheck.runtimes.worker.client import Worker
from opcheck.support import noise


class NodeRunner:
    """Lowers each signature once, and waits only once for one that hangs."""

    def __init__(self, lowering: Lowering, worker: Worker, options: Options) -> None:
        self.exporter = lowering.exporter
        self.worker = worker
        self.options = options
        self.ran_on: dict[str, str] = {}
        """By signature: where a call ran, if not on the device that was asked for."""
        self._lower = lowering.lower
        self._lowered: dict[str, Lowered | PackedCall | Differs] = {}
        self._fitted: dict[bytes, bytes] = {}
        self._hung: dict[str, Differs] = {}
        self._laws: dict[str, Outcome] = {}

    def lowered(self, call: Call) -> Lowered | PackedCall | Differs:
        """The call's ONNX, or why there is none."""
        if call.signature not in self._lowered:
            self._lowered[call.signature] = self._lower(call)
        return self._lowered[call.signature]

    def too_large(self, size: int) -> Inconclusive | None:
        limit = self.options.memory_limit_gb
        if size <= limit * 1e9:
            return None
        detail = f"{size / 1e9:.3g} GB, and memory_limit_gb is {limit:g}"
        return Inconclusive(rules.TOO_LARGE, detail)

    def attempt(self, case: NodeCase) -> Outcome:
        call = case.call
        lowered = self._hung.get(call.signature) or self.lowered(call)
        if isinstance(lowered, Differs):
            return lowered
        outcome: Outcome
        try:
            actual = self.execute(lowered, case.values)
        except RuntimeFailure as failure:
            outcome = as_difference(failure)
            if failure.kind == "timeout":
                self._hung[call.signature] = outcome
            if failure.kind == "missing-kernel":
                dtypes = ", ".join(sorted(map(tensors.dtype_name, call.dtypes)))
                outcome = replace(outcome, symptom=f"has no kernel for {dtypes} in the runtime")
        else:
            self.ran_on[call.signature] = self.worker.ran_on
            outcome = judge_node(case, actual)
            if draws(call) and not isinstance(outcome, Differs):
                outcome = gravest([self._law(case, lowered), outcome])
        if isinstance(outcome, Differs) and op_traits.is_undefined(call, case.values):
            Excuse.UNDEFINED_INPUT.use()
            detail = "PyTorch promises nothing on the inputs tried"
            return Inconclusive(rules.NO_VALID_INPUTS, detail)
        return outcome

    def _law(self, case: NodeCase, lowered: Lowered | PackedCall) -> Outcome:
        if (signature := case.call.signature) not in self._laws:
            try:
                self._laws[signature] = judge_law(case, lambda: self.execute(lowered, case.values))
            except RuntimeFailure as failure:
                self._laws[signature] = as_difference(failure)
        return self._laws[signature]

    def execute(
        self,
        lowered: Lowered | PackedCall,
        values: Sequence[Any],
        runtime: str | None = None,
        timeout: float | None = None,
    ) -> list[torch.Tensor]:
        """The outputs, valid until the worker's next run."""
        runnable = lowered.runnable if runtime else self._readable(lowered)
        if isinstance(lowered, Lowered) and not noise.is_fresh():
            runnable = _with_same_noise(runnable) if op_kinds.may_draw(lowered.ops) else runnable
        outputs = self.worker.run(
            runnable,
            lowered.feeds(values),
            timeout=timeout or self.options.timeout,
            runtime=runtime,
        )
        return list(map(tensors.from_array, outputs))

    def _readable(self, lowered: Lowered | PackedCall) -> bytes:
        if not isinstance(lowered, Lowered):
            return lowered.runnable
        if lowered.runnable not in self._fitted:
            self._fitted[lowered.runnable] = formats.as_bytes(lowered.runnable, self.worker)
        return self._fitted[lowered.runnable]


@functools.lru_cache(maxsize=16)
def _with_same_noise(runnable: bytes) -> bytes:
    model = ir.serde.deserialize_model(onnx.load_from_string(runnable))
    return storage.serialized(same_noise.with_same_noise(model))
