"""One set of inputs for a whole model, and how a model did on it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from torch import Tensor

from opcheck.judge.outcome import MATCH, Differs, Outcome
from opcheck.judge.snr import Ratio
from opcheck.judge.tally import Score
from opcheck.results.records import Level

if TYPE_CHECKING:
    from opcheck.inputs.symbols import Sizes

Inputs = Sequence[Any]
"""The leaves of the reference's arguments, for one call."""
Outputs = list[Any]

Origin = Literal["real", "derived", "made up", "unusual"]
"""The user's own; those at other sizes; other valid values; or values such as NaN."""


class Source(NamedTuple):
    """Which of the user's inputs."""

    position: int
    name: str = ""
    text: str = ""


Scored = tuple[str, Source, Score]
"""With the name of the measure."""


@dataclass(frozen=True, eq=False)
class Case:
    """Inputs only. The reference keeps its answer for as long as the case lives."""

    probe: str
    steps: Sequence[Inputs]
    """One for a model without state. Of several, the last one's outputs are judged."""
    origin: Origin = "made up"
    trigger: str = ""
    """The class of input, or the sizes, in words."""
    sizes: "Sizes | None" = None
    hint: str = ""
    """What explains a fault of capture that this case shows."""
    may_overflow: bool = False
    """Whether an infinity or a NaN in the reference means only that the values were too much."""
    only_finite: bool = False
    """Whether all that is asked of the outputs is to stay finite."""
    masks: Sequence[Tensor] = ()
    """Padding that opcheck put in. Nobody reads the outputs at those positions."""
    sources: Sequence[Source] = ()
    """The user's inputs that it holds: one input set, unless it is ``by_row``."""
    label: Tensor | None = None
    """What came with them, and was not for the model."""
    by_row: bool = False
    """Whether each of the first rows of the batch is an input of its own. The rest are repeats."""

    @property
    def inputs(self) -> Inputs:
        """Of the first call."""
        return self.steps[0]

    @property
    def batch(self) -> int:
        arrays = (x for x in self.inputs if isinstance(x, Tensor) and x.ndim > (not self.by_row))
        return next(map(len, arrays), 1)

    @property
    def rows(self) -> int:
        return len(self.sources) if self.by_row else self.batch

    def has_rows_in(self, outputs: Outputs) -> bool:
        return any(getattr(each, "shape", ())[:1] == (self.batch,) for each in outputs)

    @property
    def is_real(self) -> bool:
        return self.origin == "real"

    @property
    def level(self) -> Level:
        """Of a difference on this case."""
        return "warning" if self.origin == "unusual" else "error"


@dataclass(frozen=True)
class Judged:
    """How a whole model did on one case. It holds no outputs."""

    case: Case
    outcome: Outcome = MATCH
    level: Level = "none"
    ratios: Sequence[Ratio] = ()
    """Of a model that is meant to differ."""
    scores: Sequence[Scored] = ()
    powers: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    """On a case of the user's, by output: the sums of squares of the signal and of the noise."""

    @classmethod
    def of(cls, case: Case, outcome: Outcome) -> "Judged":
        return cls(case, outcome, case.level if isinstance(outcome, Differs) else "none")

    @property
    def failure(self) -> Differs | None:
        """Why the model gave no outputs, if it gave none."""
        outcome = self.outcome
        return outcome if isinstance(outcome, Differs) and outcome.output is None else None
