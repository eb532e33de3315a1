"""The messages between a process and the child that works for it."""

import contextlib
import pickle
import time
from collections.abc import Callable
from typing import Any

import psutil

from opcheck.support import debug
from opcheck.support.errors import root_cause
from opcheck.support.progress import STOPPABLE, OnProgress, no_progress

_PROGRESS_SECONDS = 0.1
# A lock that another thread held at the fork stays locked in the child.
_IDLE_SECONDS = 120.0


class Died(RuntimeError):
    """The child crashed, passed its time limit or got stuck."""


class Link:
    """One end of the connection. A child reports its progress by calling it."""

    def __init__(
        self, reader: Any, writer: Any, cause_of_death: Callable[[], str] = lambda: "cause unknown"
    ) -> None:
        self._reader = reader
        self._writer = writer
        self._cause_of_death = cause_of_death
        self._shown = ("", 0.0)
        self.activity = "starting"
        """What the child last said that it was doing."""
        self.draft: Any = None
        """The child's last result in advance, which stands if it dies."""

    def __call__(self, activity: str, done: int, total: int | None) -> None:
        now = time.monotonic()
        if activity != self._shown[0] or now > self._shown[1] + _PROGRESS_SECONDS:
            self._shown = activity, now
            self.send(("progress", (activity, done, total)))
            if activity == STOPPABLE and self._reader.poll():
                raise self.receive()

    def send(self, message: Any) -> None:
        # A dead child is reported by the wait that follows.
        with contextlib.suppress(OSError):
            self._writer.send_bytes(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))

    def receive(self) -> Any:
        return pickle.loads(self._reader.recv_bytes())

    def send_draft(self, result: Any) -> None:
        self.send(("draft", result))

    def serve(self, work: Callable[["Link"], Any]) -> None:
        """In the child: do the work, and send its result or its exception."""
        try:
            self.send(("result", work(self)))
        except BaseException as error:
            debug.note_error("in a child process", error)
            self.send(("raised", _portable(error)))

    def result(self, progress: OnProgress = no_progress, seconds: float | None = None) -> Any:
        """In the parent: wait for what ``serve`` sends."""
        deadline = time.monotonic() + (seconds or float("inf"))
        while True:
            self._wait(deadline)
            try:
                kind, content = self.receive()
            except (EOFError, OSError):
                raise Died(f"the process died ({self._cause_of_death()})") from None
            if kind == "result":
                return content
            if kind == "raised":
                raise content
            if kind == "draft":
                self.draft = content
            else:
                self.activity = content[0]
                progress(*content)

    def close(self) -> None:
        self._reader.close()
        self._writer.close()

    def _wait(self, deadline: float) -> None:
        used = None
        while not self._reader.poll(max(0, min(_IDLE_SECONDS, deadline - time.monotonic()))):
            if time.monotonic() >= deadline:
                raise Died("the time ran out")
            before, used = used, _seconds_used()
            if before is not None and abs(used - before) < _IDLE_SECONDS / 200:
                raise Died("the process got stuck, perhaps on another thread's lock")


def _seconds_used() -> float:
    """By every process of the check, which may be this one's children or its siblings."""
    here, total = psutil.Process(), 0.0
    parent = here.parent()
    top = parent if parent and parent.cmdline() == here.cmdline() else here
    for process in top.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


def _portable(error: BaseException) -> Exception:
    with contextlib.suppress(Exception):
        if isinstance(copy := pickle.loads(pickle.dumps(error)), Exception):
            return copy
    return RuntimeError(root_cause(error))
