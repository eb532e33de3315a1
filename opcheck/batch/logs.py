"""Loading a log together with its reproductions, so that it can be saved somewhere else."""

from pathlib import Path

from opcheck.report import Report
from opcheck.support.errors import InputError


def load(log: Path) -> Report:
    report = Report.load(log)
    named = {finding.reproduction for result in report.results for finding in result.findings}
    home = log.parent.resolve()
    # A log may come from anywhere, so it gets to name nothing but its own reproductions.
    folders = [folder for folder in home.glob("repros/*") if f"repros/{folder.name}" in named]
    try:
        attachments = {
            file.relative_to(home).as_posix(): file.read_bytes()
            for folder in folders
            for file in folder.iterdir()
            if file.is_file() and file.resolve() == file
        }
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
    return Report(report.runs, attachments)
