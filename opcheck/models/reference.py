"""What a file is held against."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Protocol

from torch import Tensor

from opcheck.models.trace import Entry, Trace
from opcheck.runtimes.protocol import Array

Disturbed = Callable[[Mapping[Entry, Array]], list[Tensor]]
"""Gives the outputs of a run in which these errors were added to these values."""


class Reference(Protocol):
    """Inputs and outputs are flat lists. A name is empty where there is none."""

    example: list[Any]
    input_names: list[str]
    output_names: list[str]
    """Known once it has run."""
    caveats: list[str]
    computes_in_half: bool
    """Whether a float16 file has no reason to be further from it than any other."""

    def run(self, inputs: Sequence[Any], made_up: bool = False) -> list[Tensor]:
        """Raises if it does not accept the inputs. Made-up ones get limited time and memory."""

    def draw(self, inputs: Sequence[Any], seed: int) -> list[Tensor]:
        """A run with other random numbers."""

    def noise(self, inputs: Sequence[Any]) -> Iterable[Sequence[Any]]:
        """The outputs of runs that round in other ways."""

    def leaves_of(self, input_set: Any) -> list[Any]: ...

    def trace(self, inputs: Sequence[Any]) -> Trace: ...

    def disturbed(self, inputs: Sequence[Any], entries: Collection[Entry]) -> Disturbed: ...

    def weights_like(self, shape: Sequence[int]) -> Iterable[Array]:
        """The stored tensors of this shape, or with more rows."""

    def weight(self, entry: Entry) -> Array:
        """The values of a stored tensor in a trace."""


def extends(shape: Sequence[int], shorter: Sequence[int]) -> bool:
    return len(shape) > 0 and list(shape[1:]) == list(shorter[1:]) and shape[0] >= shorter[0]
