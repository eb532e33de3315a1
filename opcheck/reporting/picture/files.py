"""The picture files of a report."""

import re
from collections.abc import Sequence
from pathlib import Path

from opcheck.reporting.picture.drawing import Drawing, Figure
from opcheck.reporting.picture.selection import NotInGraphError, Selection
from opcheck.results.records import Run


def write_pictures(runs: Sequence[Run], path: Path, selection: Selection) -> list[Path]:
    """One for each model that has the selected part. Several are named ``out.MODEL.svg``."""
    by_model: dict[str, list[Run]] = {}
    for run in runs:
        by_model.setdefault(run.model, []).append(run)
    figures = [Figure.of(each) for each in by_model.values() if any(run.graph for run in each)]
    if len(figures) < 2:
        Drawing(figures[0] if figures else Figure.of(runs), selection).save(path)
        return [path]

    written: dict[str, Path] = {}
    refusals = []
    for index, figure in enumerate(figures):
        name = re.sub(r"[^\w-]+", "_", figure.title[:80])
        name = f"{name}.{index}" if name.casefold() in written else name
        try:
            drawing = Drawing(figure, selection)
        except NotInGraphError as refusal:
            refusals.append(refusal)
            continue
        file = written[name.casefold()] = path.with_stem(f"{path.stem}.{name}")
        drawing.save(file)
    if not written:
        raise refusals[0]
    return list(written.values())
