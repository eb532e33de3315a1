"""The one word that pictures and pages show for a result."""

from collections import Counter
from collections.abc import Iterable, Sequence

from opcheck.results.records import Result, Run

MARKS = ("fail", "suspect", "warning", "known", "bypass", "pass")
"""Gravest first. A suspect is right on its own, but the whole model's values part there."""

TROUBLE = ("fail", "suspect", "warning")


def mark_of(result: Result) -> str:
    if result.verdict != "fail":
        return result.verdict
    if result.suppression:
        return "known"
    return "warning" if result.level == "warning" else "fail"


def suspects_of(run: Run) -> set[str]:
    """The nodes that the whole model's failure points to, and that do not fail themselves."""
    model = run.whole_model
    if model is None or not model.findings or model.suppression:
        return set()
    failing = {result.node for result in run.nodes if result.verdict == "fail"}
    return {name for name in model.findings[0].suspects if name not in failing}


def node_marks(runs: Sequence[Run]) -> dict[str, str]:
    """Each node's gravest mark on any of one model's runtimes."""
    found = [(str(result.node), mark_of(result)) for run in runs for result in run.nodes]
    found += [(name, "suspect") for run in runs for name in suspects_of(run)]
    return dict(sorted(found, key=lambda pair: -MARKS.index(pair[1])))


def tally(marks: Iterable[str]) -> dict[str, int]:
    """How often each mark occurs, gravest first."""
    counts = Counter(marks)
    return {mark: counts[mark] for mark in MARKS if counts[mark]}


def gravest(counts: dict[str, int]) -> str:
    return next(iter(counts), "")


def in_words(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {mark}" for mark, count in counts.items())
