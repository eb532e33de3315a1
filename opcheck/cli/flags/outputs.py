"""The flags that say what to write, shared by every command that ends with a report."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from opcheck.cli.flags.groups import flag
from opcheck.reporting.picture.selection import Selection
from opcheck.support.errors import InputError


@dataclass(frozen=True)
class ViewFlags:
    """How a report is shown."""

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
    debug: Annotated[
        bool, flag("Write opcheck's own tracebacks and timings beside the log.", "--debug")
    ] = False

    def require_sound(self) -> None:
        if self.selection() != Selection() and not self.graph:
            raise InputError("The --graph-... flags choose what --graph PICTURE draws: add it.")
        if self.graph:
            from opcheck.reporting.picture.drawing import require_picture_path

            require_picture_path(self.graph)

    def selection(self) -> Selection:
        return Selection(
            depth=self.graph_depth,
            module=self.graph_module,
            around=self.graph_around,
            radius=self.graph_radius,
            parameters=self.graph_parameters,
        )


@dataclass(frozen=True)
class OutputFlags(ViewFlags):
    """For the commands whose ``-o`` is the log."""

    output: Annotated[
        Path | None, flag("Where to write the SARIF log.", "-o", "--output", metavar="LOG")
    ] = None
