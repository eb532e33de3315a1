"""What it takes for a whole model's outputs to be right. Single nodes have a judge of their own.

To add a criterion, put it in a file here, and import and list it below. ``Rounding`` takes every
output, so list yours ahead of it, where it replaces the usual comparison of that output. With
``is_extra = True`` it runs as well as that, wherever it is listed. Its numbers go in ``limits``.

    class SameSign(Criterion):
        def takes(self, case: Case) -> Collection[int]:
            return [at for at, name in enumerate(self.traits.names) if name == "margin"]

        def judge(self, sides: BothSides, outputs: Sequence[int]) -> Judged:
            for at in outputs:
                if not torch.equal(sides.actual[at].sign(), sides.expected[at].sign()):
                    wrong = Differs(rules.WRONG_VALUES, "gives another sign", output=at)
                    return Judged.of(sides.case, wrong)
            return Judged(sides.case)

To see this one work, ``compare`` a file whose output is named ``margin``.
"""

from opcheck.judge.criteria.agreement import SameAnswers
from opcheck.judge.criteria.criterion import Criterion
from opcheck.judge.criteria.distribution import Distribution, Spread
from opcheck.judge.criteria.finite import Finite
from opcheck.judge.criteria.rounding import Rounding
from opcheck.judge.criteria.snr import Snr

CRITERIA: list[type[Criterion]] = [
    Finite,
    Distribution,
    SameAnswers,
    Snr,
    Rounding,
    Spread,
]
"""Each output is judged by the first one that takes it, and by each extra one."""
