"""The worker process: loads models into a runtime and runs them, one request at a time."""

import contextlib
import functools
import os
import queue
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from opcheck.runtimes import registry as catalogue
from opcheck.runtimes import standalone
from opcheck.runtimes.protocol import (
    PYTHON,
    Array,
    Description,
    MissingKernelError,
    Optimization,
    Placed,
    Runtime,
    RuntimeFailure,
    Session,
)
from opcheck.runtimes.worker.channel import Receiver, Sender
from opcheck.support.errors import InputError, one_line, root_cause
from opcheck.support.processes import take_stdin, write_no_core_dump

_MOST_SESSIONS = 256


class Requests:
    """The requests that the worker answers."""

    def __init__(self) -> None:
        self._runtimes: dict[str, Runtime] = {}
        self._small = functools.lru_cache(maxsize=_MOST_SESSIONS)(self._load)
        self._large: dict[tuple[str, str, str], Session] = {}

    def start(self, name: str, options: Mapping[str, str]) -> Description:
        own = {key: value for key, value in options.items() if key != PYTHON}
        self._runtimes[name] = catalogue.create(name, own)
        found = self._runtimes[name].describe()
        if PYTHON not in options:
            return found
        # A reproduction's own Python has torch, and another release of the runtime or none.
        code = {
            level: standalone.reproduction(infer, sys.executable)
            for level, infer in found.plain_code.items()
        }
        return replace(
            found, settings={PYTHON: options[PYTHON], **found.settings}, reproduction_code=code
        )

    def run(
        self,
        name: str,
        model: bytes | str,
        optimization: Optimization,
        feeds: Mapping[str, Array] | None,
    ) -> tuple[list[Array], str]:
        """Run the model, or only load it if there are no feeds. Also says where it ran."""
        with _as_runtime_failure():
            session = self._session(name, model, optimization)
            outputs = [] if feeds is None else list(session(feeds))
            return outputs, session.ran_on if isinstance(session, Placed) else ""

    def call(self, name: str, method: str, arguments: tuple[Any, ...]) -> Any:
        with _as_runtime_failure():
            return getattr(self._runtimes[name], method)(*arguments)

    def lack(self, package: str) -> None:
        raise _lacking(package)

    def _session(self, name: str, model: bytes | str, optimization: Optimization) -> Session:
        if isinstance(model, bytes):
            return self._small(name, model, optimization)
        # A model in a file has its weights, so the old one goes before the new one comes.
        key = (name, model, optimization)
        if key not in self._large:
            self._large.clear()
            self._large[key] = self._load(name, model, optimization)
        return self._large[key]

    def _load(self, name: str, model: bytes | str, optimization: Optimization) -> Session:
        if name not in self._runtimes:
            self.start(name, {})
        return self._runtimes[name].load(model, optimization)


def _lacking(package: str) -> InputError:
    return InputError(f"The model's dtypes need {package}. {catalogue.how_to_install(package)}")


@contextlib.contextmanager
def _as_runtime_failure() -> Iterator[None]:
    try:
        yield
    except (RuntimeFailure, OSError):
        raise
    except MissingKernelError as error:
        raise RuntimeFailure("missing-kernel", one_line(str(error))) from None
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "ml_dtypes":
            raise _lacking(error.name) from None
        raise RuntimeFailure("error", root_cause(error).removeprefix("RuntimeError: ")) from None


def _listen(receiver: Receiver, requests: "queue.SimpleQueue[Any]", folder: Path) -> None:
    """Leave when opcheck does, even if it was killed while the runtime hangs."""
    with contextlib.suppress(Exception):
        while True:
            try:
                requests.put(receiver.receive())
            except ModuleNotFoundError as error:
                requests.put(("lack", (error.name,)))
    shutil.rmtree(folder, ignore_errors=True)
    if sys.platform != "win32" and os.getpgrp() == os.getpid():
        os.killpg(0, signal.SIGKILL)  # With what the runtime has started, such as Node.
    os._exit(0)


def _answer(host: Requests, sender: Sender, method: str, arguments: tuple[Any, ...]) -> None:
    try:
        sender.send(getattr(host, method)(*arguments))
    except (RuntimeFailure, InputError, OSError) as error:
        sender.send(error)
    except Exception as error:
        sender.send(RuntimeError(f"the worker failed: {root_cause(error)}"))


def main() -> None:
    folder = Path(sys.argv[1])
    write_no_core_dump()
    tempfile.tempdir = str(folder)
    # Whatever a runtime prints must not land in the pipe.
    sender = Sender(os.fdopen(os.dup(1), "wb"), folder / "replies")
    os.dup2(2, 1)
    receiver = Receiver(os.fdopen(take_stdin(), "rb"), folder / "requests")
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(receiver, requests, folder), daemon=True).start()
    host = Requests()
    while True:
        _answer(host, sender, *requests.get())


if __name__ == "__main__":
    main()
