"""One model's verdicts on several runtimes, as a table of text."""

from collections import Counter
from collections.abc import Iterator, Sequence

from opcheck.results.records import Result, Run


def side_by_side(runs: Sequence[Run]) -> Iterator[str]:
    """For each model that has several runs: the ops that do not pass everywhere."""
    by_model: dict[str, list[Run]] = {}
    for run in runs:
        by_model.setdefault(run.model, []).append(run)
    for model, group in by_model.items():
        if len(group) < 2:
            continue
        ops = dict.fromkeys(r.op for run in group for r in run.nodes if r.verdict != "pass")
        rows = [[model, *(run.runtime for run in group)]]
        for op in ops:
            rows.append([str(op), *(_cell([r for r in run.nodes if r.op == op]) for run in group)])
        rows.append(["all nodes", *(_cell(run.nodes) for run in group)])
        wholes = [[run.whole_model] if run.whole_model else [] for run in group]
        rows.append(["whole model", *(_cell(whole).removeprefix("1 ") for whole in wholes)])
        yield ""
        yield from aligned(rows)


def aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "   ".join(map(str.ljust, row, widths)).rstrip()


def _cell(results: Sequence[Result]) -> str:
    counts = Counter("warning" if r.level == "warning" else r.verdict for r in results)
    order = ("fail", "warning", "bypass", "pass")
    return ", ".join(f"{counts[word]} {word}" for word in order if counts[word]) or "-"
