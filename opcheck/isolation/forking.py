"""A forked child: it shares the weights, and whatever it changes or breaks goes with it."""

import contextlib
import contextvars
import ctypes
import faulthandler
import gc
import logging
import os
import random
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import Any, Self, TypeVar

import torch

from opcheck.isolation.link import Link
from opcheck.isolation.modes import Modes

NO_FORK = "OPCHECK_NO_FORK"
_PR_SET_PDEATHSIG = 1

T = TypeVar("T")

# A second thread's fork must not inherit the child's end of a pipe, which would hide its death.
_forking = threading.Lock()
_torch_threads = 0
"""In a child that had to give up torch's thread pool: the size that it had."""


def can_fork() -> bool:
    """Elsewhere a forked child dies for reasons of its own, or cannot be had."""
    return sys.platform == "linux" and hasattr(os, "fork") and not os.environ.get(NO_FORK)


def thread_count() -> int:
    """As many as the user lets torch have."""
    return _torch_threads or torch.get_num_threads()


class Fork:
    """Runs ``work(link)`` in a child, which ends with the block or with this process.

    The work gets a new thread, since torch's thread pool hangs on the one that forked. With
    ``same_thread`` it keeps all of the caller's torch modes, and has one core instead.
    ``spare_core`` is for work beside a busy parent: torch's threads spin while they wait for one
    that has no core, which doubles the cost.
    """

    def __init__(
        self, work: Callable[[Link], Any], *, same_thread: bool = False, spare_core: bool = False
    ) -> None:
        modes, python_random = Modes.current(), random.getstate()
        with _forking:
            ours, theirs = Pipe()
            self._pid = _fork_and_freeze()
            if self._pid:
                theirs.close()
        if self._pid:
            self.link = Link(ours, ours, self._cause_of_death)
            return
        try:
            ours.close()
            random.setstate(python_random)  # A fork reseeds it.
            _cut_loose()
            _run(lambda: Link(theirs, theirs).serve(work), modes, same_thread, spare_core)
        finally:
            os._exit(0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.link.close()
        if self._pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)
            self._cause_of_death()

    def _cause_of_death(self) -> str:
        pid, self._pid = self._pid, 0
        # The user may have told the system to reap children.
        with contextlib.suppress(ChildProcessError):
            status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) if pid else 0
            return str(signal.strsignal(-status)) if status < 0 else f"exit status {status}"
        return "cause unknown"


def isolated(
    function: Callable[[], T], seconds: float | None = None, gigabytes: float | None = None
) -> T:
    """The function's result or exception, from a child. Raises ``Died`` if it gives neither.

    Without fork it runs right here, so call this only in a process of opcheck's own.
    """
    if not can_fork():
        return function()

    def work(link: Link) -> T:
        limit_memory(gigabytes)
        return function()

    with Fork(work) as child:
        result: T = child.link.result(seconds=seconds)
        return result


@contextlib.contextmanager
def pages_kept_shared() -> Iterator[None]:
    """A full collection writes to every object, and so copies each page that a child shares.

    Inside, it passes over those that exist now. Objects that the user has frozen stay so.
    """
    if gc.get_freeze_count():
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def limit_memory(gigabytes: float | None) -> None:
    """To twice this much beyond what is mapped already."""
    import resource

    if gigabytes is not None:
        mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        with contextlib.suppress(ValueError):  # A lower limit is in force already.
            resource.setrlimit(resource.RLIMIT_AS, (mapped + int(gigabytes * 2e9),) * 2)


def silence() -> None:
    """The exporter warns, logs, and prints half-built graphs."""
    nowhere = open(os.devnull, "w", errors="replace")  # noqa: SIM115
    os.dup2(nowhere.fileno(), 1)
    os.dup2(nowhere.fileno(), 2)
    sys.stdout = sys.stderr = nowhere
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")


def _fork_and_freeze() -> int:
    """The child must not collect the parent's garbage, not even in the handlers of the fork.

    That would remove its temporary folders, and wait for threads that the child does not have.
    """
    collects = gc.isenabled()
    gc.disable()
    try:
        if not (pid := os.fork()):
            gc.freeze()
        return pid
    finally:
        if collects:
            gc.enable()


def _cut_loose() -> None:
    import resource

    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent.
    for number in (signal.SIGTERM, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    silence()
    # torch takes tqdm's lock, a semaphore shared with the parent that a killed child never frees.
    if tqdm := sys.modules.get("tqdm"):
        tqdm.tqdm.set_lock(threading.RLock())
    # CUDA does not survive a fork, and torch's tracer saves its generators if it seems to be there.
    torch.cuda.is_available = lambda: False


def _run(work: Callable[[], None], modes: Modes, same_thread: bool, spare_core: bool) -> None:
    global _torch_threads
    threads, _torch_threads = thread_count(), 0
    if same_thread:
        _torch_threads = threads
        torch.set_num_threads(1)
        return work()

    def in_modes() -> None:
        torch.set_num_threads(max(1, threads - spare_core))
        with modes.entered():
            work()

    thread = threading.Thread(target=contextvars.copy_context().run, args=(in_modes,))
    thread.start()
    return thread.join()
