"""``opcheck diff``"""

from pathlib import Path
from typing import Annotated

import typer

from opcheck.cli.delivery import Delivery
from opcheck.cli.flags.outputs import OutputFlags
from opcheck.cli.flags.review import ReviewFlags
from opcheck.report import load_with_reproductions


def diff(
    old: Annotated[Path, typer.Argument(metavar="OLD.sarif")],
    new: Annotated[Path, typer.Argument(metavar="NEW.sarif")],
    outputs: OutputFlags,
    reviewing: ReviewFlags,
) -> None:
    """Show what changed between two logs. Exits with 1 on new failures or lost coverage."""
    delivery = Delivery(outputs, reviewing, reads=[new], old=old)
    raise typer.Exit(delivery.finish(load_with_reproductions(new)))
