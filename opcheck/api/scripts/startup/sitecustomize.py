"""Python imports this as a child of ``opcheck run`` starts. It needs the standard library alone.

Nothing heavy is loaded unless the child exports.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Callable
from typing import Any

SPOOL = "OPCHECK_SPOOL"
"""The variable that names the folder in which all the processes leave what they saw."""
WRITTEN, UNSEEN = "written", "unseen"
WRAPPER = "wrapper"
"""The spool's pickle of a function that takes torch's export and gives a checking one."""


def note_written_files(event: str, arguments: tuple[Any, ...]) -> None:
    """An audit hook. A converter that is no Python program has its output among its arguments."""
    paths: Any
    if event == "open":
        paths = arguments[:1] if arguments[2] & (os.O_WRONLY | os.O_RDWR) else ()
    elif event in ("os.rename", "subprocess.Popen"):
        paths = arguments[1] if isinstance(arguments[1], list | tuple) else arguments[1:2]
    else:
        return
    for path in paths:
        if (
            isinstance(path, str | bytes | os.PathLike)
            and os.fsdecode(path)[-5:].lower() == ".onnx"
        ):
            _append(WRITTEN, os.fsencode(os.path.abspath(path)))


def _append(name: str, entry: bytes) -> None:
    if folder := os.environ.get(SPOOL):
        with contextlib.suppress(OSError), open(os.path.join(folder, name), "ab") as file:
            file.write(entry + b"\0")


def _checked(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.cache
    def stand_in() -> Callable[..., Any]:
        try:
            import pickle

            with open(os.path.join(os.environ[SPOOL], WRAPPER), "rb") as file:
                checking: Callable[..., Any] = pickle.load(file)(original)
            return checking
        except Exception:  # Another environment's Python, or the run is over.
            _append(UNSEEN, os.fsencode(sys.executable))
            return original

    @functools.wraps(original)
    def export(*args: Any, **kwargs: Any) -> Any:
        return stand_in()(*args, **kwargs)

    return export


class _AfterImport:
    """Finds ``torch.onnx`` as Python would, and replaces its ``export`` once it has loaded."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        spec: Any = name == "torch.onnx" and importlib.machinery.PathFinder.find_spec(name, path)
        if not spec:
            return None
        load = spec.loader.exec_module

        def exec_module(module: Any) -> None:
            load(module)
            module.export = _checked(module.export)

        spec.loader.exec_module = exec_module
        return spec


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    if os.environ.get(SPOOL) and sys.version_info >= (3, 11):
        sys.addaudithook(note_written_files)
        sys.meta_path.insert(0, _AfterImport())
    # The environment may have a module of this name too.
    own = importlib.machinery.PathFinder.find_spec(__name__)
    if own and own.loader:
        own.loader.exec_module(importlib.util.module_from_spec(own))


if __name__ == "sitecustomize":
    _start()
