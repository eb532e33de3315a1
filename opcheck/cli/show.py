"""``opcheck show``"""

from pathlib import Path
from typing import Annotated

import typer

from opcheck.cli.output_flags import OutputFlags
from opcheck.report import Report


def show(log: Annotated[Path, typer.Argument(metavar="LOG.sarif")], outputs: OutputFlags) -> None:
    """Show a saved log."""
    outputs.refuse_early()
    outputs.deliver(Report.load(log))
