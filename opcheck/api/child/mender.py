"""The side of ``fix`` that works apart from the user's process."""

import contextlib
from pathlib import Path

from opcheck.api.child.checker import module_to_keep, subject_of
from opcheck.api.targets import Target
from opcheck.checks.record import RunRecord
from opcheck.config.options import Options
from opcheck.exporter import compat
from opcheck.isolation.forking import can_fork
from opcheck.isolation.link import Link
from opcheck.isolation.snapshot import Copies, Pristine, Snapshot
from opcheck.mend.search import Outcome, Search
from opcheck.runtimes.worker.client import Worker
from opcheck.support.errors import InputError, root_cause


def mend(target: Target, options: Options, file: Path, link: Link) -> Outcome:
    """Writes only under the file's folder."""
    compat.leave_export()
    subject = subject_of(target)
    try:
        arguments = subject.arguments
    except Exception as error:
        raise InputError(f"torch.onnx.export raises {root_cause(error)}") from error
    if arguments is None:
        raise InputError("fix needs example inputs, and this exported program has kept none.")

    def new_record() -> RunRecord:
        return RunRecord(str(target.name), options, target.origin, target.export_kwargs)

    with contextlib.ExitStack() as stack:
        pristine: Pristine | None = None
        if subject.is_module and can_fork():
            pristine = stack.enter_context(Snapshot(lambda: module_to_keep(target, options.seed)))
        elif subject.is_module:
            pristine = Copies(module_to_keep(target, options.seed)[0])
        worker = stack.enter_context(Worker(options.runtime, options.runtime_settings))
        return Search(subject, new_record, worker, pristine, file, link).run()
