"""Hearing of an export's graphs as soon as they exist, so that checks can run beside the rest."""

import contextlib
import functools
import importlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

_STEP = "_prepare_exported_program_for_export"


@dataclass
class Graphs:
    """What the export has made so far."""

    captured: Any = None
    decomposed: Any = None
    registry: Any = None
    is_watched: bool = False
    """Whether a missing graph means that its step raised."""


@contextlib.contextmanager
def graphs_of_export(on_decomposed: Callable[[Graphs], None]) -> Iterator[Graphs]:
    """Only this thread's export is seen. If torch has moved the step, nothing is."""
    graphs, thread = Graphs(), threading.get_ident()
    try:
        core = importlib.import_module("torch.onnx._internal.exporter._core")
        decompose = getattr(core, _STEP)
    except (ImportError, AttributeError):
        core = None
    if core is None:
        yield graphs
        return

    @functools.wraps(decompose)
    def watched(captured: Any, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread or graphs.captured is not None:
            return decompose(captured, *args, **kwargs)
        graphs.captured, graphs.registry = captured, kwargs.get("registry")
        graphs.decomposed = decompose(captured, *args, **kwargs)
        on_decomposed(graphs)
        return graphs.decomposed

    graphs.is_watched = True
    setattr(core, _STEP, watched)
    try:
        yield graphs
    finally:
        setattr(core, _STEP, decompose)
