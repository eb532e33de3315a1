"""The flags that say what to write, shared by every command that ends with a report."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from opcheck.cli.flag_groups import flag
from opcheck.errors import InputError
from opcheck.files import require_writable
from opcheck.report import Report


@dataclass(frozen=True)
class OutputFlags:
    output: Annotated[
        Path | None, flag("Where to write the SARIF log.", "-o", "--output", metavar="LOG")
    ] = None

    def refuse_early(self, default_log: Path | None = None) -> None:
        """Raise ``InputError`` now for what ``deliver`` could not write."""
        if log := self.output or default_log:
            require_writable(log)

    def deliver(self, report: Report, default_log: Path | None = None) -> None:
        """Write the files, and print the summary."""
        from opcheck.reporting import terminal

        log = self.output or default_log
        try:
            if log:
                report.save(log)
        except OSError as error:
            terminal.print_summary(report.runs)
            raise InputError(f"Cannot write {log}: {error.strerror}.") from error
        terminal.print_summary(report.runs, log)
