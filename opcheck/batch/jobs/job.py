"""A job: one call of a function in a fresh process, described as plain data."""

import hashlib
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from opcheck.config.options import Options
from opcheck.report import Report
from opcheck.results import messages, rules
from opcheck.results.records import Run


class Job(Struct, frozen=True, kw_only=True):
    """One model of a suite, or one part of a sweep."""

    name: str
    function: str
    """``module:function``. It takes the arguments as keywords, and returns a ``Report``."""
    arguments: dict[str, Any] = {}
    """They travel as JSON, so tuples arrive as lists."""
    timeout: float | None = None
    memory_gb: float | None = None
    """For the process and its children together."""
    blank_runs: tuple[Run, ...] = ()
    """The runs to report a failure of the job in. By default one, with the job's name."""
    sources: tuple[str, ...] = ()
    """Files that the job reads. A change in one makes a resumed run do the job again."""
    folder: str = field(default_factory=os.getcwd)


class Done(NamedTuple):
    """What comes back from a job."""

    report: Report
    imported: Mapping[str, str] = {}
    """The digest of each file of the project that the job imported."""


def digest_of(file: str) -> str:
    try:
        with open(file, "rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError:
        return ""


def failure(job: Job, cause: str, quoted_error: str = "") -> Report:
    """What stands in the log for a job that gave no report."""
    runs = []
    for run in job.blank_runs or (Run(model=job.name, runtime=Options.runtime),):
        # A sweep's run gathers many jobs, so the result has to say which one this was.
        sample, detail = (job.name, f"{job.name}: {cause}") if run.sweep else ("", cause)
        result = messages.bypassed(
            rules.JOB_FAILED, "model", detail, quoted_error=quoted_error, sample=sample
        )
        runs.append(replace(run, results=(result,), root=job.folder))
    return Report(tuple(runs))
