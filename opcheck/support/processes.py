"""How the Python processes that opcheck starts are set up, on every system."""

import os
import subprocess
import sys
import sysconfig
from typing import Any


def child_environment() -> dict[str, str]:
    """A child finds the same packages as this process, and sends no telemetry."""
    # First, or a queue.py beside the user's model would take the standard module's place.
    standard = sysconfig.get_path("stdlib")
    entries = [standard, os.path.join(standard, "lib-dynload"), *filter(None, sys.path)]
    return {
        **os.environ,
        "ORT_DISABLE_TELEMETRY": "1",
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, entries)),
    }


def out_of_reach_of_ctrl_c() -> dict[str, Any]:
    """For ``Popen``."""
    if sys.platform == "win32":
        return {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    return {"start_new_session": True}


def take_stdin() -> int:
    """A descriptor for the pipe from the parent. All other code finds the standard input empty.

    So a question gets an end of file instead of waiting. And on Windows, a native module that
    inspects the standard input as it loads does not hang behind a thread that is reading it.
    """
    pipe, empty = os.dup(0), os.open(os.devnull, os.O_RDONLY)
    os.dup2(empty, 0)
    os.close(empty)
    return pipe


def write_no_core_dump() -> None:
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
