"""``opcheck compile``"""

import sys
from pathlib import Path
from typing import Annotated

import typer

from opcheck.api import targets
from opcheck.api.compiling import CompileError, compile_target
from opcheck.cli.delivery import Delivery
from opcheck.cli.flags.checking import CheckFlags
from opcheck.cli.flags.groups import flag
from opcheck.cli.flags.outputs import ViewFlags
from opcheck.cli.loading import TargetArgument
from opcheck.config.options import Options
from opcheck.report import default_log
from opcheck.runtimes.registry import OPENVINO_FX
from opcheck.support.files import write_atomically, writing


def compile(
    target: TargetArgument,
    output: Annotated[Path, flag("Where to write the blob.", "-o", "--output", metavar="BLOB")],
    runtime_option: Annotated[
        list[str] | None,
        flag("A compile spec: device, or a property. Repeatable.", metavar="KEY=VALUE"),
    ] = None,
) -> None:
    """Compile a model to an OpenVINO blob, and write it only if it matches PyTorch.

    The blob has static shapes: those of the example inputs.
    """
    (options,) = CheckFlags(runtime_option=runtime_option).options(Options(runtime=OPENVINO_FX))
    delivery = Delivery(ViewFlags(), reads=[target], models=[output])
    try:
        blob = compile_target(targets.load(target), options)
    except CompileError as error:
        delivery.finish(error.diagnostics, default_log(output.stem))
        print(f"opcheck: {output} was not written. {error}", file=sys.stderr)
        raise typer.Exit(1) from None
    with writing(output):
        write_atomically(output, blob)
    print(
        f"Wrote {output} ({len(blob):,} bytes). Imported again, it matches PyTorch."
        " Its shapes are static: those of the example inputs."
    )
