"""A job's process: calls the function, and leaves its log, or the cause of failure, in a folder."""

import contextlib
import os
import pkgutil
import shutil
import sys
import sysconfig
import threading
import traceback
from pathlib import Path
from types import ModuleType

import psutil

from opcheck.batch.jobs.job import Job, digest_of
from opcheck.support import json_text
from opcheck.support.errors import InputError, root_cause
from opcheck.support.processes import take_stdin, write_no_core_dump

JOB_FILE = "job.json"
LOG_FILE = "log.sarif"
IMPORTS_FILE = "imports.json"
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


def _imported(since: float) -> dict[str, str]:
    """Installed packages are left to their versions. A file that changed meanwhile fits nothing."""
    standard = sysconfig.get_path("stdlib") + os.sep
    modules = (each for each in list(sys.modules.values()) if issubclass(type(each), ModuleType))
    # Not getattr, which would make a lazy module load itself.
    files = {object.__getattribute__(module, "__dict__").get("__file__") for module in modules}
    return {
        os.path.abspath(file): digest_of(file) if os.path.getmtime(file) <= since else "changed"
        for file in files
        if isinstance(file, str)
        and not file.startswith(standard)
        and f"-packages{os.sep}" not in file
        and os.path.isfile(file)
    }


def main() -> None:
    scratch = Path(sys.argv.pop())
    write_no_core_dump()
    lifeline = take_stdin()
    threading.Thread(target=_leave_with_the_runner, args=(lifeline, scratch), daemon=True).start()

    job: Job = json_text.decode((scratch / JOB_FILE).read_bytes(), Job)
    status = 0
    try:
        pkgutil.resolve_name(job.function)(**job.arguments).save(scratch / LOG_FILE)
        imported = _imported(since=(scratch / JOB_FILE).stat().st_mtime)
        (scratch / IMPORTS_FILE).write_bytes(json_text.encode(imported))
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
