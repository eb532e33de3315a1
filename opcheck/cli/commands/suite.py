"""``opcheck suite``"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from opcheck.batch.suite import read_jobs
from opcheck.cli.delivery import Delivery
from opcheck.cli.flags.checking import CheckFlags
from opcheck.cli.flags.jobs import JobFlags
from opcheck.cli.flags.outputs import OutputFlags
from opcheck.cli.flags.review import RegressionFlags
from opcheck.config.options import Options
from opcheck.report import default_log


def suite(
    file: Annotated[Path, typer.Argument(metavar="SUITE.toml")],
    outputs: OutputFlags,
    running: JobFlags,
    regression: RegressionFlags,
    checking: CheckFlags,
) -> None:
    """Check many models, each in its own process."""
    log = outputs.output or default_log(running.default_name(file.stem))
    regression = replace(
        regression,
        junit=regression.junit or _beside(log, ".junit.xml"),
        markdown=regression.markdown or _beside(log, ".summary.md"),
    )
    delivery = Delivery(outputs, regression, log, reads=[file])
    # A mistake in the flags is not to be blamed on the file's first model.
    checking.options(delivery.options)

    def each_runtime(options: Options, runtimes: Sequence[str]) -> list[Options]:
        return replace(checking, runtime=checking.runtime or list(runtimes)).options(options)

    jobs = read_jobs(file, delivery.options, each_runtime)
    delivery.protect(*(source for job in jobs for source in job.sources))
    with running.run(jobs, log) as report:
        status = delivery.finish(report, partial=bool(running.shard), every_model=True)
    # A matrix may have more machines than the suite has models.
    raise typer.Exit(status if report.runs else 0)


def _beside(log: Path, suffix: str) -> Path | None:
    return log.with_suffix(suffix) if log.suffix == ".sarif" else None
