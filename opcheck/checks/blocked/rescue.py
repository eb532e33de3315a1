"""Capturing all that can be of a model whose export raises, and meeting each blocker on the way."""

import time
import traceback
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

import torch

from opcheck.exporter.draft import Draft, LeftOut, capture_draft, tidy
from opcheck.exporter.observed import Guard, InputAxis
from opcheck.fx import source
from opcheck.locate import blockers
from opcheck.locate.blockers import Blocker
from opcheck.models.by_module import EagerRun, ModuleCall, skipped
from opcheck.results.base import Location
from opcheck.support.errors import causes

_MOST_TRIES = 12

Decompose = Callable[[torch.export.ExportedProgram], torch.export.ExportedProgram]


@dataclass(frozen=True)
class CapturedModule:
    """A decomposed graph of one module, which takes the call's inputs."""

    call: ModuleCall
    program: torch.export.ExportedProgram


@dataclass
class Rescue:
    """Tries the whole model first, and a module alone only where it had to be left out."""

    run: EagerRun
    decompose: Decompose
    deadline: float
    """In ``time.monotonic``."""
    blockers: list[Blocker] = field(default_factory=list)
    guards: list[Guard] = field(default_factory=list)
    """Those of the whole model."""
    reached: set[ModuleCall] = field(default_factory=set)
    missed: list[ModuleCall] = field(default_factory=list)
    """The calls whose own code is in no part."""
    missed_lines: set[Location] = field(default_factory=set)

    def parts(self, dynamic: Collection[InputAxis]) -> Iterator[CapturedModule]:
        """One at a time, so that each can be checked and freed."""
        return self._parts_of(self.run.root, dynamic)

    def _parts_of(
        self, call: ModuleCall, dynamic: Collection[InputAxis] = ()
    ) -> Iterator[CapturedModule]:
        if call.repeats or not call.ops:
            return
        left_out = LeftOut()
        below = set(call.walk())
        layers = [layer for layer in self.run.repeated_layers if layer in below]
        with skipped(layers):
            program = self._capture(call, dynamic, left_out)
        if program is None:
            self.missed += [call] if call.own_ops else []
            remaining = call.children
        else:
            tidy(program, call.name)
            self.missed_lines |= left_out.lines
            remaining = list(self._mark_reached(call, layers, left_out))
            yield CapturedModule(call, program)
        for child in remaining:
            yield from self._parts_of(child)

    def _mark_reached(
        self, call: ModuleCall, layers: list[ModuleCall], left_out: LeftOut
    ) -> Iterator[ModuleCall]:
        """Yields the calls that were left out."""
        self.reached.add(call)
        for child in call.children:
            if type(child.module) in left_out.modules:
                yield child
            elif child not in layers:
                yield from self._mark_reached(child, layers, left_out)

    def _capture(
        self, call: ModuleCall, dynamic: Collection[InputAxis], left_out: LeftOut
    ) -> torch.export.ExportedProgram | None:
        """Each try leaves out what stopped the one before."""
        for _ in range(_MOST_TRIES):
            if time.monotonic() > self.deadline:
                return None
            draft = capture_draft(call.module, call.inputs, call.layout, dynamic, left_out)
            self.guards += draft.guards
            self.blockers += map(blockers.from_obstacle, draft.obstacles)
            was_dynamic, dynamic = bool(dynamic), ()
            if draft.error:
                # Other errors may come of the draft's own means. A plain capture settles those.
                if source.is_raised_by_model(draft.error):
                    self.blockers.append(blockers.from_error(draft.error))
                if culprit := _culprit(draft.error, call, left_out):
                    left_out.modules.add(culprit)
                if culprit or was_dynamic:
                    continue
                draft = self._plain_capture(call, left_out)
            if draft.program is None:
                return None
            try:
                return self.decompose(draft.program)
            except Exception as error:
                blocker = blockers.from_decomposition(error)
            self.blockers.append(blocker)
            if blocker.line and blocker.line not in left_out.lines:
                left_out.lines.add(blocker.line)
            elif not was_dynamic:
                return None
        return None

    def _plain_capture(self, call: ModuleCall, left_out: LeftOut) -> Draft:
        draft = capture_draft(call.module, call.inputs, call.layout)
        if draft.error:
            self.blockers.append(blockers.from_error(draft.error))
        else:
            left_out.modules.clear()
        return draft


def _culprit(error: Exception, call: ModuleCall, left_out: LeftOut) -> type | None:
    """The class of the innermost module that was running, unless that is the call's own."""
    inner = {id(each.module) for each in call.walk()} - {id(call.module)}
    frames = (f for cause in causes(error) for f, _ in traceback.walk_tb(cause.__traceback__))
    running = [type(owner) for f in frames if id(owner := f.f_locals.get("self")) in inner]
    if not running or running[-1] in (type(call.module), *left_out.modules):
        return None
    return running[-1]
