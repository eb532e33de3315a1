"""Running many jobs: a share of them, several at once, and on from where a killed run stopped."""

import contextlib
import hashlib
import sys
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from opcheck.batch.jobs.executors import Finished
from opcheck.batch.jobs.job import Job
from opcheck.batch.jobs.merge import merged
from opcheck.batch.jobs.resume import Journal
from opcheck.report import Report
from opcheck.results.records import Shard
from opcheck.results.statuses import STATUSES
from opcheck.support.errors import one_line


def run_jobs(
    jobs: Sequence[Job], execute: Callable[[Sequence[Job]], Finished], journal: Journal
) -> Report:
    """Do the jobs that the journal lacks. Their names must differ."""
    reports = {job.name: report for job in jobs if (report := journal.recall(job))}
    if reports:
        _say(f"Resuming: {len(reports)} of {len(jobs)} jobs are done already.")
    with contextlib.closing(execute([job for job in jobs if job.name not in reports])) as finished:
        for job, done in finished:
            reports[job.name] = done.report
            try:
                journal.record(job, done)
            except OSError as error:
                _say(f"Cannot keep {job.name} for --resume: {error.strerror}.")
            _say(f"[{len(reports)}/{len(jobs)}] {job.name}: {STATUSES[done.report.status]}")
    return merged({job.name: reports[job.name] for job in jobs})


def share_of(jobs: Sequence[Job], index: int, count: int) -> tuple[Sequence[Job], Shard]:
    """Every ``count``-th job. Shards beyond the number of jobs are empty, and never missed."""
    names = "\n".join(job.name for job in jobs)
    plan = hashlib.sha256(names.encode(errors="backslashreplace")).hexdigest()[:8]
    return jobs[index - 1 :: count], Shard(index=index, count=min(count, len(jobs)), plan=plan)


def marked(report: Report, shard: Shard) -> Report:
    return Report(tuple(replace(run, shard=shard) for run in report.runs), report.attachments)


def _say(text: str) -> None:
    print(one_line(text), file=sys.stderr, flush=True)
