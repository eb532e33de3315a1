"""The reports of finished jobs, kept beside the log until it is written."""

import hashlib
import importlib.metadata
import shutil
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from opcheck.batch.jobs.job import Job
from opcheck.report import Report, load_with_reproductions
from opcheck.support.errors import InputError


class Journal:
    def __init__(self, folder: Path, jobs: Sequence[Job]) -> None:
        self._folder = folder
        packages = sorted({f"{d.name} {d.version}" for d in importlib.metadata.distributions()})
        self._entries = {job.name: folder / _digest(job, packages) / "log.sarif" for job in jobs}

    def recall(self, job: Job) -> Report | None:
        """The job's report, unless the job, its sources or any installed package has changed."""
        try:
            return load_with_reproductions(self._entries[job.name])
        except InputError:
            return None

    def record(self, job: Job, report: Report) -> None:
        """Leaves out a job that did not finish, which deserves another try."""
        if any(run.unfinished or run.errors for run in report.runs):
            return
        entry = self._entries[job.name].parent
        draft = entry.with_suffix(".draft")
        report.save(draft / "log.sarif")
        shutil.rmtree(entry, ignore_errors=True)
        draft.rename(entry)

    def clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


def _digest(job: Job, packages: list[str]) -> str:
    # Raising a limit is a usual reason to resume, and changes no finished job's report.
    essence = replace(job, timeout=None, memory_gb=None)
    digest = hashlib.sha256(msgspec.json.encode([essence, packages], order="sorted"))
    for source in map(Path, job.sources):
        if source.is_file():
            with source.open("rb") as stream:
                digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()[:24]
