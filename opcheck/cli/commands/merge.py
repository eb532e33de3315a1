"""``opcheck merge``"""

from pathlib import Path
from typing import Annotated

import typer

from opcheck.api import checking as api
from opcheck.batch import logs
from opcheck.batch.merge import merged
from opcheck.cli.flags.outputs import OutputFlags
from opcheck.cli.flags.review import RegressionFlags


def merge(
    parts: Annotated[list[Path], typer.Argument(metavar="LOG.sarif...")],
    outputs: OutputFlags,
    regression: RegressionFlags,
) -> None:
    """Join logs, such as those of shards, into one."""
    log = api.default_log("merged")
    review = regression.begin(outputs, log)
    report = merged({str(part): logs.load(part) for part in parts})
    raise typer.Exit(review.finish(report, log, every_model=True))
