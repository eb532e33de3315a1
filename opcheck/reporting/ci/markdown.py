"""Runs as a Markdown summary. Users' text appears only as code, where nothing is markup."""

import re
from collections.abc import Iterator, Sequence

from opcheck.reporting import summary, terminal
from opcheck.reporting.ansi import printable
from opcheck.results.records import Run
from opcheck.results.statuses import STATUSES

# GitHub drops a step summary of more than 1 MiB.
_MOST_DETAIL_CHARACTERS = 200_000


def encode(runs: Sequence[Run]) -> bytes:
    title = f"{sum(_status(run) == 'ok' for run in runs)} of {len(runs)} ok"
    if any(run.baseline for run in runs):
        count = sum(len(summary.regressions(run)) for run in runs)
        title += f", {summary.counted(count, 'regression')}"
    lines = [f"## opcheck: {title}", "", *_table(runs)]
    notable = sorted(filter(_has_news, runs), key=lambda run: run.status != 1)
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
    verdicts = ("pass", "bypass", "fail")
    header = ["model", "runtime", "result", *verdicts, "known", "whole model", *changes]
    yield _row([title.capitalize() for title in header])
    yield _row(["---"] * len(header))
    for run in runs:
        counts, changed = run.node_counts, summary.change_counts(run)
        yield _row(
            [
                *(_code(name).replace("|", "\\|") for name in (run.model, run.runtime)),
                _status(run),
                *(counts[verdict] for verdict in ("pass", "bypass", "fail")),
                sum(bool(result.suppression) for result in run.results),
                run.whole_model.verdict if run.whole_model and not run.sweep else "-",
                *(changed[change] for change in changes),
            ]
        )


def _status(run: Run) -> str:
    if run.status:
        return f"**{STATUSES[run.status]}**"
    return "no worse, still wrong" if summary.has_errors(run) else "ok"


def _has_news(run: Run) -> bool:
    if run.status or run.stale_entries or run.mending or run.precision or summary.notes(run):
        return True
    if run.baseline:
        return bool(run.baseline.versions or set(+summary.change_counts(run)) - {"unchanged"})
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
