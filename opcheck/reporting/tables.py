"""Tables of text: one model on several runtimes, and a sweep's ops by dtype."""

from collections import Counter
from collections.abc import Iterator, Sequence

from opcheck.reporting.grids import runtime_grids
from opcheck.reporting.summary import in_words, overloads_reached, percent
from opcheck.results.records import Run

_MOST_ROWS_WITH_PASSES = 40


def side_by_side(runs: Sequence[Run]) -> Iterator[str]:
    """For each model that has several runs: the ops that do not pass, and where it is safe."""
    for grid in runtime_grids(runs):
        rows = [[runs[grid.columns[0].run].model, *(column.title for column in grid.columns)]]
        rows += [[op, *(in_words(c) or "-" for c in cells)] for op, cells in grid.troubled.items()]
        rows += [[title, *cells] for title, cells in grid.closing.items()]
        yield ""
        yield from aligned(rows)


def aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "   ".join(map(str.ljust, row, widths)).rstrip()


def sweep_table(runs: Sequence[Run]) -> Iterator[str]:
    """A long table leaves out the ops that never fail."""
    counts: list[Counter[tuple[str | None, str]]] = [
        Counter((r.op, "mended" if r.mended else r.verdict) for r in run.nodes) for run in runs
    ]
    ops = sorted({str(op) for count in counts for op, _ in count})
    shown = ops
    if len(ops) > _MOST_ROWS_WITH_PASSES:
        shown = [
            op for op in ops if any(count[op, "fail"] or count[op, "mended"] for count in counts)
        ]
    rows = [["op", *(_heading(run, runs) for run in runs)]]
    rows += [[op, *(_sweep_cell(count, op) for count in counts)] for op in shown]
    yield from aligned(rows)
    if len(shown) < len(ops):
        yield f"{len(ops) - len(shown)} more ops have no fail."


def overload_coverage(run: Run) -> str:
    reached, translated = overloads_reached(run)
    samples = len({result.sample for result in run.nodes})
    return (
        f"{samples:,} samples compared {reached} of the {translated} aten overloads that have a"
        f" translation ({percent(reached, translated)})."
    )


def _heading(run: Run, runs: Sequence[Run]) -> str:
    assert run.sweep is not None
    several_opsets = len({each.sweep.opset for each in runs if each.sweep}) > 1
    several_runtimes = len({each.runtime for each in runs}) > 1
    return " ".join(
        [
            run.sweep.dtype,
            *[f"opset {run.sweep.opset}"] * several_opsets,
            *[run.runtime] * several_runtimes,
        ]
    )


def _sweep_cell(count: Counter[tuple[str | None, str]], op: str) -> str:
    failed, mended, passed = (count[op, word] for word in ("fail", "mended", "pass"))
    if failed or mended:
        news = [f"{word} {n}" for word, n in (("FAIL", failed), ("mended", mended)) if n]
        return f"{', '.join(news)} of {failed + mended + passed}"
    return f"pass {passed}" if passed else "bypass" if count[op, "bypass"] else "-"
