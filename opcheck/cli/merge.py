"""``opcheck merge``"""

from pathlib import Path
from typing import Annotated

import typer

from opcheck import api
from opcheck.cli.output_flags import OutputFlags
from opcheck.cli.regression_flags import RegressionFlags
from opcheck.regression import logs
from opcheck.regression.merging import merged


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
