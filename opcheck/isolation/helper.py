"""A fresh Python process that gets a copy of the model: the slower way, where there is no fork.

It is a plain subprocess, since ``multiprocessing`` would rerun an unguarded script.
"""

import contextlib
import importlib
import io
import operator
import os
import pickle
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Client, Listener
from pathlib import Path
from typing import Any, Self

import cloudpickle
import numpy as np
import psutil
import torch

from opcheck.exporter.private import FakeTensor, HigherOrderOperator, OpOverload, OpOverloadPacket
from opcheck.isolation import forking
from opcheck.isolation.link import Link
from opcheck.isolation.modes import Modes
from opcheck.support.errors import root_cause
from opcheck.support.processes import child_environment, out_of_reach_of_ctrl_c

_is_helper = False


class NotPortable(RuntimeError):
    """The model cannot be copied to another process."""


class Helper:
    """Runs ``work(link)`` in a process that ends with the block or with this process."""

    def __init__(self, work: Callable[[Link], Any]) -> None:
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="opcheck-"))
            Path(folder, "work").write_bytes(frozen(work))
            self._child = stack.enter_context(
                subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__, folder],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    env={**child_environment(), forking.NO_FORK: "1"},
                    **out_of_reach_of_ctrl_c(),
                )
            )
            stack.callback(self._child.kill)
            assert self._child.stdout
            address = os.fsdecode(self._child.stdout.readline().strip())
            if not address:
                raise NotPortable("the helper process did not start")
            connection = Client(address, authkey=os.fsencode(folder))
            self.link = Link(connection, connection, lambda: f"status {self._child.wait()}")
            stack.callback(self.link.close)
            self._cleanup = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()


def is_helper() -> bool:
    return _is_helper


def frozen(value: Any) -> bytes:
    """The value, with the modes and the generators that it is to run under."""
    generators = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        _TorchPickler(content := io.BytesIO()).dump((value, Modes.current(), generators))
    except Exception as error:
        raise NotPortable(root_cause(error)) from error
    return content.getvalue()


def call_thawed(content: bytes, function: Callable[[Any], Any]) -> Any:
    """The function's result on a fresh copy of a frozen value."""
    try:
        value, modes, generators = pickle.loads(content)
    except Exception as error:
        raise NotPortable(root_cause(error)) from error
    random.setstate(generators[0])
    np.random.set_state(generators[1])
    torch.set_rng_state(generators[2])
    with modes.entered():
        return function(value)


class _TorchPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, HigherOrderOperator):
            return _op_named, (f"higher_order.{value.name()}",)
        if isinstance(value, OpOverload | OpOverloadPacket):
            return _op_named, (str(value),)
        if isinstance(value, torch.jit.ScriptModule):
            torch.jit.save(value, saved := io.BytesIO())
            return torch.jit.load, (io.BytesIO(saved.getvalue()),)
        if isinstance(value, torch.export.ExportedProgram):
            torch.export.save(value, saved := io.BytesIO())
            return torch.export.load, (io.BytesIO(saved.getvalue()),)
        if isinstance(value, FakeTensor):
            is_parameter = isinstance(value, torch.nn.Parameter)
            return _weightless, (tuple(value.shape), value.stride(), value.dtype, is_parameter)
        return super().reducer_override(value)


def _op_named(name: str) -> Any:
    return operator.attrgetter(name)(torch.ops)


def _weightless(shape: Any, stride: Any, dtype: torch.dtype, is_parameter: bool) -> torch.Tensor:
    tensor = torch.empty_strided(shape, stride, dtype=dtype, device="meta")
    return torch.nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor


def main() -> None:
    global _is_helper
    _is_helper, folder = True, sys.argv[1]
    with Listener(authkey=os.fsencode(folder)) as listener:
        os.write(1, os.fsencode(str(listener.address)) + b"\n")
        connection = listener.accept()
    forking.silence()
    content = Path(folder, "work").read_bytes()
    link = Link(connection, connection)

    def leave_with_the_parent() -> None:
        # Polled, since a blocking read of a pipe hangs the loading of native modules on Windows.
        parent = psutil.Process().parent()
        while parent and parent.is_running():
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=leave_with_the_parent, daemon=True).start()
    link.serve(lambda link: call_thawed(content, lambda work: work(link)))
    os._exit(0)


if __name__ == "__main__":
    # By its own name, so that its exceptions are those that the parent knows.
    importlib.import_module("opcheck.isolation.helper").main()
