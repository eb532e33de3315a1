"""Running one job in its own process, within its limits. A Dask worker calls this too."""

import contextlib
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from opcheck.batch.jobs import __main__ as job_main
from opcheck.batch.jobs.job import Done, Job, failure
from opcheck.report import load_with_reproductions
from opcheck.support import json_text
from opcheck.support.errors import InputError, one_line, root_cause
from opcheck.support.processes import child_environment, out_of_reach_of_ctrl_c

_WATCH_INTERVAL_SECONDS = 0.2
_OUTPUT_FILE = "output.txt"
_TAIL_BYTES = 2000

_Cause = tuple[str, str]
"""Why a job gave no report: in opcheck's words, and in somebody else's."""


def run_job(job: Job, is_unwanted: Callable[[], bool]) -> Done:
    """Never raises: whatever goes wrong becomes the job's result."""
    try:
        with tempfile.TemporaryDirectory(prefix="opcheck-", ignore_cleanup_errors=True) as name:
            scratch = Path(name)
            if cause := _supervise(job, scratch, is_unwanted):
                return Done(failure(job, *cause))
            imported = (scratch / job_main.IMPORTS_FILE).read_bytes()
            report = load_with_reproductions(scratch / job_main.LOG_FILE)
            return Done(report, json_text.decode(imported, dict[str, str]))
    except (OSError, InputError) as error:
        return Done(failure(job, "its process could not be run", root_cause(error)))


def _supervise(job: Job, scratch: Path, is_unwanted: Callable[[], bool]) -> _Cause | None:
    (scratch / job_main.JOB_FILE).write_bytes(json_text.encode(job))
    # With its own TMPDIR, a killed job leaves no temporary files.
    environment = {**child_environment(), "TMPDIR": str(scratch)}
    with (
        (scratch / _OUTPUT_FILE).open("wb") as output,
        subprocess.Popen(
            [sys.executable, "-P", "-m", job_main.__name__, str(scratch)],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            cwd=job.folder,
            env=environment,
            # Ctrl-C is for the runner, which then ends the jobs in order.
            **out_of_reach_of_ctrl_c(),
        ) as child,
    ):
        breach = _watch(child, job, is_unwanted)
    if breach:
        return breach, ""
    if (scratch / job_main.CAUSE_FILE).exists():
        return "", (scratch / job_main.CAUSE_FILE).read_text(encoding="utf-8")
    if child.returncode == 0 and (scratch / job_main.LOG_FILE).exists():
        return None
    return _obituary(child.returncode, scratch / _OUTPUT_FILE)


def _watch(child: "subprocess.Popen[bytes]", job: Job, is_unwanted: Callable[[], bool]) -> str:
    """Wait for the process, and end it with all its children. Gives the limit that it passed."""
    started, process = time.monotonic(), psutil.Process(child.pid)
    family = [process]
    try:
        while not is_unwanted():
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(_WATCH_INTERVAL_SECONDS)
                return ""
            with contextlib.suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
            if job.timeout and time.monotonic() - started > job.timeout:
                return f"it passed its time limit of {job.timeout:g} s"
            if job.memory_gb and sum(map(_resident_bytes, family)) > job.memory_gb * 1e9:
                return f"it passed its memory limit of {job.memory_gb:g} GB"
        return "it was interrupted"
    finally:
        job_main.kill_all(family)


def _resident_bytes(process: psutil.Process) -> int:
    # A limit on address space would not do: torch reserves far more than it uses.
    try:
        return int(process.memory_info().rss)
    except psutil.Error:
        return 0


def _obituary(status: int, output: Path) -> _Cause:
    how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    with output.open("rb") as stream:
        stream.seek(max(0, output.stat().st_size - _TAIL_BYTES))
        last_line = stream.read().decode(errors="replace").strip().rpartition("\n")[2]
    return f"its process died ({how})" + (" after" if last_line else ""), one_line(last_line)
