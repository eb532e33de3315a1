"""How long a cure for one call takes, up to sizes far past the example's."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from opcheck.checks.nodes.runner import NodeRunner
from opcheck.config.options import Options
from opcheck.fx import tensors
from opcheck.fx.graph import run_call
from opcheck.inputs.materialized import Materializer
from opcheck.inputs.symbols import Sizes, symbols_in
from opcheck.isolation.forking import isolated
from opcheck.judge.outcome import Differs
from opcheck.mend.costs import seconds_of
from opcheck.mend.refutation import FailingNode
from opcheck.runtimes.protocol import RuntimeFailure

_ELEMENTS = (4_000, 16_000, 64_000, 256_000)
"""In the inputs and outputs together. A cure that grows with the square stops early."""
_STOP_SECONDS = 0.03
_NOISE_SECONDS = 0.001
"""Below this, the way to the worker and back is most of the time."""
_CLEARLY = 3
_SLOW = 30


@dataclass(frozen=True)
class Speed:
    """A cure's seconds at each size that it reached."""

    seconds: Sequence[float] = ()
    slowdown: float | None = None
    """Against PyTorch at the last of them. None if that is too short to tell."""
    elements: int = 0

    @property
    def is_slow(self) -> bool:
        return (self.slowdown or 0) > _SLOW

    def beats(self, other: "Speed") -> bool:
        """By so much that a busy machine does not change the choice."""
        pairs = list(zip(self.seconds, other.seconds, strict=False))[-1:]
        return any(
            theirs > max(_CLEARLY * ours, _CLEARLY * _NOISE_SECONDS) for ours, theirs in pairs
        )


class Stopwatch:
    """Times each cure of one node on the same inputs."""

    def __init__(self, node: FailingNode, options: Options) -> None:
        self._node, self._call, self._options = node, node.site.call, options

    def time(self, runner: NodeRunner) -> Speed:
        speed, lowered = Speed(), runner.lowered(self._call)
        assert not isinstance(lowered, Differs)
        for values, in_pytorch in self._inputs:
            try:
                seconds = seconds_of(lambda: bool(runner.execute(lowered, values)), 3)  # noqa: B023
            except RuntimeFailure:  # The check of the sizes decides whether it has to run there.
                break
            assert seconds is not None
            slowdown = float(f"{seconds / in_pytorch:.2g}") if seconds > _NOISE_SECONDS else None
            elements = sum(each.numel() for each in tensors.tensors_in(list(values)))
            speed = Speed([*speed.seconds, seconds], slowdown, elements)
            if seconds > _STOP_SECONDS:
                break
        return speed

    @functools.cached_property
    def _inputs(self) -> list[tuple[Sequence[Any], float]]:
        """Each with PyTorch's seconds, for as long as that accepts them."""
        call, options, found = self._call, self._options, []

        def in_pytorch(values: Sequence[Any]) -> float:
            return seconds_of(lambda: run_call(call, list(values)) is not None, 3) or math.inf

        with contextlib.suppress(Exception):
            for values in self._growing():
                limits = options.timeout, options.memory_limit_gb
                found.append((values, isolated(functools.partial(in_pytorch, values), *limits)))
        return found

    def _growing(self) -> Iterator[Sequence[Any]]:
        call, options, sizes = self._call, self._options, self._node.axes.example
        if (reached := self._elements(sizes)) >= _ELEMENTS[0]:
            yield self._node.example.values
        materializer = Materializer(options.seed, options.domains)
        for aim in _ELEMENTS if symbols_in(call.inputs) and materializer.knows_domain(call) else ():
            while self._elements(sizes) < aim and self._grows(sizes):
                sizes = _doubled(sizes)
            if self._elements(sizes) > reached:
                reached = self._elements(sizes)
                yield materializer.draw(call, sizes, 0)

    def _grows(self, sizes: Sizes) -> bool:
        return self._elements(_doubled(sizes)) > self._elements(sizes)

    def _elements(self, sizes: Sizes) -> int:
        metadata = tensors.tensors_in([self._call.inputs, self._call.output])
        return sum(math.prod(map(sizes.evaluate, each.shape)) for each in metadata)


def _doubled(sizes: Sizes) -> Sizes:
    """Within the declared bounds."""
    values = {
        symbol: int(
            min(2 * size, sizes.ranges[symbol].upper if symbol in sizes.ranges else math.inf)
        )
        for symbol, size in sizes.values.items()
    }
    return replace(sizes, values=values, data_dependent=2 * sizes.data_dependent)
