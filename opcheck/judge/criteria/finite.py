"""Outputs on inputs so far from the example that only a NaN or an infinity is surely a fault."""

from collections.abc import Collection, Sequence

from opcheck.judge.case import Case, Judged
from opcheck.judge.criteria.criterion import BothSides, Criterion
from opcheck.judge.outcome import Differs
from opcheck.results import rules


class Finite(Criterion):
    """The reference's outputs are finite on every such case."""

    def takes(self, case: Case) -> Collection[int]:
        return range(len(self.traits.names)) if case.only_finite else ()

    def judge(self, sides: BothSides, outputs: Sequence[int]) -> Judged:
        for at in outputs:
            if count := int((~sides.actual[at].isfinite()).sum()):
                detail = f"{count:,} elements of output {at} are not finite, and PyTorch's are"
                outcome = Differs(rules.WRONG_VALUES, "gives NaN or infinity", detail, output=at)
                return Judged.of(sides.case, outcome)
        return Judged(sides.case)
