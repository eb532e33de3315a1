"""The results for a model whose capture or decomposition raises."""

import inspect

from opcheck.checks.failure import Failure, party_of
from opcheck.checks.module_runs import Rejected
from opcheck.checks.oracle import ModuleOracle
from opcheck.checks.record import RunRecord
from opcheck.fx import source, tensors
from opcheck.results import messages
from opcheck.routes.route import ExportFailure
from opcheck.routes.subject import Subject
from opcheck.runtimes.worker.client import Worker
from opcheck.support.errors import InputError, root_cause
from opcheck.support.progress import OnProgress


def check_blocked(
    subject: Subject,
    stage: str,
    error: Exception,
    worker: Worker,
    record: RunRecord,
    progress: OnProgress,
) -> list[Failure]:
    """Raises ``InputError`` where the model or the call is at fault, not the exporter."""
    if stage == "capture":
        _require_runnable(subject)
    location = source.location_of_error(error)
    difference = ExportFailure(stage, root_cause(error)).difference
    finding = difference.finding(
        stage=stage,
        probe="example",
        party=party_of(stage),
        suspect_locations=(location,) if location else (),
    )
    record.results.append(messages.failed([finding], "model", location=location or record.origin))
    return [Failure(finding, difference)]


def _require_runnable(subject: Subject) -> None:
    model, arguments = subject.model, subject.arguments
    assert arguments is not None
    problem = "The arguments do not fit the model, which raises"
    try:
        inspect.signature(model.forward).bind(*arguments[0], **arguments[1])
    except TypeError as error:
        raise InputError(f"{problem} {root_cause(error)}") from error
    try:
        if tensors.has_data([arguments, model.state_dict()]):
            ModuleOracle(model, arguments).run_example()
    except Rejected as error:
        place = f" (at {error.location})" if error.location else ""
        raise InputError(f"{problem} {error.text}{place}") from error
