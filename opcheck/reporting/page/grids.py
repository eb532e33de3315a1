"""Ops against runs: a sweep's dtypes, or one model's runtimes."""

from collections.abc import Sequence
from dataclasses import dataclass

from opcheck.reporting import summary
from opcheck.results.records import Run

Counts = dict[str, int]


@dataclass(frozen=True)
class Column:
    """One run in a grid."""

    run: int
    title: str
    remark: str


@dataclass(frozen=True)
class OpGrid:
    """The marks of each op in each column."""

    title: str
    columns: list[Column]
    troubled: dict[str, list[Counts]]
    """By op, the gravest first."""
    passing: dict[str, list[Counts]]


def sweep_grid(runs: Sequence[Run]) -> OpGrid | None:
    sweeps = {index: run.sweep for index, run in enumerate(runs) if run.sweep}
    several_runtimes = len({runs[index].runtime for index in sweeps}) > 1
    columns = []
    for index, sweep in sweeps.items():
        run = runs[index]
        reached, translated = summary.overloads_reached(run)
        title = f"{sweep.dtype}, opset {sweep.opset}" + f", {run.runtime}" * several_runtimes
        share = summary.percent(reached, translated)
        columns.append(Column(index, title, f"{reached} of {translated} overloads ({share})"))
    return _grid("Ops by dtype", runs, columns) if columns else None


def runtime_grids(runs: Sequence[Run]) -> list[OpGrid]:
    by_model: dict[str, list[Column]] = {}
    for index, run in enumerate(runs):
        if not run.sweep and run.nodes:
            by_model.setdefault(run.model, []).append(Column(index, run.runtime, ""))
    return [
        _grid(f"{model} by runtime", runs, columns)
        for model, columns in by_model.items()
        if len(columns) > 1
    ]


def _grid(title: str, runs: Sequence[Run], columns: list[Column]) -> OpGrid:
    found: dict[str, list[list[str]]] = {}
    for position, column in enumerate(columns):
        for result in runs[column.run].nodes:
            if (op := str(result.op)) not in found:
                found[op] = [[] for _ in columns]
            found[op][position].append(summary.mark_of(result))
    rows = {op: list(map(summary.tally, cells)) for op, cells in found.items()}
    ranks = {op: min(summary.MARKS.index(m) for cell in rows[op] for m in cell) for op in rows}
    ordered = sorted(rows, key=lambda op: (ranks[op], op))
    return OpGrid(
        title,
        columns,
        troubled={op: rows[op] for op in ordered if summary.MARKS[ranks[op]] != "pass"},
        passing={op: rows[op] for op in ordered if summary.MARKS[ranks[op]] == "pass"},
    )
