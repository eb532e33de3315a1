"""The distribution of one random node, with the runtime's own random numbers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opcheck.fx import tensors
from opcheck.fx.graph import run_call
from opcheck.judge import distribution, limits
from opcheck.judge.model import gravest
from opcheck.judge.node import NodeCase
from opcheck.judge.outcome import Differs, Outcome
from opcheck.results import rules
from opcheck.support import noise


def judge_law(case: NodeCase, execute: Callable[[], Sequence[Tensor]]) -> Outcome:
    """Shapes and dtypes match already."""
    call = case.call
    size = max(1, *(each.numel() for each in call.select(case.output)))
    fewest, most = limits.LAW_DRAWS
    count = min(most, max(fewest, limits.LAW_ELEMENTS * fewest // size))
    must_differ = call.family == "aten.multinomial" and not call.named()["replacement"]
    actual, expected = [], []
    with noise.fresh():
        for _ in range(count):
            outputs = execute()
            if must_differ and not outputs[0].sort().values.diff().all():
                detail = "it draws a class twice, though replacement is False"
                return Differs(rules.WRONG_VALUES, "has another distribution", detail, output=0)
            actual.append(_samples(outputs))
            expected.append(_samples(call.select(run_call(call, case.values))))
    sides = zip(zip(*actual, strict=True), zip(*expected, strict=True), strict=True)
    return gravest(
        distribution.compare_laws(at, torch.stack(got), torch.stack(want))
        for at, (got, want) in enumerate(sides)
    )


def _samples(outputs: Sequence[Any]) -> list[Tensor]:
    flat = (tensors.as_real(each).flatten() for each in outputs)
    return [each[:: max(1, len(each) // limits.LAW_ELEMENTS) | 1].clone() for each in flat]
