"""Running work in a forked child, with limits on its time and memory."""

import contextlib
import os
import time
import traceback

import psutil


def in_child(work, log, seconds, gigabytes):
    """None if the work finished, or else why it did not. Its output goes to the log."""
    if (pid := os.fork()) == 0:
        _be_child(work, log)
    child, deadline = psutil.Process(pid), time.monotonic() + seconds
    while True:
        with contextlib.suppress(psutil.TimeoutExpired):
            status = child.wait(2)
            return f"exit status {status}" if status else None
        family = [child, *child.children(recursive=True)]
        is_late = time.monotonic() > deadline
        if is_late or sum(map(_resident, family)) > gigabytes * 1e9:
            for process in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            child.wait()
            return f"over {seconds} s" if is_late else f"over {gigabytes} GB"


def _be_child(work, log):
    status = 1
    try:
        with log.open("w") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        work()
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _resident(process):
    """Pages that forks share count once."""
    with contextlib.suppress(psutil.Error):
        return process.memory_full_info().pss
    return 0
