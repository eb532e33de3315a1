"""A job's process: calls the function, and leaves its log, or the cause of failure, in a folder."""

import contextlib
import os
import pkgutil
import shutil
import sys
import threading
import traceback
from pathlib import Path

import msgspec
import psutil

from opcheck.batch.jobs.job import Job
from opcheck.support.errors import InputError, root_cause

JOB_FILE = "job.json"
LOG_FILE = "log.sarif"
CAUSE_FILE = "cause.txt"


def kill_all(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


def _leave_with_the_runner(lifeline: int, scratch: Path) -> None:
    """The pipe closes when the runner dies, even of SIGKILL."""
    os.read(lifeline, 1)
    kill_all(psutil.Process().children(recursive=True))
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(1)


def main() -> None:
    scratch = Path(sys.argv.pop())
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.Thread(target=_leave_with_the_runner, args=(os.dup(0), scratch), daemon=True).start()
    # Code that asks a question gets an end of file, rather than waiting for the time limit.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    job = msgspec.json.decode((scratch / JOB_FILE).read_bytes(), type=Job)
    status = 0
    try:
        pkgutil.resolve_name(job.function)(**job.arguments).save(scratch / LOG_FILE)
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        cause = str(error) if isinstance(error, InputError) else f"it raises {root_cause(error)}"
        (scratch / CAUSE_FILE).write_text(cause, encoding="utf-8", errors="replace")
        status = 1
    # A thread that the model left running must not hold up a finished job.
    kill_all(psutil.Process().children(recursive=True))
    os._exit(status)


if __name__ == "__main__":
    main()
