"""The flags for settings, a baseline, and the files that CI wants."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from opcheck.cli.flags.groups import flag


@dataclass(frozen=True)
class ReviewFlags:
    """The settings to read, and the further files to write."""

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


@dataclass(frozen=True)
class RegressionFlags(ReviewFlags):
    """For the commands that take their baseline as a flag."""

    baseline: Annotated[
        Path | None, flag("An earlier log. Only what is worse than there counts.", metavar="LOG")
    ] = None
