"""``fix`` for a file that somebody else made: the loop, with ``compare`` as its check."""

import contextlib
import functools
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from opcheck.checks.file.folders import one_file
from opcheck.checks.file.pipeline import Examination
from opcheck.checks.file.request import FileCheck
from opcheck.checks.file.sides import Sides
from opcheck.checks.record import RunRecord
from opcheck.config.options import Options
from opcheck.isolation.forking import isolated
from opcheck.locate.failure import Failure
from opcheck.locate.file.diagnosis import Ranks
from opcheck.mend import costs
from opcheck.mend.build import Build, Refusal
from opcheck.mend.loop import MendingLoop
from opcheck.mend.parts import Parts
from opcheck.mend.remedies import REMEDIES
from opcheck.mend.runtime import remedies as runtime
from opcheck.mend.tools import Tools
from opcheck.mend.trial import Shipped, Trial, failures_in, worst
from opcheck.onnx_graph.editing import Edit
from opcheck.onnx_graph.file import OnnxFile
from opcheck.report import Report
from opcheck.results import rules
from opcheck.support.progress import OnProgress


def mend_file(
    request: FileCheck,
    options: Options,
    destination: Path,
    progress: OnProgress,
    also: Sequence[Options] = (),
) -> Report:
    """Writes the best file that it reaches, and reports on that. Not for the user's process."""
    record = RunRecord(request.name, options, request.origin)
    with record.guard("mending the file"), contextlib.ExitStack() as stack:
        request = one_file(request)
        sides, *others = (stack.enter_context(Sides(request, each)) for each in (options, *also))
        tools = Tools(options, sides.worker, sides.worker.folder / destination.name, progress)
        for other in others:
            tools.add_runtime(other.options, other.worker)

        def check(build: Build) -> Trial:
            return worst(map(functools.partial(_check, build=build), [sides, *others], tools.each))

        loop = MendingLoop(check(Build(file=request.path)), REMEDIES, check)
        best = loop.mend().shipped
        assert best
        # External data goes under the destination's name, so that it clashes with no other file.
        if best.file.has_external_data:
            Edit(best.file).save(destination)
        else:
            shutil.copyfile(best.file.path, destination)
        return loop.report()
    return record.report()


def as_a_shipped_file(failure: Failure, trial: Trial) -> Iterator[Build | Refusal]:
    """The last remedy for an export that only its runtime gets wrong: those for a file."""
    subject, failures, tools = trial.build.subject, runtime.counting(trial), trial.tools
    # What only a node's own probes show, the check of a file would pass.
    shows = all(
        runtime.is_the_runtimes(f) and not (f.op and f.finding.probe not in ("example", "user"))
        for f in failures
    )
    if not (subject and trial.file and failures and failure is failures[0] and shows):
        return
    tools.step("Mending the file")
    model = subject.model, subject.args, subject.exporter.settings.get("kwargs")
    request, path = FileCheck(*model, trial.file, "file", None, traced=True), tools.new_path()
    options, *also = (replace(each.options, inputs=trial.build.inputs) for each in tools.each)
    with tools.modes.entered():
        report = isolated(lambda: mend_file(request, options, path, tools.progress, also))
    if not (mending := report.runs[0].mending):
        return
    if report.ok and mending.changes:
        made = (*trial.changes, *mending.changes)
        yield replace(trial.build, file=path, changes=made, means="mended as a file")
    yield from (Refusal(*each) for left in mending.unmended for each in left.refused.items())


def _check(sides: Sides, tools: Tools, build: Build) -> Trial:
    assert build.file
    file = sides.file if build.file == sides.request.path else OnnxFile(build.file)
    record = RunRecord(sides.request.name, sides.options, sides.request.origin)
    parts = tools.once((Parts, id(sides)), lambda: Parts(sides.options.memory_limit_gb))
    # With inputs, the search ranks the layers on its own part of them.
    ranks: Ranks = "never" if sides.options.has_inputs else "for blame"
    examination = Examination(sides, file, record, tools.progress, ranks)
    precision = examination.run(parts.stream)
    if record.agreement and parts.is_split:
        record.agreement = structs.replace(record.agreement, is_unseen=True)
    report = record.report(precision=precision)
    shipped = Shipped(sides, file, examination, parts)
    # The format comes first, since all else was found in a copy that the runtime reads.
    failures = sorted(failures_in(report), key=lambda f: f.finding.rule_id != rules.UNREADABLE.id)
    trial = Trial(build, tools, report, failures, file.path, shipped=shipped)
    if not examination.judged[0].failure:
        comparison = examination.comparison
        feeds = comparison.pairing.feeds(comparison.example.inputs)
        run = comparison.runner.run_path
        trial.seconds = costs.seconds_of(lambda: bool(run(comparison.file.path, feeds, "default")))
    return trial
