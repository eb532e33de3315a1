"""``opcheck fix``"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from opcheck.api.mending.fix_session import fix_target
from opcheck.api.targets import HUB
from opcheck.baselines.known_failures import suppressed
from opcheck.cli.delivery import Delivery
from opcheck.cli.flags.checking import CheckFlags
from opcheck.cli.flags.groups import flag
from opcheck.cli.flags.outputs import ViewFlags
from opcheck.cli.flags.review import RegressionFlags
from opcheck.cli.loading import TargetArgument, TargetFlags
from opcheck.report import default_log


def fix(
    target: TargetArgument,
    output: Annotated[Path, flag("The file to write.", "-o", "--output", metavar="FIXED.onnx")],
    views: ViewFlags,
    checking: CheckFlags,
    regression: RegressionFlags,
    given: TargetFlags,
    source: Annotated[
        Path | None, flag("Mend this file instead of exporting.", "--from", metavar="FILE.onnx")
    ] = None,
    log: Annotated[
        Path | None, flag("The log (default reports/<name>.sarif).", "--log", metavar="LOG.sarif")
    ] = None,
    fix_timeout: Annotated[
        float | None, flag("Time limit for the search (default 600).", metavar="SECONDS")
    ] = None,
    keep_partial: Annotated[
        bool, flag("Write a partly mended file too, but never over another.", "--keep-partial")
    ] = False,
) -> None:
    """Write an ONNX file that is right, and say what had to be changed."""
    log = log or default_log(output.stem)
    # A transformers model may need a folder, and then its files are what is written.
    models = [] if target.startswith(HUB) and output.is_dir() else [output]
    delivery = Delivery(views, regression, log, reads=[target, given.inputs, source], models=models)
    each_runtime = [
        replace(
            options,
            fix_timeout=options.fix_timeout if fix_timeout is None else fix_timeout,
            keep_partial_fix=options.keep_partial_fix or keep_partial,
        )
        for options in checking.options(delivery.options)
    ]
    loaded, (options, *also) = given.load(target, each_runtime)
    report = fix_target(loaded, output, options, delivery.settings, source, also)
    status = delivery.finish(report, partial=True)
    # Status 0 promises a right file, so a baseline excuses nothing here.
    raise typer.Exit(status or suppressed(report, delivery.settings).status)
