"""``opcheck compare``"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from opcheck.api.launch import check_target, require_good_input
from opcheck.cli.delivery import Delivery
from opcheck.cli.fix_command import with_fix_command, with_replay_command
from opcheck.cli.flags.checking import CheckFlags
from opcheck.cli.flags.jobs import ShareFlags
from opcheck.cli.flags.outputs import OutputFlags
from opcheck.cli.flags.review import RegressionFlags
from opcheck.cli.loading import TARGET_HELP, TargetFlags
from opcheck.report import default_log


def compare(
    reference: Annotated[str, typer.Argument(metavar="REFERENCE", help=TARGET_HELP)],
    file: Annotated[
        Path, typer.Argument(metavar="FILE.onnx", help="The file that you ship, or its folder.")
    ],
    outputs: OutputFlags,
    checking: CheckFlags,
    regression: RegressionFlags,
    given: TargetFlags,
    shares: ShareFlags,
) -> None:
    """Check any ONNX file against its model, and name the nodes that are wrong or cost most."""
    log = default_log(file.stem)
    delivery = Delivery(outputs, regression, log, reads=[reference, file, given.inputs])
    loaded, each_runtime = given.load(reference, checking.options(delivery.options))
    names: dict[str, Any] = {"target": reference, "arguments": given.arguments, "file": str(file)}
    names |= {"inputs": given.inputs, "metric": checking.metric}
    each_runtime = [shares.measured(options, names) for options in each_runtime]
    report = require_good_input(check_target(loaded.against(file), *each_runtime))
    words = ["compare", reference, str(file), *replace(given, inputs=None).words]
    report = with_replay_command(report, words, outputs.output or log, checking)
    arguments = [reference, "--from", str(file), *given.words]
    if all(run.file == str(file) for run in report.runs):  # fix takes one file.
        report = with_fix_command(report, arguments, checking)
    raise typer.Exit(delivery.finish(report, partial=True))
