"""Ops against runs: a sweep's dtypes, or one model's runtimes."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from opcheck.reporting import headlines, summary
from opcheck.results import rules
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
    closing: dict[str, list[str]] = field(default_factory=dict)
    """Rows of words about each run as a whole."""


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
        if not run.sweep:
            by_model.setdefault(run.model, []).append(Column(index, run.runtime, ""))
    return [
        replace(
            _grid(f"{model} by runtime", runs, columns),
            closing=_closing([runs[column.run] for column in columns]),
        )
        for model, columns in by_model.items()
        if len(columns) > 1
    ]


def _closing(runs: Sequence[Run]) -> dict[str, list[str]]:
    wholes = [run.whole_model for run in runs]
    refused = [
        [f.symptom for f in whole.findings if f.rule_id == rules.UNREADABLE.id] if whole else []
        for whole in wholes
    ]
    formats = {
        symptom.removeprefix("has "): ["refused" if symptom in own else "-" for own in refused]
        for each in refused
        for symptom in each
    }
    nodes = (summary.tally(map(summary.mark_of, run.nodes)) for run in runs)
    return formats | {
        "all nodes": [summary.in_words(counts) or "-" for counts in nodes],
        "whole model": [summary.mark_of(whole) if whole else "-" for whole in wholes],
        "safe to ship": list(map(headlines.safety, runs)),
    }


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
