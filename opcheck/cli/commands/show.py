"""``opcheck show``"""

import contextlib
import re
from pathlib import Path
from typing import Annotated

import typer

from opcheck.cli.flags.outputs import OutputFlags
from opcheck.report import Report
from opcheck.support.errors import InputError

_REPRODUCTION_FOLDER = re.compile(r"repros/[\w-]+")


def show(log: Annotated[Path, typer.Argument(metavar="LOG.sarif")], outputs: OutputFlags) -> None:
    """Show a saved log: its summary, and with --html or --graph its page or picture."""
    if log.resolve() in [path.resolve() for path in (outputs.html, outputs.graph) if path]:
        raise InputError(f"Cannot write {log}: it is the log to show.")
    outputs.refuse_early()
    report = Report.load(log)
    if (outputs.html or outputs.output) and not outputs.redact:
        report = Report(report.runs, _reproductions(report, log.parent))
    outputs.deliver(report)


def _reproductions(report: Report, beside: Path) -> dict[str, bytes]:
    """Those that still lie beside the log. A log may be anyone's, so it names no other file."""
    folders = {finding.reproduction for result in report.results for finding in result.findings}
    files = {}
    for folder in sorted(filter(_REPRODUCTION_FOLDER.fullmatch, folders)):
        with contextlib.suppress(OSError):
            for file in (beside.resolve() / folder).iterdir():
                if file.is_file() and file.resolve() == file:
                    files[f"{folder}/{file.name}"] = file.read_bytes()
    return files
