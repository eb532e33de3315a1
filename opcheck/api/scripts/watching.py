"""Checking the exports that other people's code makes, by standing in for ``torch.onnx.export``."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from msgspec.structs import replace

from opcheck.api import listeners
from opcheck.api.flag import checked_export, publish, require_flag
from opcheck.baselines.known_failures import suppressed
from opcheck.config import project
from opcheck.config.options import Options, require_options
from opcheck.report import Report, default_log, joined


class Watch:
    """What ``with opcheck.watch() as watched`` gives."""

    def __init__(self) -> None:
        self._reports: list[Report] = []

    @property
    def report(self) -> Report:
        """One run for each export so far."""
        return joined(self._reports)

    def add(self, report: Report) -> None:
        # Runs are told apart by name, in a baseline too.
        [run] = report.runs
        taken = {each.model for each in self.report.runs}
        names = (run.model, *(f"{run.model}-{number}" for number in range(2, len(taken) + 2)))
        name = next(name for name in names if name not in taken)
        self._reports.append(Report((replace(run, model=name),), report.attachments))


@contextlib.contextmanager
def watch(options: Options | None = None) -> Iterator[Watch]:
    """Check every ``torch.onnx.export`` that this process makes inside the block.

    The exports return and raise what they would anyway. On leaving, a summary is printed and a log
    is written: to ``options.log``, else to ``reports/<name>.sarif`` for each export.
    """
    settings = project.nearest()
    options = settings.options(require_options(options))
    # The code inside may change the working directory.
    home = Path.cwd()
    with intercepted(options, settings) as watched:
        try:
            yield watched
        finally:
            if not watched._reports:
                print("opcheck saw no torch.onnx.export, so it checked nothing.", file=sys.stderr)
            elif options.log:
                publish(suppressed(watched.report, settings), home / options.log)
            else:
                for report in watched._reports:
                    publish(report, home / default_log(report.runs[0].model))


@contextlib.contextmanager
def intercepted(options: Options, settings: project.Settings) -> Iterator[Watch]:
    import torch.onnx

    original, watched, active = torch.onnx.export, Watch(), True
    export = checking_export(original, options, settings, lambda: active)
    listeners.listeners.append(watched.add)
    _rebind(original, export)
    try:
        yield watched
    finally:
        # A reference that was stored somewhere else now leads straight to torch.
        active = False
        _rebind(export, original)
        listeners.listeners.remove(watched.add)


def checking_export(
    original: Callable[..., Any],
    options: Options,
    settings: project.Settings,
    is_active: Callable[[], bool],
) -> Callable[..., Any]:
    """A stand-in for ``torch.onnx.export`` that checks what it exports."""

    @functools.wraps(original)
    def export(model: Any, args: Any = (), f: Any = None, **keywords: Any) -> Any:
        if not is_active() or listeners.is_checking():
            return original(model, args, f, **keywords)
        flag = require_flag(keywords.pop("op_level_debug", True))
        own = settings.options(flag) if isinstance(flag, Options) else options
        keywords["f"] = f
        outcome, report = checked_export(original, model, args, keywords, own, settings)
        if isinstance(flag, Options) and flag.log:
            publish(report, Path(flag.log))
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    return export


def _rebind(old: Callable[..., Any], new: Callable[..., Any]) -> None:
    """In every module, since ``from torch.onnx import export`` gives each its own name for it."""
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            # Not vars(), which would make a lazy module load itself.
            names = object.__getattribute__(module, "__dict__")
            names.update({name: new for name, value in list(names.items()) if value is old})
