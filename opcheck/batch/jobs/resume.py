"""The reports of finished jobs, kept beside the log until it is written."""

import functools
import hashlib
import importlib.metadata
import json
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from opcheck.batch.jobs.job import Done, Job, digest_of
from opcheck.report import Report, load_with_reproductions
from opcheck.support import json_text

_IMPORTS = "imports.json"


class Journal:
    """Lets a run that was interrupted go on where it stopped."""

    def __init__(self, folder: Path, jobs: Sequence[Job]) -> None:
        self._folder = folder
        self._digest_of = functools.cache(digest_of)
        packages = _installed_packages()
        self._entries = {job.name: folder / _digest(job, packages) / "log.sarif" for job in jobs}

    def recall(self, job: Job) -> Report | None:
        """The job's report, unless the job, its sources, its imports or a package has changed."""
        log = self._entries[job.name]
        try:
            imported = json_text.decode(log.with_name(_IMPORTS).read_bytes(), dict[str, str])
            is_fresh = all(self._digest_of(file) == digest for file, digest in imported.items())
            return load_with_reproductions(log) if is_fresh else None
        except (OSError, ValueError):
            return None

    def record(self, job: Job, done: Done) -> None:
        """Leaves out a job that did not finish, which deserves another try."""
        if any(run.unfinished or run.errors for run in done.report.runs):
            return
        entry = self._entries[job.name].parent
        draft = entry.with_suffix(".draft")
        done.report.save(draft / "log.sarif")
        (draft / _IMPORTS).write_bytes(json_text.encode(done.imported))
        shutil.rmtree(entry, ignore_errors=True)
        draft.rename(entry)

    def clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


def _installed_packages() -> list[str]:
    # Importing setuptools puts its private copies on the path, which installs nothing.
    path = [entry for entry in sys.path if Path(entry).name != "_vendor"]
    return sorted({f"{d.name} {d.version}" for d in importlib.metadata.distributions(path=path)})


def _digest(job: Job, packages: list[str]) -> str:
    # Raising a limit is a usual reason to resume, and changes no finished job's report.
    essence = replace(job, timeout=None, memory_gb=None)
    sources = [digest_of(source) for source in job.sources]
    facts = json.dumps(msgspec.to_builtins([essence, packages, sources]), sort_keys=True)
    return hashlib.sha256(facts.encode()).hexdigest()[:24]
