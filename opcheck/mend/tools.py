"""What the remedies of one search share."""

import copy
import itertools
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import onnx_ir as ir

from opcheck.config.options import Options
from opcheck.isolation.modes import Modes
from opcheck.onnx_graph import storage
from opcheck.runtimes.worker.client import Worker
from opcheck.support.progress import OnProgress, no_progress

T = TypeVar("T")


class OutOfTime(Exception):
    """The search has passed ``fix_timeout``."""


class Tools:
    """The options, a runtime, a clock and a scratch folder."""

    def __init__(
        self,
        options: Options,
        worker: Worker,
        file: Path | None = None,
        progress: OnProgress = no_progress,
    ) -> None:
        """Each file gets the name of ``file``, in a folder of its own beside it."""
        self.options, self.worker, self.progress = options, worker, progress
        self.modes = Modes.current()
        """The user's. The search itself runs without gradients or autocast."""
        self._file = file or worker.folder / "model.onnx"
        self._folders: list[Path] = []
        self._steps = itertools.count(1)
        self._made: dict[object, Any] = {}
        self.each = [self]
        """For every runtime that the file must be right on. They differ in nothing else."""

    def add_runtime(self, options: Options, worker: Worker) -> None:
        self.each.append(other := copy.copy(self))
        other.options, other.worker = options, worker

    @property
    def workers(self) -> list[Worker]:
        return [each.worker for each in self.each]

    def step(self, activity: str) -> None:
        """Call it between slow steps. The first starts the clock, so a slow export is free."""
        end = self.once(OutOfTime, lambda: time.monotonic() + self.options.fix_timeout)
        if time.monotonic() >= end:
            raise OutOfTime
        self.progress(activity, next(self._steps), None)

    def once(self, key: object, make: Callable[[], T]) -> T:
        if key not in self._made:
            self._made[key] = make()
        made: T = self._made[key]
        return made

    def new_path(self) -> Path:
        self._folders.append(folder := self._file.parent / f"build_{len(self._folders)}")
        folder.mkdir()
        return folder / self._file.name

    def save(self, model: ir.Model) -> Path:
        """Weights that were in a file of their own stay so."""
        storage.save(model, path := self.new_path(), external=bool(storage.data_files(model)))
        return path

    def discard(self, file: Path | None) -> None:
        if file and file.parent in self._folders:
            shutil.rmtree(file.parent, ignore_errors=True)
