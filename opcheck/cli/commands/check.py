"""``opcheck check``"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from opcheck.api import targets
from opcheck.api.launch import check_target, require_good_input
from opcheck.cli.delivery import Delivery
from opcheck.cli.fix_command import with_fix_command
from opcheck.cli.flags.checking import CheckFlags, InputsFlag
from opcheck.cli.flags.outputs import OutputFlags
from opcheck.cli.flags.review import RegressionFlags
from opcheck.report import default_log

TargetArgument = Annotated[
    str,
    typer.Argument(
        metavar="TARGET",
        help="file.py:function, package.module:function, model.pt2 or model.onnx. The function"
        " returns (model, args) or (model, args, export_kwargs).",
    ),
]


def check(
    target: TargetArgument,
    outputs: OutputFlags,
    checking: CheckFlags,
    regression: RegressionFlags,
    inputs: InputsFlag = None,
) -> None:
    """Export a model, and check every node and the whole of it.

    Given an ONNX file, hold the runtime and its optimizations against plain ONNX Runtime.
    """
    delivery = Delivery(outputs, regression, default_log("model"), reads=[target, inputs])
    each_runtime = checking.options(delivery.options)
    loaded = targets.load(target)
    if inputs:
        input_sets = targets.input_sets(inputs)
        each_runtime = [replace(options, inputs=input_sets) for options in each_runtime]

    report = require_good_input(check_target(loaded, *each_runtime))
    source = ["--from", target] if isinstance(loaded.model, Path) else []
    arguments = [target, *source, *(["--inputs", inputs] if inputs else [])]
    report = with_fix_command(report, arguments, checking)
    raise typer.Exit(delivery.finish(report, default_log(report.runs[0].model), partial=True))
