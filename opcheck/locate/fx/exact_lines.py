"""The lines that torch's capture loses: inside helpers and branches, and where a size was fixed.

They come from a second capture, so ask for them only when something has failed.
"""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from opcheck.exporter.observed import Guard, observing
from opcheck.fx import source, tensors
from opcheck.fx.graph import Site
from opcheck.fx.program import Program
from opcheck.isolation.forking import isolated
from opcheck.models.subject import Subject
from opcheck.results.base import Location
from opcheck.support import debug


@dataclass(frozen=True)
class _Captured:
    name: str
    target: str
    stack: tuple[Location, ...]


@dataclass(frozen=True)
class Recapture:
    """What a capture of opcheck's own saw. Empty where there could be none."""

    calls: list[_Captured] = field(default_factory=list)
    guards: list[Guard] = field(default_factory=list)

    def sharpen(self, sites: Iterable[Site]) -> None:
        """From now on, ``source`` gives these calls' whole stacks."""
        for site in sites:
            if stack := self._stack_for(site):
                site.node.meta[source.EXACT_STACK] = stack

    def _stack_for(self, site: Site) -> tuple[Location, ...] | None:
        """That of the captured call which the site was decomposed from, if it is beyond doubt."""
        origin: Any = site.node
        while earlier := (
            origin.meta.get("from_node") if origin is site.node else origin.from_node
        ):
            origin = earlier[0]
        line = source.location_of(site.node)
        found = [c for c in self.calls if c.target == str(origin.target) and line in c.stack]
        prefix = site.name.removesuffix(site.node.name)
        found = (
            [call for call in found if call.name == prefix + origin.name]
            or [call for call in found if call.name.rpartition("/")[2] == origin.name]
            or found
        )
        stacks = {call.stack for call in found}
        return stacks.pop() if len(stacks) == 1 else None


def recapture(subject: Subject, seconds: float, *, for_onnx: bool, decompose: bool) -> Recapture:
    """A decomposition may fix sizes too, but is of no use for the stacks."""

    def capture() -> Recapture:
        with observing(tensors.leaves(subject.arguments)) as seen, torch.enable_grad():
            captured = subject.exporter.capture(subject.model, subject.args, for_onnx)
            if decompose:
                with contextlib.suppress(Exception):
                    subject.exporter.decompose(captured)
        calls = [
            _Captured(site.name, str(site.node.target), source.stack_of(site.node))
            for site in Program(captured).sites
        ]
        return Recapture(calls, seen.guards)

    try:
        with debug.timed("capturing again"):
            return isolated(capture, seconds) if subject.is_module else Recapture()
    except Exception as error:  # The lines of the forward methods are still right.
        debug.note_error("while capturing again", error)
        return Recapture()
