"""What it takes for a whole model's outputs to be right."""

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
