"""opcheck's side of the worker process, which keeps a runtime's crashes and hangs away from it.

It is a plain subprocess: ``multiprocessing`` would rerun an unguarded script, and a fork can hang
once torch has started threads.
"""

import contextlib
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import psutil

from opcheck.runtimes import registry as catalogue
from opcheck.runtimes.protocol import (
    PYTHON,
    THREADS,
    Array,
    Description,
    Optimization,
    RuntimeFailure,
)
from opcheck.runtimes.worker.channel import Receiver, Sender
from opcheck.support.errors import InputError
from opcheck.support.processes import child_environment, out_of_reach_of_ctrl_c

_START_SECONDS = 120.0
_WATCH_INTERVAL_SECONDS = 0.1
# For glibc: large buffers get huge pages, which saves page faults, and go back when freed.
_ALLOCATION = ("hugetlb=1", f"mmap_threshold={4 << 20}", f"trim_threshold={16 << 20}")
_TUNABLES = {"GLIBC_TUNABLES": ":".join(f"glibc.malloc.{each}" for each in _ALLOCATION)}
# For another environment: only the modules that a worker needs, and none of this one's packages.
_ELSEWHERE = """\
import runpy, sys, types
if sys.version_info < (3, 10):
    sys.exit("it needs Python 3.10 or newer")
sys.path[:] = filter(None, sys.path)
sys.modules["opcheck"] = types.ModuleType("opcheck")
sys.modules["opcheck"].__path__ = [sys.argv.pop()]
runpy.run_module("opcheck.runtimes.worker", run_name="__main__")
"""


class Worker:
    """Starts at once, and again after a crash. A forked child may take it over."""

    def __init__(self, runtime: str, options: Mapping[str, str], threads: int = 0) -> None:
        catalogue.require_known(runtime)
        self.runtime = runtime
        self._options = dict(options)
        self._python = _interpreter(self._options[PYTHON]) if PYTHON in options else ""
        self._at_home: Worker | None = None
        self._threads = threads
        self._scratch = tempfile.TemporaryDirectory(prefix="opcheck-", ignore_cleanup_errors=True)
        self.folder = Path(self._scratch.name)
        """For temporary files. It goes with the worker, even if opcheck is killed."""
        self.ran_on = ""
        """Where the last model ran, if not on the device that was asked for."""
        self._closed = False
        self._process: _Process | None = None
        self._description: Description | None = None
        self._launch()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._closed = True
        self._stop()
        if self._at_home:
            self._at_home.close()
        self._scratch.cleanup()

    def describe(self) -> Description:
        """Wait for the runtime to start. Raises ``InputError`` if it refuses its options."""
        process = self._process or self._launch()
        if self._description is None:
            try:
                self._description = process.receive(_START_SECONDS)
            except RuntimeFailure as failure:
                last_words = (self.folder / "stderr").read_text(errors="replace")[-300:]
                self._stop()
                cause = last_words or failure.text
                if self._python:
                    raise self._unfit(cause) from None
                raise RuntimeError(f"the worker did not start: {cause}") from None
            except BaseException:
                self._stop()
                raise
        return self._description

    def run(
        self,
        model: bytes | str,
        feeds: Mapping[str, Array] | None,
        *,
        timeout: float,
        optimization: Optimization = "none",
        runtime: str | None = None,
    ) -> list[Array]:
        """The model's outputs, valid until the next run. Without feeds, it is only loaded."""
        if runtime and self._python:  # A second opinion comes from opcheck's own environment.
            home = self._at_home = self._at_home or Worker("reference", {}, self._threads)
            how: dict[str, Any] = {"optimization": optimization, "runtime": runtime}
            return home.run(model, feeds, timeout=timeout, **how)
        request = ("run", (runtime or self.runtime, model, optimization, feeds))
        self.ran_on = ""
        try:
            outputs, self.ran_on = self._ask(request, timeout)
        except RuntimeFailure as failure:
            if failure.kind != "crash":
                raise
            # Something else may have killed the worker. It is the model's doing if it recurs.
            outputs, self.ran_on = self._ask(request, timeout)
        return list(outputs)

    def load_ahead(self, path: str, timeout: float, optimization: Optimization) -> None:
        """Returns at once. The run that follows meets any error again, and reports it."""
        if self._process and not self._process.owed_for:
            self._process.send(("run", (self.runtime, path, optimization, None)))
            self._process.owed_for = timeout

    def call(self, method: str, *arguments: Any, timeout: float) -> None:
        """Call a method that the runtime has beyond the protocol."""
        self._ask(("call", (self.runtime, method, arguments)), timeout)

    def _ask(self, request: object, timeout: float) -> Any:
        self.describe()
        process = self._process
        assert process is not None
        try:
            process.catch_up()
            process.send(request)
            return process.receive(timeout)
        except RuntimeFailure as failure:
            if failure.kind in ("crash", "timeout"):
                self._stop()
            raise
        except BaseException:
            self._stop()
            raise

    def _unfit(self, last_words: str) -> InputError:
        text = f"{self._python} cannot host a runtime: {last_words.strip().splitlines()[-1]}."
        if "ModuleNotFoundError" in text and self.runtime in catalogue.BUILT_IN:
            text += (
                f" {catalogue.how_to_install(catalogue.BUILT_IN[self.runtime][1], self._python)}"
            )
        return InputError(text)

    def _launch(self) -> "_Process":
        if self._closed:
            raise RuntimeError("the worker is closed")
        self._description = None
        self._process = process = _Process(self.folder, self._threads, self._python)
        process.send(("start", (self.runtime, self._options)))
        return process

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            process.kill()


