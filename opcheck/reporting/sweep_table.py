"""A sweep as text: the ops that fail, by dtype, and how much was covered."""

from collections import Counter
from collections.abc import Iterator, Sequence

from opcheck.reporting.side_by_side import aligned
from opcheck.results.records import Run, Verdict

_MOST_ROWS_WITH_PASSES = 40


def sweep_table(runs: Sequence[Run]) -> Iterator[str]:
    """A long table leaves out the ops that never fail."""
    counts = [Counter((r.op, r.verdict) for r in run.nodes) for run in runs]
    ops = sorted({str(op) for count in counts for op, _ in count})
    shown = ops
    if len(ops) > _MOST_ROWS_WITH_PASSES:
        shown = [op for op in ops if any(count[op, "fail"] for count in counts)]
    rows = [["op", *(_heading(run, runs) for run in runs)]]
    rows += [[op, *(_cell(count, op) for count in counts)] for op in shown]
    yield from aligned(rows)
    if len(shown) < len(ops):
        yield f"{len(ops) - len(shown)} more ops have no fail."


def overload_coverage(run: Run) -> str:
    translated = set(run.sweep.translated if run.sweep else ())
    reached = translated & {r.op for r in run.nodes if r.verdict != "bypass"}
    share = len(reached) / len(translated) if translated else 0
    samples = len({result.sample for result in run.nodes})
    return (
        f"{samples:,} samples compared {len(reached)} of the"
        f" {len(translated)} aten overloads that have a translation ({share:.1%})."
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


def _cell(count: Counter[tuple[str | None, Verdict]], op: str) -> str:
    failed, passed = count[op, "fail"], count[op, "pass"]
    if failed:
        return f"FAIL {failed} of {failed + passed}"
    return f"pass {passed}" if passed else "bypass" if count[op, "bypass"] else "-"
