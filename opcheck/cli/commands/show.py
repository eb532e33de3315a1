"""``opcheck show``"""

from pathlib import Path
from typing import Annotated

import typer

from opcheck.cli.delivery import Delivery
from opcheck.cli.flags.outputs import OutputFlags
from opcheck.report import load_with_reproductions


def show(log: Annotated[Path, typer.Argument(metavar="LOG.sarif")], outputs: OutputFlags) -> None:
    """Show a saved log: its summary, and with --html or --graph its page or picture."""
    Delivery(outputs, reads=[log]).finish(load_with_reproductions(log))
