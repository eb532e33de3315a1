"""The step between a report and its delivery: settings, a baseline, and the files that CI wants."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from opcheck.baselines.known_failures import suppressed
from opcheck.cli.flags.groups import flag
from opcheck.cli.flags.outputs import OutputFlags
from opcheck.config import project
from opcheck.config.options import Options
from opcheck.report import Report
from opcheck.support.errors import InputError
from opcheck.support.files import require_writable, write_atomically


@dataclass(frozen=True)
class ReviewFlags:
    settings: Annotated[
        Path | None, flag("Read [tool.opcheck] here, not in pyproject.toml.", metavar="FILE")
    ] = None
    junit: Annotated[Path | None, flag("Also write JUnit XML.", metavar="FILE")] = None
    markdown: Annotated[Path | None, flag("Also write a Markdown summary.", metavar="FILE")] = None
    github: Annotated[
        Path | None, flag("Also write a log for GitHub code scanning.", metavar="LOG")
    ] = None
    save_baseline: Annotated[
        Path | None, flag("Also write a small log to keep as a baseline.", metavar="LOG")
    ] = None

    def begin(self, outputs: OutputFlags, default_log: Path | None = None) -> "Review":
        """Read the inputs, and refuse what cannot be written, before the long work."""
        return self.against(None, outputs, default_log)

    def against(
        self, baseline: Path | None, outputs: OutputFlags, default_log: Path | None = None
    ) -> "Review":
        outputs.refuse_early(default_log)
        extras = [self.junit, self.markdown, self.github]
        paths = [path for path in (outputs.output, *extras, self.save_baseline) if path]
        for index, path in enumerate(paths):
            require_writable(path)
            # Replacing the baseline with a newer log is the one overwrite that makes sense.
            taken = [*paths[:index], self.settings, baseline if path in extras else None]
            if any(other and other.resolve() == path.resolve() for other in taken):
                raise InputError(f"{path} is given for two purposes. Give each its own file.")
        settings = project.read(self.settings) if self.settings else project.nearest()
        return Review(self, outputs, settings, Report.load(baseline) if baseline else None)


@dataclass(frozen=True)
class RegressionFlags(ReviewFlags):
    baseline: Annotated[
        Path | None, flag("An earlier log. Only what is worse than there counts.", metavar="LOG")
    ] = None

    def begin(self, outputs: OutputFlags, default_log: Path | None = None) -> "Review":
        return self.against(self.baseline, outputs, default_log)


@dataclass(frozen=True)
class Review:
    flags: ReviewFlags
    outputs: OutputFlags
    settings: project.Settings
    baseline: Report | None

    @property
    def options(self) -> Options:
        """The project's options, for the check flags to go on top of."""
        return self.settings.options()

    def finish(
        self,
        report: Report,
        default_log: Path | None = None,
        *,
        partial: bool = False,
        every_model: bool = False,
    ) -> int:
        """Mark known failures, compare, write and print. Gives the exit status.

        A partial report leaves out models or operators on purpose, so they are not missed.
        """
        from opcheck.baselines.diff import compared

        report = suppressed(report, self.settings, partial=partial, every_model=every_model)
        if self.baseline is not None:
            report = compared(self.baseline, report, partial=partial)
        self.outputs.deliver(report, default_log)
        self._write_extras(report)
        return report.status

    def _write_extras(self, report: Report) -> None:
        from opcheck.baselines.compact import encode_baseline
        from opcheck.reporting.ci import github, junit, markdown

        encoders: list[tuple[Path | None, Callable[[], bytes]]] = [
            (self.flags.junit, lambda: junit.encode(report.runs)),
            (self.flags.markdown, lambda: markdown.encode(report.runs)),
            (self.flags.github, lambda: github.encode(report.runs, Path.cwd())),
            (self.flags.save_baseline, lambda: encode_baseline(report)),
        ]
        for path, encode in encoders:
            try:
                if path:
                    write_atomically(path, encode())
            except OSError as error:
                raise InputError(f"Cannot write {path}: {error.strerror}.") from error
