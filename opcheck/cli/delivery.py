"""From a command's report to its files, its summary and its exit status."""

import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

from opcheck.baselines.compact import encode_baseline
from opcheck.baselines.diff import compared
from opcheck.baselines.known_failures import suppressed
from opcheck.cli.flags.outputs import OutputFlags, ViewFlags
from opcheck.cli.flags.review import RegressionFlags, ReviewFlags
from opcheck.config import project
from opcheck.config.options import Options
from opcheck.report import Report
from opcheck.reporting import terminal
from opcheck.support import debug
from opcheck.support.clashes import require_apart
from opcheck.support.files import require_writable, write_atomically, writing


class Delivery:
    """Made before a command's work, it refuses all that could not be delivered afterwards.

    ``reads`` are the command's inputs: paths, or targets as they were typed. ``models`` are the
    files that the command writes itself. ``log`` is where the log goes without ``-o``, and ``old``
    is a log to compare with, for a command that has no ``--baseline``.
    """

    def __init__(
        self,
        views: ViewFlags,
        review: ReviewFlags | None = None,
        log: Path | None = None,
        *,
        reads: Iterable[str | Path | None] = (),
        models: Iterable[Path] = (),
        old: Path | None = None,
    ) -> None:
        self._views, self._review = views, review or ReviewFlags()
        self._given_log = views.output if isinstance(views, OutputFlags) else None
        self._log = self._given_log or log
        self._old = review.baseline if isinstance(review, RegressionFlags) else old
        self._old_is_argument = old is not None
        self._models = list(models)
        settings_file = review and (review.settings or project.nearest_file())
        self._reads = [settings_file, *(_file_of(each) for each in reads if each)]
        self._debug_log = _debug_log(self._log) if views.debug else None

        views.require_sound()
        self._require_apart()
        for path in filter(None, [self._log, *self._others(), *self._models]):
            require_writable(path)
        self.settings = project.Settings()
        if review and settings_file:
            self.settings = project.read(settings_file, required=bool(review.settings))
        self._baseline = Report.load(self._old) if self._old else None
        if self._debug_log:
            write_atomically(self._debug_log, b"")
            os.environ[debug.VARIABLE] = os.path.abspath(self._debug_log)
            print(f"Debug log: {self._debug_log}", file=sys.stderr)

    @property
    def options(self) -> Options:
        """The project's options, for the check flags to go on top of."""
        return self.settings.options()

    def protect(self, *files: object) -> None:
        """Refuse to overwrite further files, as they become known: a suite's, a script's export."""
        self._reads += [Path(each) for each in files if isinstance(each, str | os.PathLike)]
        self._require_apart()

    def finish(
        self,
        report: Report,
        log: Path | None = None,
        *,
        partial: bool = False,
        every_model: bool = False,
    ) -> int:
        """Mark known failures, compare, write and print. Gives the exit status.

        ``log`` is a better default, now that the model's name is known. A partial report leaves
        out models or operators on purpose, so they are not missed.
        """
        self._log = self._given_log or log or self._log
        self._require_apart()
        report = suppressed(report, self.settings, partial=partial, every_model=every_model)
        if self._baseline is not None:
            report = compared(self._baseline, report, partial=partial)
        report = report.redacted() if self._views.redact else report
        saved = None
        try:
            if self._log:
                with writing(self._log):
                    if not self._given_log and not any(run.mending for run in report.runs):
                        _spare_log_of_fix(self._log)
                    report.save(self._log)
                saved = self._log
        finally:
            terminal.print_summary(report.runs, saved)
        self._write_for_ci(report)
        self._write_views(report)
        return report.status

    def _others(self) -> list[Path | None]:
        views, review = self._views, self._review
        for_ci = [review.junit, review.markdown, review.github, review.save_baseline]
        return [views.html, views.graph, *for_ci, self._debug_log]

    def _require_apart(self) -> None:
        outputs = [self._log, *self._others()]
        require_apart(outputs, models=self._models, inputs=self._reads)
        # Replacing the baseline with a newer log is the one overwrite that makes sense.
        newer = [self._review.save_baseline, None if self._old_is_argument else self._log]
        rest = [path for path in outputs if path not in newer]
        require_apart(rest, models=self._models, inputs=[self._old])

    def _write_for_ci(self, report: Report) -> None:
        from opcheck.reporting.ci import github, junit, markdown

        encoders: list[tuple[Path | None, Callable[[], bytes]]] = [
            (self._review.junit, lambda: junit.encode(report.runs)),
            (self._review.markdown, lambda: markdown.encode(report.runs)),
            (self._review.github, lambda: github.encode(report.runs, Path.cwd())),
            (self._review.save_baseline, lambda: encode_baseline(report)),
        ]
        for path, encode in encoders:
            if path:
                with writing(path):
                    write_atomically(path, encode())

    def _write_views(self, report: Report) -> None:
        if page := self._views.html:
            with writing(page):
                report.save_html(page)
            print(f"Page: {page}")
        if graph := self._views.graph:
            from opcheck.reporting.picture.files import write_pictures

            with writing(graph):
                pictures = write_pictures(report.runs, graph, self._views.selection())
            for picture in pictures:
                print(f"Picture: {picture}")


def _spare_log_of_fix(log: Path) -> None:
    """A check of a mended file has the same default log, and only that says what was changed."""
    if log.is_file() and b'"mending":' in log.read_bytes():
        print(f"The log of fix is now {log.replace(log.with_suffix('.fix.sarif'))}.")


def _debug_log(log: Path | None) -> Path:
    if log is None or not log.name or (os.path.exists(log) and not os.path.isfile(log)):
        return Path("reports", "opcheck.debug.log")
    return log.with_suffix(".debug.log")


def _file_of(read: str | Path) -> Path:
    """The file behind a path or a target. A module's is guarded by its suffix."""
    where, _, function = str(read).rpartition(":")
    return Path(where if isinstance(read, str) and where and function.isidentifier() else read)
