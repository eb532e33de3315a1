"""Runs as a Markdown summary. Users' text appears only as code, where nothing is markup."""

import re
from collections.abc import Iterator, Sequence

from opcheck.reporting import headlines, summary, terminal
from opcheck.reporting.ansi import printable
from opcheck.results.records import Run
from opcheck.results.statuses import STATUSES

# GitHub drops a step summary of more than 1 MiB.
_MOST_DETAIL_CHARACTERS = 200_000


def encode(runs: Sequence[Run]) -> bytes:
    title = f"{sum(_status(run) == 'ok' for run in runs)} of {len(runs)} ok"
    if any(run.baseline for run in runs):
        count = headlines.regression_count(runs)
        title += f", {summary.counted(count, 'regression')}"
    lines = [f"## opcheck: {title}", "", *_table(runs)]
    notable = sorted(filter(_needs_details, runs), key=lambda run: run.status != 1)
    for run in notable:
        text = terminal.plain_summary([run])
        room = _MOST_DETAIL_CHARACTERS // len(notable)
        if len(text) > room:
            text = text[:room].rpartition("\n")[0] + "\n... The rest is in the log."
        lines += ["", f"### {_code(run.model)} on {_code(run.runtime)}", ""]
        lines.append(fenced(text, "text"))
    return "\n".join([*lines, ""]).encode()


def _table(runs: Sequence[Run]) -> Iterator[str]:
    changes = summary.CHANGES if any(run.baseline for run in runs) else ()
    marks = ("pass", "bypass", "fail", "warning", "known")
    header = ["model", "runtime", "result", *marks, "whole model", *changes]
    yield _row([title.capitalize() for title in header])
    yield _row(["---"] * len(header))
    for run in runs:
        counts, changed = headlines.node_counts([run]), headlines.fault_counts(run)
        yield _row(
            [
                *(_code(name).replace("|", "\\|") for name in (run.model, run.runtime)),
                _status(run),
                *(counts.get(mark, 0) for mark in marks),
                "-" if run.sweep else headlines.whole_model(run),
                *(changed[change] for change in changes),
            ]
        )


def _status(run: Run) -> str:
    if run.status:
        return f"**{STATUSES[run.status]}**"
    return "no worse, still wrong" if summary.has_errors(run) else "ok"


def _needs_details(run: Run) -> bool:
    if run.status or run.stale_entries or run.mending or run.precision or summary.notes(run):
        return True
    if run.baseline:
        return bool(run.baseline.versions or set(+headlines.fault_counts(run)) - {"unchanged", ""})
    return any(result.verdict == "fail" for result in run.results)


def _row(cells: Sequence[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def fenced(text: str, language: str) -> str:
    fence = _backticks(text, 3)
    return f"{fence}{language}\n{text.strip()}\n{fence}"


def _code(text: str) -> str:
    line = printable(" ".join(text.split()))
    fence, padding = _backticks(line, 1), " " * ("`" in line)
    return f"{fence}{padding}{line}{padding}{fence}"


def _backticks(text: str, least: int) -> str:
    return "`" * max(least, max(map(len, re.findall("`+", text)), default=0) + 1)
