"""``opcheck merge``"""

from pathlib import Path
from typing import Annotated

import typer

from opcheck.batch.jobs.merge import merged
from opcheck.cli.delivery import Delivery
from opcheck.cli.flags.outputs import OutputFlags
from opcheck.cli.flags.review import RegressionFlags
from opcheck.report import default_log, load_with_reproductions


def merge(
    parts: Annotated[list[Path], typer.Argument(metavar="LOG.sarif...")],
    outputs: OutputFlags,
    regression: RegressionFlags,
) -> None:
    """Join logs, such as those of shards, into one."""
    delivery = Delivery(outputs, regression, default_log("merged"), reads=parts)
    report = merged({str(part): load_with_reproductions(part) for part in parts})
    raise typer.Exit(delivery.finish(report, every_model=True))
