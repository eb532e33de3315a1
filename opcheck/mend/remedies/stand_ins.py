"""Capturing with a stand-in for a call that torch.export loses, refuses or fixes a size in."""

import contextlib
import re
import sys
import traceback
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from opcheck.exporter.private import MODULE_CONVERSION
from opcheck.fx import source
from opcheck.isolation.forking import isolated
from opcheck.locate.failure import Failure
from opcheck.mend.build import Build, Refusal
from opcheck.mend.formulated_calls import with_formulated
from opcheck.mend.remedies.graph import if_captured, is_of_capture
from opcheck.mend.trial import Trial
from opcheck.models.by_module import run_eagerly
from opcheck.results import rules
from opcheck.support.errors import causes, root_cause


def formulated_calls(failure: Failure, trial: Trial) -> Iterator[Build | Refusal]:
    """For the functions that the failure's error or lines name."""
    if not is_of_capture(failure, trial):
        return
    assert trial.export
    lines = failure.finding.suspect_locations or [b.line for b in trial.blockers() if b.line]
    error = root_cause(trial.export.blocked.error) if trial.export.blocked else ""
    named = re.findall(r"aten\._?(\w+)", error)
    named += (name for line in lines for name in re.findall(r"torch\.(\w+)\(", line.code))
    for name in dict.fromkeys(named):
        if build := with_formulated(trial.build, name):
            yield if_captured(build, failure, trial)


def followed_data(failure: Failure, trial: Trial) -> Iterator[Build]:
    """A write through ``.data`` is lost, or leaves a constant without values."""
    export, patches = trial.export, trial.build.plan.while_capturing
    if failure.op or not (export and export.builder.subject.has_data) or following_data in patches:
        return
    subject, is_early = (
        export.builder.subject,
        failure.finding.stage in ("capture", "decomposition"),
    )

    def uses_data() -> bool:
        with following_data() as uses, contextlib.suppress(Exception):
            run_eagerly(subject.model, subject.arguments)
        return bool(uses)

    if not is_early or failure.finding.rule_id == rules.STATE_FORGOTTEN.id:
        return
    # After a rewrite, capture also runs code that the example does not reach.
    if (export.blocked and any(change.edits for change in trial.changes)) or isolated(uses_data):
        plan = trial.build.plan.captured_with(following_data)
        yield trial.build.changed("captured with .detach() in place of .data", plan=plan)


def unconverted_modules(failure: Failure, trial: Trial) -> Iterator[Build]:
    """``module.to(...)`` in ``forward`` mostly changes nothing, and capture cannot run it."""
    export, plan = trial.export, trial.build.plan
    if not (export and export.blocked) or _converting_no_module in plan.while_capturing:
        return
    tracebacks = (each.__traceback__ for each in causes(export.blocked.error))
    frames = (frame for each in tracebacks for frame, _ in traceback.walk_tb(each))
    if any(frame.f_code is MODULE_CONVERSION.__code__ for frame in frames):
        done = "captured without converting a module's dtype or device in forward"
        yield trial.build.changed(done, plan=plan.captured_with(_converting_no_module))


def _converting_no_module() -> contextlib.AbstractContextManager[Any]:
    name = MODULE_CONVERSION.__name__
    return mock.patch.object(torch.nn.Module, name, lambda module, *_, **__: module)


@contextlib.contextmanager
def following_data() -> Iterator[list[Tensor]]:
    """For the model's own code, ``.data`` is a view that capture follows. Gives its uses."""
    plain: Any = torch.Tensor.data
    uses: list[Tensor] = []

    def read(tensor: Tensor) -> Any:
        if not source.is_own(sys._getframe(1).f_code.co_filename):
            return plain.__get__(tensor)
        uses.append(tensor)
        return tensor.detach()

    def write(tensor: Tensor, value: Tensor) -> None:
        if source.is_own(sys._getframe(1).f_code.co_filename):
            uses.append(tensor.detach().copy_(value))
        else:
            plain.__set__(tensor, value)

    with mock.patch.object(torch.Tensor, "data", property(read, write)):
        yield uses
