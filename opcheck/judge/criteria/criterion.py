"""What a criterion gets, and what it gives."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from opcheck.config.options import Options
from opcheck.judge.case import Case, Judged, Outputs
from opcheck.judge.compare import comparable
from opcheck.judge.model import Noise
from opcheck.judge.outcome import MATCH, Differs, Outcome


@dataclass(frozen=True)
class Traits:
    """What a model's graph tells of its outputs. The collections hold positions."""

    names: Sequence[str]
    kind: str = ""
    """How it is meant to differ from the reference, such as "int8". Empty if it is not."""
    lossy: Collection[int] = ()
    noisy: Collection[int] = ()
    """Computed from random numbers."""
    random: Collection[int] = ()
    """Those of them for which the two sides cannot be given the same noise."""
    opaque: Collection[int] = ()
    """Computed by an op that has no meaning in PyTorch."""
    ranked: Collection[int] = ()
    """Chosen by a ranking, whose near ties rounding shuffles."""
    mask_inputs: Collection[int] = ()
    hints: Mapping[int, Sequence[str]] = field(default_factory=dict)
    """What else tells what an output is, surest first: names, and the last op that computes it."""
    vocabulary: int = 0
    """The number of tokens that it takes, if it takes any."""
    labels: Mapping[int, str] = field(default_factory=dict)
    """The names of the classes."""


@dataclass(frozen=True)
class BothSides:
    """Both sides' outputs on one case, and the ways to get more. Keep none of it."""

    case: Case
    actual: Sequence[Tensor]
    expected: Outputs
    perturbed: Noise
    """The reference's outputs when it rounds in other ways."""
    draws: Callable[[], Sequence[Outputs]]
    """The reference's outputs with other random numbers."""
    run_again: Callable[[], list[Tensor] | Differs]
    nudged: Noise = tuple
    """Like ``perturbed``, but cheaper, and never proof of a fault."""

    def only(self, outputs: Collection[int]) -> list[Tensor]:
        """The actual outputs at these positions, and the expected ones at the others."""
        pairs = enumerate(zip(self.actual, self.expected, strict=True))
        return [got if at in outputs else comparable(want, got) for at, (got, want) in pairs]


class Criterion(ABC):
    """Sees one case at a time. It may keep sums, but no tensors."""

    is_extra = False
    """Whether it also gets the outputs that an earlier criterion took."""

    def __init__(self, traits: Traits, options: Options) -> None:
        self.traits, self.options = traits, options
        self.caveats: list[str] = []

    @abstractmethod
    def takes(self, case: Case) -> Collection[int]:
        """The positions of the outputs that it would judge."""

    @abstractmethod
    def judge(self, sides: BothSides, outputs: Sequence[int]) -> Judged:
        """Changes nothing, since it is also asked about cures and earlier stages."""

    def observe(self, judged: Judged) -> None:  # noqa: B027
        """How the model under test did on one more case, by all criteria."""

    def conclude(self) -> Outcome:
        """What only all the cases together show."""
        return MATCH
