"""The results for a model whose capture or decomposition raises."""

import dataclasses
import inspect
import time
from collections.abc import Callable, Iterator

from opcheck.checks.blocked import inputs
from opcheck.checks.blocked.parts import check_part, note_what_was_missed
from opcheck.checks.blocked.rescue import CapturedModule, Rescue
from opcheck.checks.nodes.runner import NodeRunner
from opcheck.checks.pipeline import Checked
from opcheck.checks.record import RunRecord
from opcheck.config.options import Options
from opcheck.exporter import fx_packing
from opcheck.exporter.declared_dims import DeclaredDim
from opcheck.exporter.observed import InputAxis
from opcheck.fx import source, tensors
from opcheck.judge.outcome import Differs
from opcheck.locate import blockers
from opcheck.locate.blockers import Blocker, Kind
from opcheck.locate.failure import Failure
from opcheck.models.by_module import EagerRun, run_eagerly
from opcheck.models.dynamo import OnnxLowering
from opcheck.models.model import TIMES_NODE_TIMEOUT
from opcheck.models.module_reference import ModuleReference
from opcheck.models.module_runs import Rejected
from opcheck.models.openvino_fx import FxLowering
from opcheck.models.subject import Subject
from opcheck.results import messages, rules
from opcheck.runtimes.registry import OPENVINO_FX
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
    *,
    goes_on: bool = True,
) -> tuple[Checked, list[Blocker]]:
    """Raises ``InputError`` where the model or the call is at fault, not the exporter.

    Going on patches torch and runs the module, so it needs a process of opcheck's own.
    """
    if stage == "capture":
        _require_runnable(subject)
    checked, found = Checked(subject), []
    is_fx = record.options.runtime == OPENVINO_FX
    lowering = (FxLowering if is_fx else OnnxLowering)(subject.exporter)
    runner = NodeRunner(lowering, worker, record.options)

    def check(part: CapturedModule) -> None:
        with record.guard(f"checking the nodes of {part.call.name or 'the model'}"):
            check_part(part, runner, record, checked)

    progress("Looking for all that stops the export", 0, None)
    with record.guard("going on past the failed export"):
        for blocker in _look(subject, record, check if goes_on else None):
            found.append(blocker)
    found = _merged(stage, error, found)
    failures = list(map(failure_of, found))
    findings = [failure.finding for failure in failures]
    location = found[0].line or record.origin
    record.results.append(messages.failed(findings, "model", location=location))
    checked.failures += failures
    return checked, found


def all_blockers(subject: Subject, stage: str, error: Exception, options: Options) -> list[Blocker]:
    """Without checking any node, and without the errors, so that they can leave a fork."""
    found = _merged(stage, error, list(_look(subject, RunRecord("", options), lambda part: None)))
    return [dataclasses.replace(blocker, error=None) for blocker in found]


def explain_bad_input(subject: Subject, record: RunRecord) -> None:
    """Capture overlooks some mistakes in ``dynamic_shapes``, on which a later step then trips."""
    found: list[Blocker] = []
    if subject.is_module:
        _look_at_inputs(subject, record, found)
    for blocker in found:
        record.input_error = f"{blocker.meaning}. {blocker.advice} ({record.input_error})"


def _look_at_inputs(
    subject: Subject, record: RunRecord, found: list[Blocker]
) -> dict[InputAxis, DeclaredDim]:
    found += inputs.unknown_inputs(subject, record.origin)
    try:
        return inputs.dynamic_axes(subject)
    except inputs.Unfit as problem:
        named = inputs.named_arguments(subject)
        found.append(blockers.unfit_dynamic_shapes(str(problem), named, record.origin))
        return {}


def _eager_run(subject: Subject) -> EagerRun | None:
    model = subject.model
    if not subject.is_module or not tensors.has_data([subject.arguments, model.state_dict()]):
        return None
    try:
        return run_eagerly(model, subject.arguments)
    except Exception:  # Some modules run only while they are exported.
        return None


def _look(
    subject: Subject, record: RunRecord, on_part: Callable[[CapturedModule], None] | None
) -> Iterator[Blocker]:
    found: list[Blocker] = []
    declared = _look_at_inputs(subject, record, found) if subject.is_module else {}
    yield from found
    if not (on_part and (run := _eager_run(subject))):
        record.caveats.append(
            "No node was checked, and more may stop the export: going on past it takes a module"
            " that opcheck can run, with weights and real inputs."
        )
        return
    is_fx = record.options.runtime == OPENVINO_FX
    deadline = time.monotonic() + record.options.timeout * TIMES_NODE_TIMEOUT
    rescue = Rescue(run, fx_packing.plain_aten if is_fx else subject.exporter.decompose, deadline)
    for part in rescue.parts(declared.keys()):
        on_part(part)
    note_what_was_missed(rescue, record)

    for guard in rescue.guards:
        if (axis := guard.frozen_axis) in declared and axis and declared[axis].required:
            name = declared[axis].name or f"axis {axis[1]} of input {axis[0]}"
            yield blockers.frozen_size(guard, name, run.root.inputs[axis[0]].shape[axis[1]])
    yield from rescue.blockers
    yield from inputs.unknown_in(run.returned, "the output", run.return_line or record.origin)


def _merged(stage: str, error: Exception, found: list[Blocker]) -> list[Blocker]:
    """Each blocker once. The one that the export met comes first, and has its error."""
    met = blockers.from_export(stage, error)
    distinct: dict[object, Blocker] = {}
    for blocker in found:
        is_of_line = blocker.line and blocker.kind not in (Kind.UNKNOWN_TYPE, Kind.DYNAMIC_SHAPES)
        distinct.setdefault(
            (blocker.kind, blocker.line) if is_of_line else blocker.meaning, blocker
        )
    found = list(distinct.values())
    # torch looks at inputs, outputs and sizes outside the model's code, and so gives no line.
    outside = (Kind.DYNAMIC_SHAPES, Kind.UNKNOWN_TYPE, Kind.FROZEN_SIZE)
    stack = source.stack_of_error(error)
    same = [b for b in found if b.stage == stage and b.line and b.line == met.line]
    same = same or [b for b in found if b.stage == stage == "decomposition"]
    same = same or [b for b in found if not stack and (b.kind in outside or not b.line)]
    if not same:
        return [met, *found]
    return [dataclasses.replace(same[0], error=error), *(b for b in found if b is not same[0])]


def failure_of(blocker: Blocker) -> Failure:
    quoted = root_cause(blocker.error) if blocker.error else ""
    difference = Differs(rules.EXPORT_FAILED, "cannot be exported", blocker.meaning, quoted)
    finding = difference.finding(
        stage=blocker.stage,
        probe="example",
        party=blocker.party,
        advice=blocker.advice,
        suspect_locations=blocker.lines,
    )
    return Failure(finding, difference)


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
            assert ModuleReference(model, arguments, Options()).first_calls
    except Rejected as error:
        place = f" (at {error.location})" if error.location else ""
        raise InputError(f"{problem} {error.text}{place}") from error
