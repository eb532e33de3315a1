"""Making a build of an export, and checking it as any other export."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import onnx_ir as ir
import torch

from opcheck.checks.blocked.report import all_blockers, failure_of
from opcheck.checks.file.pipeline import check_file
from opcheck.checks.file.request import FileCheck
from opcheck.checks.file.torchscript import check_traced_export
from opcheck.checks.pipeline import Checked, check_export
from opcheck.checks.record import RunRecord
from opcheck.exporter import saving
from opcheck.exporter.private import pytree
from opcheck.inputs.data.source import Data
from opcheck.isolation.forking import isolated
from opcheck.judge.outcome import Differs
from opcheck.locate import blockers
from opcheck.locate.failure import Failure
from opcheck.mend import changes, costs
from opcheck.mend.build import Build
from opcheck.mend.builder import Blocked, Builder
from opcheck.mend.node_search import is_worth_mending
from opcheck.mend.plan import entered
from opcheck.mend.tools import Tools
from opcheck.mend.trial import Export, Trial, failures_in, worst
from opcheck.models.candidates import Host
from opcheck.models.dynamo import DynamoRoute
from opcheck.models.model import TIMES_NODE_TIMEOUT
from opcheck.models.subject import Subject
from opcheck.onnx_graph import storage
from opcheck.report import Report
from opcheck.results import messages, rules
from opcheck.results.base import Location
from opcheck.support import debug


class ExportCheck:
    """The loop's ``check``. It patches torch, so it runs only apart from the user's process."""

    def __init__(
        self,
        subject: Subject,
        name: str,
        origin: Location | None,
        tools: Tools,
        keep: Callable[[Subject], Any] = lambda subject: None,
        explains: bool = True,
    ) -> None:
        """``keep`` gives a subject's module as it is now, for ``check_export``."""
        self._subject, self._name, self._origin = subject, name, origin
        self._tools, self._keep, self._explains = tools, keep, explains
        self.contexts = contextlib.ExitStack()
        """Those of the last build stay in force, for the remedies that look into it."""
        self.records: dict[Trial, RunRecord] = {}

    def __call__(self, build: Build) -> Trial:
        return worst([self._on(tools, build) for tools in self._tools.each])

    def _on(self, tools: Tools, build: Build) -> Trial:
        self._tools = tools
        self.contexts.close()
        self.contexts.enter_context(entered(build.contexts))
        trial = (self._compared if build.file or build.is_traced else self._exported)(build)
        if not (build.edits and trial.file and trial.is_right):
            return trial
        model = storage.load(trial.file)
        for edit in build.edits:
            edit(model)
        inputs = tuple(Data.of(self._tools.options.inputs))
        users = replace(build, subject=self._subject, inputs=inputs)
        return self._on(
            tools, replace(users, file=self._tools.save(model), changes=trial.changes, edits=())
        )

    def new_record(self, inputs: Sequence[Any]) -> RunRecord:
        options = replace(self._tools.options, inputs=tuple(inputs))
        record = RunRecord(self._name, options, self._origin, self._subject.exporter.settings)
        record.runtime = self._tools.worker.describe()
        return record

    def _exported(self, build: Build) -> Trial:
        tools, plan, plain = self._tools, build.plan, build.subject
        assert plain
        # The subject is kept too, so that its id stays its own.
        builder, kept = tools.once(
            id(plain), lambda: (Builder(plain, tools.modes), self._keep(plain))
        )
        exporter, record = builder.exporter(plan), self.new_record(build.inputs)
        subject = Subject(plain.model, plain.args, exporter)
        tools.progress("Exporting", 0, None)
        try:
            program = builder.program(plan)
        except Blocked as blocked:
            return self._blocked(build, Export(builder, Checked(subject), blocked), record)
        host = Host(tools.worker, program, tools.options.timeout * TIMES_NODE_TIMEOUT)
        file, seconds, model = None, None, builder.model(exporter)
        if isinstance(model, ir.Model):
            saving.save(model, file := tools.new_path(), plain.exporter.settings)
            run, example = (loaded := host.load(file)).run, builder.example() or []
            seconds = costs.seconds_of(lambda: not isinstance(run(example), Differs))
        shipped = loaded if isinstance(model, ir.Model) else model
        route = DynamoRoute(exporter, host, lambda: builder.captured(plan), lambda: shipped)
        checked = Checked(subject)
        with record.guard("checking the export"):
            how = subject, route, tools.worker, record, tools.progress, kept
            checked = check_export(*how, explains=self._explains)
        failures = [each for each in checked.failures if is_worth_mending(each, tools.options)]
        failures = failures or list(_doubts(record))
        build = replace(build, inputs=(*build.inputs, *failing_sizes(plain, failures)))
        trial = Trial(build, tools, record.report(), failures, file, Export(builder, checked))
        trial.node_changes = changes.node_changes(plan, program, builder.origins(plan))
        trial.seconds, self.records[trial] = seconds, record
        return trial

    def _blocked(self, build: Build, export: Export, record: RunRecord) -> Trial:
        assert export.blocked
        stage, error, subject = export.blocked.stage, export.blocked.error, export.builder.subject
        debug.note_error(f"in a build's {stage}", error)
        failure = failure_of(blockers.from_export(stage, error))
        record.results.append(messages.failed([failure.finding], "model", location=self._origin))
        find = functools.partial(all_blockers, subject, stage, error, record.options)
        trial = Trial(build, self._tools, record.report(), [failure], export=export)
        trial.blockers = lambda: self._tools.once(
            (id(subject), all_blockers), lambda: isolated(find)
        )
        return trial

    def _compared(self, build: Build) -> Trial:
        """A file, or a TorchScript export, which has no graph to go by."""
        subject, tools, file = build.subject, self._tools, build.file or self._tools.new_path()
        assert subject
        options, settings = replace(tools.options, inputs=build.inputs), subject.exporter.settings
        model = subject.model, subject.args, settings.get("kwargs")
        request = FileCheck(*model, file, self._name, self._origin, traced=True)
        settings = {key: value for key, value in settings.items() if key != "f"}

        def check() -> Report:
            if build.file:
                return check_file(request, options, tools.progress)
            return check_traced_export(request, options, settings, True, tools.progress)

        with tools.modes.entered():
            report = isolated(check)
        failures = list(failures_in(report))
        return Trial(build, tools, report, failures, file if file.is_file() else None)


def _doubts(record: RunRecord) -> Iterator[Failure]:
    """Another build may be exact where this one differs as a tie may, or share the noise."""
    for rule, stage in ((rules.ILL_CONDITIONED, "decomposition"), (rules.RANDOM, "capture")):
        if any((each.scope, each.rule_id) == ("model", rule.id) for each in record.results):
            doubt = Differs(rule, "cannot be compared")
            yield Failure(doubt.finding(stage=stage, probe="example"), doubt)


def failing_sizes(subject: Subject, failures: Sequence[Failure]) -> Iterator[Any]:
    """The check of another capture may not think of the sizes at which this one went wrong."""
    structure = pytree.tree_structure(subject.arguments)
    for failure in failures:
        leaves, finding = getattr(failure.case, "inputs", None), failure.finding
        if leaves and not failure.op and (finding.stage, finding.probe) == ("capture", "shapes"):
            args, kwargs = pytree.tree_unflatten(leaves, structure)
            yield (*args, kwargs)


@contextlib.contextmanager
def plain_modes() -> Iterator[None]:
    """A graph has its casts written out, and needs no gradients."""
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        yield
