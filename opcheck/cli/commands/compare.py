"""``opcheck compare``"""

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

_REFERENCE = (
    "file.py:function, package.module:function, model.pt2 or another ONNX file. The function"
    " returns (model, args) or (model, args, export_kwargs)."
)


def compare(
    reference: Annotated[str, typer.Argument(metavar="REFERENCE", help=_REFERENCE)],
    file: Annotated[Path, typer.Argument(metavar="FILE.onnx", help="The file that you ship.")],
    outputs: OutputFlags,
    checking: CheckFlags,
    regression: RegressionFlags,
    inputs: InputsFlag = None,
) -> None:
    """Check any ONNX file against its model, and name the nodes that are wrong or cost most."""
    log = default_log(file.stem)
    delivery = Delivery(outputs, regression, log, reads=[reference, file, inputs])
    each_runtime = checking.options(delivery.options)
    loaded = targets.load(reference)
    if inputs:
        input_sets = targets.input_sets(inputs)
        each_runtime = [replace(options, inputs=input_sets) for options in each_runtime]

    report = require_good_input(check_target(loaded.against(file), *each_runtime))
    arguments = [reference, "--from", str(file), *(["--inputs", inputs] if inputs else [])]
    raise typer.Exit(delivery.finish(with_fix_command(report, arguments, checking), partial=True))
