"""``opcheck check``"""

from dataclasses import replace
from pathlib import Path

import typer

from opcheck.api.launch import check_target, require_good_input
from opcheck.cli.delivery import Delivery
from opcheck.cli.fix_command import with_fix_command, with_replay_command
from opcheck.cli.flags.checking import CheckFlags
from opcheck.cli.flags.outputs import OutputFlags
from opcheck.cli.flags.review import RegressionFlags
from opcheck.cli.loading import TargetArgument, TargetFlags
from opcheck.report import default_log


def check(
    target: TargetArgument,
    outputs: OutputFlags,
    checking: CheckFlags,
    regression: RegressionFlags,
    given: TargetFlags,
) -> None:
    """Export a model, and check every node and the whole of it.

    Given an ONNX file, hold the runtime and its optimizations against plain ONNX Runtime.
    """
    delivery = Delivery(outputs, regression, default_log("model"), reads=[target, given.inputs])
    loaded, each_runtime = given.load(target, checking.options(delivery.options))
    report = require_good_input(check_target(loaded, *each_runtime))
    words = ["check", target, *replace(given, inputs=None).words]
    report = with_replay_command(report, words, outputs.output or default_log("model"), checking)
    source = ["--from", target] if isinstance(loaded.model, Path) else []
    arguments = [target, *source, *given.words]
    report = with_fix_command(report, arguments, checking)
    raise typer.Exit(
        delivery.finish(report, default_log(loaded.name or report.runs[0].model), partial=True)
    )
