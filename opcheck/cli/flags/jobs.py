"""The flags that say how jobs run, shared by the commands that have many."""

import contextlib
import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from msgspec.structs import replace

from opcheck.batch.jobs.job import Job
from opcheck.batch.jobs.merge import MOST_SHARDS
from opcheck.cli.flags.groups import flag
from opcheck.config.options import Options
from opcheck.report import Report
from opcheck.support.errors import InputError


@dataclass(frozen=True)
class ShareFlags:
    """Where the inputs of one comparison run."""

    jobs: Annotated[
        int | None, flag("Share the --inputs among this many jobs.", "-j", "--jobs", metavar="N")
    ] = None
    scheduler: Annotated[
        str | None, flag("Share them among this Dask scheduler's workers.", metavar="ADDRESS")
    ] = None

    def measured(self, options: Options, names: dict[str, Any]) -> Options:
        from opcheck.batch import shares
        from opcheck.batch.jobs import executors

        JobFlags(self.jobs, scheduler=self.scheduler)  # It refuses what does not go together.
        if (self.jobs or self.scheduler) and not options.has_inputs:
            raise InputError("--jobs and --scheduler share the --inputs, so give some.")
        if address := self.scheduler:
            count = executors.threads_on_dask(address)
            execute = functools.partial(executors.on_dask, address=address)
        else:
            count = self.jobs or 1
            execute = functools.partial(executors.locally, at_once=count)
        is_shared = address or count > 1
        return shares.measured_in_shares(options, names, count, execute) if is_shared else options


@dataclass(frozen=True)
class JobFlags:
    """How many jobs run, where, and within which limits."""

    jobs: Annotated[
        int | None, flag("How many jobs run at once (default 1).", "-j", "--jobs", metavar="N")
    ] = None
    resume: Annotated[
        bool, flag("Keep the jobs that an interrupted run to this log finished.", "--resume")
    ] = False
    shard: Annotated[
        str | None, flag("Run just the I-th of N shares, for opcheck merge.", metavar="I/N")
    ] = None
    scheduler: Annotated[
        str | None, flag("Run the jobs on this Dask scheduler's workers.", metavar="ADDRESS")
    ] = None
    job_timeout: Annotated[float | None, flag("Time limit for each job.", metavar="SECONDS")] = None
    job_memory_gb: Annotated[float | None, flag("Memory limit for each job.", metavar="GB")] = None

    def __post_init__(self) -> None:
        for name in ("jobs", "job_timeout", "job_memory_gb"):
            value = getattr(self, name)
            if value is not None and not value > 0:
                raise InputError(f"--{name.replace('_', '-')} must be above 0, not {value}.")
        if self.jobs and self.scheduler:
            raise InputError("Leave out --jobs: with --scheduler, each worker thread runs a job.")
        self._share()

    @contextlib.contextmanager
    def run(self, jobs: Sequence[Job], log: Path) -> Iterator[Report]:
        """The jobs' merged report. What ``--resume`` needs stays until the block has succeeded."""
        from opcheck.batch.jobs import executors, runner
        from opcheck.batch.jobs.resume import Journal

        limits = {"timeout": self.job_timeout, "memory_gb": self.job_memory_gb}
        given = {name: limit for name, limit in limits.items() if limit}
        own, shard = runner.share_of([replace(job, **given) for job in jobs], *self._share())
        journal = Journal(log.with_name(f".{log.name}.jobs"), own)
        if not self.resume:
            journal.clear()
        if self.scheduler:
            execute = functools.partial(executors.on_dask, address=self.scheduler)
        else:
            execute = functools.partial(executors.locally, at_once=self.jobs or 1)
        report = runner.run_jobs(own, execute, journal)
        yield runner.marked(report, shard) if self.shard else report
        journal.clear()

    def default_name(self, name: str) -> str:
        """The stem of the default log, which differs from shard to shard."""
        return "{}-{}-of-{}".format(name, *self._share()) if self.shard else name

    def _share(self) -> tuple[int, int]:
        found = re.fullmatch(r"(\d{1,9})/(\d{1,9})", "1/1" if self.shard is None else self.shard)
        if not found or not 1 <= int(found[1]) <= int(found[2]) <= MOST_SHARDS:
            raise InputError(
                f"--shard takes I/N with I from 1 to N, and N up to {MOST_SHARDS:,},"
                f" not {self.shard!r}."
            )
        return int(found[1]), int(found[2])
