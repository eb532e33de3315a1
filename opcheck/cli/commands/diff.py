"""``opcheck diff``"""

from pathlib import Path
from typing import Annotated

import typer

from opcheck.batch import logs
from opcheck.cli.flags.outputs import OutputFlags
from opcheck.cli.flags.review import ReviewFlags


def diff(
    old: Annotated[Path, typer.Argument(metavar="OLD.sarif")],
    new: Annotated[Path, typer.Argument(metavar="NEW.sarif")],
    outputs: OutputFlags,
    reviewing: ReviewFlags,
) -> None:
    """Show what changed between two logs. Exits with 1 on new failures or lost coverage."""
    review = reviewing.against(old, outputs)
    raise typer.Exit(review.finish(logs.load(new)))