def _interpreter(name: str) -> str:
    """Not resolved: a virtual environment's Python is a link to one without its packages."""
    path = os.path.expanduser(name)
    inside = os.pathsep.join(os.path.join(path, each) for each in ("bin", "Scripts", ""))
    found = shutil.which("python", path=inside) if os.path.isdir(path) else shutil.which(path)
    if not found:
        raise InputError(f"The runtime option python={name} names no Python that can be run.")
    return os.path.abspath(found)


class _Process:
    def __init__(self, folder: Path, threads: int, python: str) -> None:
        command = [sys.executable, "-P", "-m", "opcheck.runtimes.worker", str(folder)]
        environment = _TUNABLES | child_environment() | {THREADS: str(threads)}
        if python:
            package = str(Path(catalogue.__file__).parents[1])
            command = [python, "-E", "-B", "-c", _ELSEWHERE, str(folder), package]
        for name in ("requests", "replies"):
            (folder / name).touch()
        with (folder / "stderr").open("wb") as stderr:
            self._child = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                env=environment,
                # Ctrl-C is for opcheck, which then ends the worker in order.
                **out_of_reach_of_ctrl_c(),
            )
        assert self._child.stdin and self._child.stdout
        self._pipes = (self._child.stdin, self._child.stdout)
        self._sender = Sender(self._child.stdin, folder / "requests")
        self._receiver = Receiver(self._child.stdout, folder / "replies")
        self._deadline: float | None = None
        self._timed_out = False
        self._ended = threading.Event()
        self._watchdog: threading.Thread | None = None
        self._owner = os.getpid()
        self.owed_for = 0.0
        """If nobody has waited for the last reply yet: the seconds that it may take."""

    def catch_up(self) -> None:
        seconds, self.owed_for = self.owed_for, 0.0
        try:
            if seconds:
                self.receive(seconds)
        except RuntimeFailure as failure:
            if failure.kind in ("crash", "timeout"):
                raise

    def send(self, request: object) -> None:
        # A dead worker is reported by the receive that follows.
        with contextlib.suppress(BrokenPipeError):
            self._sender.send(request)

    def receive(self, timeout: float) -> Any:
        self._deadline = time.monotonic() + timeout
        if not (self._watchdog and self._watchdog.is_alive()):  # A fork leaves threads behind.
            self._ended = threading.Event()
            self._watchdog = threading.Thread(target=self._watch, name="opcheck", daemon=True)
            self._watchdog.start()
        try:
            reply = self._receiver.receive()
        except (EOFError, pickle.UnpicklingError):
            if self._timed_out:
                raise RuntimeFailure("timeout", f"stopped after {timeout:g} s") from None
            status = self._child.wait()
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise RuntimeFailure("crash", f"the process died ({cause})") from None
        finally:
            self._deadline = None
        if isinstance(reply, Exception):
            raise reply
        return reply

    def kill(self) -> None:
        self._ended.set()
        self._terminate()
        self._child.wait()
        if self._watchdog:
            self._watchdog.join()
        for stream in (self._sender, self._receiver, *self._pipes):
            with contextlib.suppress(OSError):
                stream.close()

    def _watch(self) -> None:
        while not self._ended.wait(_WATCH_INTERVAL_SECONDS):
            deadline = self._deadline
            if deadline is not None and time.monotonic() > deadline:
                self._timed_out = True
                self._terminate()
                return

    def _terminate(self) -> None:
        if self._child.returncode is None:  # A runtime may have started one, such as Node.
            with contextlib.suppress(psutil.Error, OSError):
                if sys.platform != "win32":
                    os.killpg(self._child.pid, signal.SIGKILL)
                else:
                    for started in psutil.Process(self._child.pid).children(recursive=True):
                        started.kill()
        if os.getpid() == self._owner:
            self._child.kill()
        else:  # Popen takes a process that is not its own child for dead.
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._child.pid, signal.SIGKILL)
