"""The cures that ``check`` offers: one step of the loop, with remedies that the user can repeat."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from msgspec import structs

from opcheck.checks.pipeline import Checked
from opcheck.checks.record import RunRecord
from opcheck.config.options import DEFAULT_PROBES
from opcheck.exporter.steps import without_strict_capture
from opcheck.inputs.data.source import Data
from opcheck.isolation.forking import isolated
from opcheck.isolation.link import Died
from opcheck.locate.blockers import Blocker, Kind
from opcheck.locate.failure import Failure, changed
from opcheck.mend.build import Build, Refused
from opcheck.mend.builder import Blocked, Builder
from opcheck.mend.checking import ExportCheck, failing_sizes, plain_modes
from opcheck.mend.loop import MendingLoop
from opcheck.mend.remedies import arguments, graph, other_exporter, switches
from opcheck.mend.tools import Tools
from opcheck.mend.trial import Export, Remedy, Trial
from opcheck.models.model import TIMES_NODE_TIMEOUT
from opcheck.results import messages
from opcheck.results.cures import Cure
from opcheck.runtimes.registry import OPENVINO_FX
from opcheck.runtimes.worker.client import Worker

_OF_SIZES = "capture", "shapes"
CURES: tuple[Remedy, ...] = (
    switches.flipped_switches,
    arguments.registered_containers,
    arguments.larger_example,
    graph.strict_capture,
    other_exporter.torchscript,
)


def add_cure(
    checked: Checked,
    record: RunRecord,
    blocked: Blocked | None = None,
    blockers: Sequence[Blocker] = (),
    remedies: Sequence[Remedy] = CURES,
) -> None:
    """For an export that raised, or whose capture holds for some sizes only."""
    failures = [
        each
        for each in checked.failures
        if not each.op and (blocked or (each.finding.stage, each.finding.probe) == _OF_SIZES)
    ]
    kinds, options = {blocker.kind for blocker in blockers}, record.options
    if not (failures and checked.subject.has_data) or options.runtime == OPENVINO_FX:
        return
    if Kind.DYNAMIC_SHAPES in kinds:
        return
    if not kinds <= {Kind.FROZEN_SIZE, Kind.OTHER}:
        remedies = [each for each in remedies if each is not graph.strict_capture]
    with record.guard("trying cures"), contextlib.suppress(Died):
        how = checked, record, failures, blocked, blockers, remedies
        if cure := isolated(lambda: _find_cure(*how), options.timeout * TIMES_NODE_TIMEOUT):
            _enter(failures[0], changed(failures[0], cures=(Cure(change=cure),)), checked, record)


def _find_cure(
    checked: Checked,
    record: RunRecord,
    failures: Sequence[Failure],
    blocked: Blocked | None,
    blockers: Sequence[Blocker],
    remedies: Sequence[Remedy],
) -> str:
    subject, given = checked.subject, record.options
    probes = tuple(dict.fromkeys([*given.probes, *DEFAULT_PROBES]))
    options = replace(given, probes=probes, reproductions=False, fail_on="error", min_coverage=0)
    with Worker(options.runtime, options.runtime_settings) as worker, without_strict_capture():
        tools = Tools(options, worker)
        check = ExportCheck(subject, record.name, None, tools, explains=False)

        def only_if_right(build: Build) -> Trial:
            with check.contexts:
                trial = check(build)
            if not trial.is_right:
                raise Refused("it does not pass the check")
            return trial

        build = Build(
            subject, inputs=(*Data.of(options.inputs).first, *failing_sizes(subject, failures))
        )
        export = Export(Builder(subject), checked, blocked)
        first = Trial(build, tools, record.report(), failures[:1], export=export)
        first.blockers = lambda: blockers
        with plain_modes():
            return MendingLoop(first, remedies, only_if_right).mend(most_steps=1).build.cure


def _enter(old: Failure, new: Failure, checked: Checked, record: RunRecord) -> None:
    checked.failures[checked.failures.index(old)] = new
    for index, result in enumerate(record.results):
        if old.finding in result.findings:
            findings = tuple(new.finding if f == old.finding else f for f in result.findings)
            record.results[index] = messages.worded(structs.replace(result, findings=findings))
