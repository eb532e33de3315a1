"""``opcheck check``"""

from dataclasses import replace
from typing import Annotated

import typer

from opcheck import api, targets
from opcheck.cli.check_flags import CheckFlags
from opcheck.cli.flag_groups import flag
from opcheck.cli.output_flags import OutputFlags
from opcheck.errors import InputError
from opcheck.options import Options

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
    inputs: Annotated[
        str | None, flag("Returns a list of further input sets.", metavar="FILE.py:FUNCTION")
    ] = None,
) -> None:
    """Export a model, and check every node and the whole of it."""
    each_runtime = checking.options(Options())
    outputs.refuse_early(api.default_log("model"))
    loaded = targets.load(target)
    if inputs:
        input_sets = targets.call(inputs)[1]
        each_runtime = [replace(options, inputs=input_sets) for options in each_runtime]

    report = api.check_target(loaded, *each_runtime)
    for run in report.runs:
        if run.input_error:
            raise InputError(run.input_error)
    outputs.deliver(report, api.default_log(report.runs[0].model))
    raise typer.Exit(report.status)
