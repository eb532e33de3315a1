"""``fix`` for a file that somebody else made: the loop, with ``compare`` as its check."""

import functools
import shutil
from pathlib import Path

from opcheck.checks.file.pipeline import Examination
from opcheck.checks.file.request import FileCheck
from opcheck.checks.file.sides import Sides
from opcheck.checks.record import RunRecord
from opcheck.config.options import Options
from opcheck.mend import costs
from opcheck.mend.build import Build
from opcheck.mend.loop import Loop
from opcheck.mend.remedies import REMEDIES
from opcheck.mend.tools import Tools
from opcheck.mend.trial import Shipped, Trial, failures_in
from opcheck.onnx_graph.editing import Edit
from opcheck.onnx_graph.file import OnnxFile
from opcheck.report import Report
from opcheck.support.progress import OnProgress


def mend_file(
    request: FileCheck, options: Options, destination: Path, progress: OnProgress
) -> Report:
    """Writes the best file that it reaches, and reports on that. Not for the user's process."""
    record = RunRecord(request.name, options, request.origin)
    with record.guard("mending the file"), Sides(request, options) as sides:
        tools = Tools(options, sides.worker, sides.worker.folder / destination.name, progress)
        check = functools.partial(_check, sides, tools)
        loop = Loop(check(Build(file=request.path)), REMEDIES, check)
        best = loop.mend().shipped
        assert best
        # External data goes under the destination's name, so that it clashes with no other file.
        if best.file.has_external_data:
            Edit(best.file).save(destination)
        else:
            shutil.copyfile(best.file.path, destination)
        return loop.report()
    return record.report()


def _check(sides: Sides, tools: Tools, build: Build) -> Trial:
    assert build.file
    file = sides.file if build.file == sides.request.path else OnnxFile(build.file)
    record = RunRecord(sides.request.name, sides.options, sides.request.origin)
    examination = Examination(sides, file, record, tools.progress, "for blame")
    report = record.report(precision=examination.run())
    shipped = Shipped(sides, file, examination)
    trial = Trial(build, tools, report, list(failures_in(report)), file.path, shipped=shipped)
    if not examination.judged[0].failure:
        comparison = examination.comparison
        feeds = comparison.pairing.feeds(comparison.example.inputs)
        run = comparison.runner.run_path
        trial.seconds = costs.seconds_of(lambda: bool(run(file.path, feeds, "default")))
    return trial
