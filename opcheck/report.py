"""The outcome of a check, and its way to and from a log."""

import contextlib
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from opcheck.results.records import Result, Run
from opcheck.results.statuses import gravest_status
from opcheck.support.files import require_writable, write_atomically

_REPRODUCTION_FOLDER = re.compile(r"repros/[\w-]+")


@dataclass(frozen=True, repr=False)
class Report:
    """One run for each model and runtime."""

    runs: tuple[Run, ...]
    attachments: Mapping[str, bytes] = field(default_factory=dict, compare=False)
    """Reproduction files that ``save`` writes, by their path relative to the log's folder."""

    @property
    def results(self) -> tuple[Result, ...]:
        return tuple(result for run in self.runs for result in run.results)

    @property
    def status(self) -> int:
        """The command's exit status: 0 right, 1 wrong, 2 bad input, 3 own error, 4 unchecked."""
        return gravest_status(run.status for run in self.runs)

    @property
    def ok(self) -> bool:
        return self.status == 0

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the SARIF log, and the reproduction folders beside it."""
        from opcheck.reporting.sarif import write as sarif_writer

        log = Path(path)
        scripts = {
            name.removesuffix("/repro.py"): os.path.abspath(log.parent / name)
            for name in self.attachments
            if name.endswith("/repro.py")
        }
        write_atomically(log, sarif_writer.encode(self.runs, scripts))
        if log.is_file():
            for name, content in self.attachments.items():
                write_atomically(log.parent / name, content)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Report":
        """Read a log that opcheck wrote. Anything else raises ``InputError``."""
        from opcheck.reporting.sarif import read as sarif_reader

        return cls(sarif_reader.read(Path(path)))

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write the report as one page that needs no other file and no network."""
        from opcheck.reporting.page import render

        require_writable(Path(path))
        write_atomically(Path(path), render.page(self.runs, self.attachments).encode())

    def redacted(self) -> "Report":
        """A copy for sharing: no tensor values, source text, error texts or reproductions."""
        from opcheck.results import redaction

        return Report(tuple(map(redaction.redacted, self.runs)))

    def _repr_html_(self) -> str:
        from opcheck.reporting.page import render

        return render.for_notebook(self.runs, self.attachments)

    def __str__(self) -> str:
        from opcheck.reporting import terminal

        return terminal.plain_summary(self.runs)

    def __repr__(self) -> str:
        fails = sum(result.verdict == "fail" for result in self.results)
        return f"<Report status={self.status} results={len(self.results)} fails={fails}>"


def default_log(name: str) -> Path:
    return Path("reports", f"{name}.sarif")


def with_fields(report: Report, **fields: Any) -> Report:
    """The fields are those of ``Run``, and go to each run."""
    return Report(tuple(replace(run, **fields) for run in report.runs), report.attachments)


def with_caveat(report: Report, caveat: str) -> Report:
    if not caveat:
        return report
    runs = (replace(run, caveats=(*run.caveats, caveat)) for run in report.runs)
    return Report(tuple(runs), report.attachments)


def joined(reports: Sequence[Report]) -> Report:
    attachments = {name: data for each in reports for name, data in each.attachments.items()}
    return Report(tuple(run for each in reports for run in each.runs), attachments)


def load_with_reproductions(log: Path) -> Report:
    """With the reproductions that still lie beside the log, so that it can be saved elsewhere."""
    report = Report.load(log)
    named = {finding.reproduction for result in report.results for finding in result.findings}
    named |= {run.agreement.reproduction for run in report.runs if run.agreement}
    files = {}
    # A log may be anyone's, so it gets to name nothing but its own reproductions.
    for folder in sorted(filter(_REPRODUCTION_FOLDER.fullmatch, named)):
        with contextlib.suppress(OSError):
            for file in (log.parent.resolve() / folder).iterdir():
                if file.is_file() and file.resolve() == file:
                    files[f"{folder}/{file.name}"] = file.read_bytes()
    return Report(report.runs, files)
