"""The side of ``fix`` that works apart from the user's process."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from opcheck.api.child.checker import module_to_keep, subject_of
from opcheck.api.targets import Target
from opcheck.config.options import Options
from opcheck.exporter import compat
from opcheck.inputs.data.source import Data
from opcheck.isolation.forking import can_fork
from opcheck.isolation.link import Link
from opcheck.isolation.snapshot import Copies, Snapshot
from opcheck.mend.build import Build
from opcheck.mend.checking import ExportCheck
from opcheck.mend.exports import Outcome, mend_export
from opcheck.mend.tools import Tools
from opcheck.models.subject import Subject
from opcheck.runtimes.worker.client import Worker
from opcheck.support.errors import InputError, root_cause


def mend(
    target: Target, options: Options, file: Path, link: Link, also: Sequence[Options] = ()
) -> Outcome:
    """Writes only under the file's folder."""
    compat.leave_export()
    subject = subject_of(target)
    if not target.is_traced:
        _require_example(subject)
    with contextlib.ExitStack() as stack:

        def keep(subject: Subject) -> Snapshot | Copies | None:
            settings = subject.exporter.settings
            own = replace(target, model=subject.model, args=subject.args, export_kwargs=settings)
            if subject.is_module and can_fork():
                return stack.enter_context(Snapshot(lambda: module_to_keep(own, options.seed)))
            return Copies(module_to_keep(own, options.seed)[0]) if subject.is_module else None

        worker = stack.enter_context(Worker(options.runtime, options.runtime_settings))
        tools = Tools(options, worker, file, link)
        for other in also:
            tools.add_runtime(
                other, stack.enter_context(Worker(other.runtime, other.runtime_settings))
            )
        check = ExportCheck(subject, str(target.name), target.origin, tools, keep)
        return mend_export(Build(subject, inputs=tuple(Data.of(options.inputs))), check, link)


def _require_example(subject: Subject) -> None:
    try:
        arguments = subject.arguments
    except Exception as error:
        raise InputError(f"torch.onnx.export raises {root_cause(error)}") from error
    if arguments is None:
        raise InputError("fix needs example inputs, and this exported program has kept none.")
