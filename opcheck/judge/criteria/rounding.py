"""Outputs that may differ from the reference's by rounding, or by the user's tolerance, alone."""

from collections.abc import Collection, Sequence

from opcheck.fx import tensors
from opcheck.judge.case import Case, Judged
from opcheck.judge.criteria.criterion import BothSides, Criterion
from opcheck.judge.model import OutputJudge
from opcheck.judge.outcome import Inconclusive, Match
from opcheck.results import rules


class Rounding(Criterion):
    def takes(self, case: Case) -> Collection[int]:
        return range(len(self.traits.names))

    def judge(self, sides: BothSides, outputs: Sequence[int]) -> Judged:
        opaque = set(self.traits.opaque).intersection(outputs)
        noise, tolerance = (sides.perturbed, sides.nudged), self.options.tolerance
        judge = OutputJudge(sides.expected, *noise, tolerance=tolerance, skipped=opaque)
        outcome = judge.compare(sides.only(outputs))
        if isinstance(outcome, Match) and opaque:
            outcome = Inconclusive(rules.NO_PYTORCH_MEANING)
        elif isinstance(outcome, Match):
            outcome = _proves_nothing(sides, outputs) or outcome
        return Judged.of(sides.case, outcome)


def _proves_nothing(sides: BothSides, outputs: Sequence[int]) -> Inconclusive | None:
    filled = {at: t for at in outputs for t in tensors.tensors_in(sides.expected[at]) if t.numel()}
    for at, tensor in filled.items():
        if tensor.flatten()[0].isnan() and tensor.isnan().all():
            return Inconclusive(rules.NO_VALID_INPUTS, f"output {at} is all NaN in PyTorch too")
    if not any(each.numel() for each in sides.actual):
        return Inconclusive(rules.NO_VALID_INPUTS, "every output is empty in PyTorch too")
    return None
