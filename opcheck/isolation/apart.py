"""Running work outside the user's process, by the fastest way that is safe for its model."""

import contextlib
import importlib
import itertools
import os
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch

from opcheck.exporter.private import SLOW_IMPORTS, pytree
from opcheck.isolation.forking import Fork, can_fork
from opcheck.isolation.helper import Helper
from opcheck.isolation.link import Died, Link
from opcheck.support.progress import STOPPABLE, OnProgress

FOR_MODULES = SLOW_IMPORTS
FOR_EXPORTS = (*FOR_MODULES, "onnxscript.function_libs.torch_lib.ops", "onnxscript.optimizer")

exporting = threading.RLock()
"""Held while torch exports in this process. It patches much, and a child must not inherit that."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=exporting._at_fork_reinit)  # type: ignore[attr-defined]


def can_fork_with(*values: Any) -> bool:
    """A forked child cannot read a tensor that is on a GPU."""
    return can_fork() and all(each.device.type in ("cpu", "meta") for each in _tensors(values))


def preload(modules: Iterable[str]) -> None:
    """Once here, in place of once in each fork."""
    for name in modules:
        with contextlib.suppress(Exception):  # The child meets it again, and reports it.
            importlib.import_module(name)


def start_apart(
    work: Callable[[Link], Any], holding: Any, needs: Iterable[str], same_thread: bool = False
) -> Any:
    """A ``Fork``, else a ``Helper``. That raises ``NotPortable`` if the work cannot be copied."""
    if not can_fork_with(holding):
        return Helper(work)
    with exporting:
        preload(needs)
        return Fork(work, same_thread=same_thread)


def last_word(link: Link, progress: OnProgress, may_stop: bool = True) -> Any:
    """What the child returns or raises. If it dies: its last draft, or ``Died``."""
    try:
        return link.result(progress)
    except KeyboardInterrupt:
        if not (may_stop and link.activity == STOPPABLE):
            raise
        link.send(KeyboardInterrupt())
        return last_word(link, progress, may_stop=False)
    except Died as death:
        if link.draft is None:
            raise Died(f"{death} while {link.activity.lower()}") from None
        return link.draft


def _tensors(values: Any) -> list[torch.Tensor]:
    found = []
    for leaf in pytree.tree_leaves(values):
        if isinstance(leaf, torch.onnx.ONNXProgram):
            leaf = leaf.exported_program
        if isinstance(leaf, torch.Tensor):
            found.append(leaf)
        elif isinstance(leaf, torch.nn.Module | torch.export.ExportedProgram):
            found += itertools.chain(leaf.parameters(), leaf.buffers())
        elif type(leaf).__module__.startswith("opcheck.") and hasattr(leaf, "__dict__"):
            found += _tensors(list(vars(leaf).values()))
    return found
