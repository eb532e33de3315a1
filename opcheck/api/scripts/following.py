"""What a script does beyond its own exports: those of its children, and the files it leaves."""

import contextlib
import functools
import os
import pickle
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from msgspec import structs

from opcheck.api import listeners
from opcheck.api.scripts import leftovers, watching
from opcheck.api.scripts.leftovers import Exported
from opcheck.api.scripts.startup import sitecustomize as startup
from opcheck.api.targets import Target
from opcheck.config import project
from opcheck.config.options import Options
from opcheck.report import Report
from opcheck.support import debug

_MOST_SNAPSHOTS = 8


class Follower:
    """Hears of each export. In a child process, it leaves what it hears in the spool."""

    def __init__(self, spool: Path, options: Options, owner: int | None) -> None:
        self._spool, self._options, self._owner = spool, options, owner
        self.exports: list[Exported] = []
        self.caveats: list[str] = []

    def note(self, target: Target, outcome: object, report: Report) -> None:
        """Nothing that goes wrong in here may reach the script."""
        is_child = os.getpid() != self._owner
        exported = None
        try:
            is_kept = not is_child and len(self.exports) < _MOST_SNAPSHOTS
            exported = leftovers.remembered(target, outcome, self._spool, keeps_model=is_kept)
        except Exception as error:
            debug.note_error("while remembering an export", error)
        if not is_child:
            self.exports += filter(None, [exported])
            return
        draft = self._spool / f"{time.time_ns()}-{os.getpid()}"
        with contextlib.suppress(OSError):  # The child has outlived the run.
            draft.write_bytes(pickle.dumps((report.runs, dict(report.attachments), exported)))
            draft.rename(draft.with_suffix(".export"))

    def further_reports(self) -> Iterator[Report]:
        """Once the script has ended: on its children's exports, then on the files it derived."""
        for path in sorted(self._spool.glob("*.export")):
            runs, attachments, exported = pickle.loads(path.read_bytes())
            self.exports += filter(None, [exported])
            yield Report(runs, attachments)
        for python in self._listed(startup.UNSEEN):
            self.caveats.append(f"An export in {python} was not checked: it cannot import opcheck.")
        for path in leftovers.changed_files(self._listed(startup.WRITTEN), self.exports):
            if report := leftovers.compared(path, self.exports, self._options):
                yield report
            else:
                self.caveats.append(
                    f"{path} was not checked: its inputs or outputs are not those of any export."
                )

    def with_caveats(self, report: Report) -> Report:
        last = [structs.replace(r, caveats=(*r.caveats, *self.caveats)) for r in report.runs[-1:]]
        return Report((*report.runs[:-1], *last), report.attachments)

    def _listed(self, name: str) -> list[Path]:
        file = self._spool / name
        entries = file.read_bytes().split(b"\0") if file.exists() else []
        return [Path(os.fsdecode(entry)) for entry in dict.fromkeys(entries) if entry]


@contextlib.contextmanager
def followed(options: Options, settings: project.Settings) -> Iterator[Follower]:
    """Inside the block, new Python processes check their exports, and written files are noted."""
    _hear_of_written_files()
    with tempfile.TemporaryDirectory(prefix="opcheck-", ignore_cleanup_errors=True) as folder:
        follower = Follower(Path(folder), options, os.getpid())
        wrapper = functools.partial(_export_in_child, Path(folder), options, settings)
        Path(folder, startup.WRAPPER).write_bytes(pickle.dumps(wrapper))
        path = [os.path.dirname(startup.__file__), *filter(None, [os.environ.get("PYTHONPATH")])]
        variables = {startup.SPOOL: folder, "PYTHONPATH": os.pathsep.join(path)}
        listeners.followers.append(follower.note)
        try:
            with mock.patch.dict(os.environ, variables):
                yield follower
        finally:
            listeners.followers.remove(follower.note)
            for exported in follower.exports:
                exported.release()


def _export_in_child(
    spool: Path, options: Options, settings: project.Settings, original: Callable[..., Any]
) -> Callable[..., Any]:
    listeners.followers.append(Follower(spool, options, owner=None).note)
    return watching.checking_export(original, options, settings, lambda: True)


@functools.cache
def _hear_of_written_files() -> None:
    """Once, since a hook cannot be removed. It is idle without a spool."""
    sys.addaudithook(startup.note_written_files)
