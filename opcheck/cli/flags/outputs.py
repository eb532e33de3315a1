"""The flags that say what to write, shared by every command that ends with a report."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from opcheck.cli.flags.groups import flag
from opcheck.report import Report
from opcheck.reporting.picture.selection import Selection
from opcheck.support.errors import InputError
from opcheck.support.files import require_writable


@dataclass(frozen=True)
class OutputFlags:
    output: Annotated[
        Path | None, flag("Where to write the SARIF log.", "-o", "--output", metavar="LOG")
    ] = None
    html: Annotated[
        Path | None, flag("Write the report as one HTML page.", "--html", metavar="PAGE")
    ] = None
    graph: Annotated[
        Path | None, flag("Draw the graph: .svg, .png, .pdf or .dot.", "--graph", metavar="PICTURE")
    ] = None
    graph_depth: Annotated[
        int | None, flag("Fold the modules whose path has this many parts.", metavar="N")
    ] = None
    graph_module: Annotated[
        str | None, flag("Draw only this module or subgraph.", metavar="PATH")
    ] = None
    graph_around: Annotated[
        str | None, flag("Draw only the neighbourhood of this node.", metavar="NODE")
    ] = None
    graph_radius: Annotated[
        int | None, flag("How many steps --graph-around reaches (default 2).", metavar="N")
    ] = None
    graph_parameters: Annotated[
        bool, flag("Also draw parameters, buffers and constants.", "--graph-parameters")
    ] = False
    redact: Annotated[
        bool, flag("Leave tensor values and source text out, for sharing.", "--redact")
    ] = False

    def refuse_early(self, default_log: Path | None = None) -> None:
        """Raise ``InputError`` now for what ``deliver`` could not write."""
        if self._selection() != Selection() and not self.graph:
            raise InputError("The --graph-... flags choose what --graph PICTURE draws: add it.")
        if self.graph:
            from opcheck.reporting.picture.drawing import require_picture_path

            require_picture_path(self.graph)
        paths = [path for path in (self.output or default_log, self.html, self.graph) if path]
        for index, path in enumerate(paths):
            require_writable(path)
            is_device = path.exists() and not path.is_file()
            if not is_device and path.resolve() in [each.resolve() for each in paths[:index]]:
                raise InputError(f"Cannot write two outputs to {path}: give each its own name.")

    def deliver(self, report: Report, default_log: Path | None = None) -> None:
        """Write the files, and print the summary."""
        from opcheck.reporting import terminal

        report = report.redacted() if self.redact else report
        saved = None
        try:
            if log := self.output or default_log:
                with _writing(log):
                    report.save(log)
                saved = log
        finally:
            terminal.print_summary(report.runs, saved)
        if self.html:
            with _writing(self.html):
                report.save_html(self.html)
            print(f"Page: {self.html}")
        if self.graph:
            from opcheck.reporting.picture.files import write_pictures

            with _writing(self.graph):
                pictures = write_pictures(report.runs, self.graph, self._selection())
            for picture in pictures:
                print(f"Picture: {picture}")

    def _selection(self) -> Selection:
        return Selection(
            depth=self.graph_depth,
            module=self.graph_module,
            around=self.graph_around,
            radius=self.graph_radius,
            parameters=self.graph_parameters,
        )


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error
