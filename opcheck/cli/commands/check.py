"""``opcheck check``"""

from dataclasses import replace
from typing import Annotated

import typer

from opcheck.api import checking as api
from opcheck.api import targets
from opcheck.cli.delivery import Delivery
from opcheck.cli.fix_command import with_fix_command
from opcheck.cli.flags.checking import CheckFlags
from opcheck.cli.flags.groups import flag
from opcheck.cli.flags.outputs import OutputFlags
from opcheck.cli.flags.review import RegressionFlags

TargetArgument = Annotated[
    str,
    typer.Argument(
        metavar="TARGET",
        help="file.py:function, package.module:function or model.pt2. The function returns"
        " (model, args) or (model, args, export_kwargs).",
    ),
]


def check(
    target: TargetArgument,
    outputs: OutputFlags,
    checking: CheckFlags,
    regression: RegressionFlags,
    inputs: Annotated[
        str | None, flag("Returns a list of further input sets.", metavar="FILE.py:FUNCTION")
    ] = None,
) -> None:
    """Export a model, and check every node and the whole of it."""
    delivery = Delivery(outputs, regression, api.default_log("model"), reads=[target, inputs])
    each_runtime = checking.options(delivery.options)
    loaded = targets.load(target)
    if inputs:
        input_sets = targets.call(inputs)[1]
        each_runtime = [replace(options, inputs=input_sets) for options in each_runtime]

    report = api.require_good_input(api.check_target(loaded, *each_runtime))
    report = with_fix_command(report, [target, *(["--inputs", inputs] if inputs else [])], checking)
    raise typer.Exit(delivery.finish(report, api.default_log(report.runs[0].model), partial=True))
