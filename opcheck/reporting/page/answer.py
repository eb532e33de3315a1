"""What the page opens on: is the export right, and if not, where is it wrong?"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from opcheck.reporting import summary
from opcheck.reporting.page.cards import Card
from opcheck.reporting.summary import counted
from opcheck.results import rules
from opcheck.results.records import Run
from opcheck.results.statuses import gravest_status
from opcheck.support.paths import pure

_NO_ANSWER = {2: "The input is bad", 3: "The check is incomplete", 4: "Too little was checked"}


@dataclass(frozen=True)
class Answer:
    """The head of the page."""

    mark: str
    headline: str
    subject: str
    lead: Card | None
    """The finding to look at first."""
    regressions: list[Card]
    counts: dict[str, int]
    unchecked: list[Run]
    """Those whose nodes are missing from the counts."""


class Standing(NamedTuple):
    """A run's badge."""

    mark: str
    word: str


def answer_of(runs: Sequence[Run], cards: Sequence[Card]) -> Answer:
    status = gravest_status(run.status for run in runs)
    counting = [card for card in cards if card.counts]
    worse = {id(group.shown) for run in runs if run.baseline for group in summary.regressions(run)}
    regressions = [card for card in counting if id(card.result) in worse]
    fresh = (c for c in cards if c.mark in summary.TROUBLE and c.result.change != "unchanged")
    lead = next(iter(regressions or counting), None) or next(fresh, None)
    if status == 1:
        mark, headline = "fail", _fault(runs, counting, regressions)
    elif status == 0:
        is_clean = not lead and not any(map(summary.has_errors, runs))
        mark, headline = "pass" if is_clean else "warning", _no_fault(runs, cards)
    else:
        anything = status != 4 or any(run.coverage for run in runs)
        mark, headline = "bypass", _NO_ANSWER[status] if anything else "Nothing was checked"
    unchecked = [run for run in runs if run.unfinished or not run.node_counts.total()]
    return Answer(mark, headline, _subject(runs), lead, regressions, node_counts(runs), unchecked)


def node_counts(runs: Sequence[Run]) -> dict[str, int]:
    counts = Counter(summary.mark_of(result) for run in runs for result in run.nodes)
    # A compact baseline counts its passes without listing them.
    counts["pass"] = sum(run.node_counts["pass"] for run in runs)
    return summary.tally(counts)


def coverage(counts: dict[str, int]) -> str:
    total = sum(counts.values())
    return summary.percent(total - counts.get("bypass", 0), total)


def whole_model(run: Run) -> str:
    model = run.whole_model
    if model and model.rule_id == rules.MODEL_ERROR.id:
        return "does not run"
    if model is None or not model.compared_on:
        return "not compared"
    if run.precision and model.verdict == "pass":
        return "close enough"
    return {"pass": "matches", "warning": "has warnings"}.get(summary.mark_of(model), "fails")


def standing(run: Run) -> Standing:
    """Never a pass for a model that is wrong, whatever a baseline or the settings excuse."""
    if run.status == 1:
        return Standing("fail", "regressed" if run.baseline else "fail")
    if summary.has_errors(run):
        return Standing("fail", "still wrong")
    if run.status:
        return Standing("bypass", "not checked")
    marks = set(map(summary.mark_of, run.results))
    mark = next((mark for mark in ("warning", "known") if mark in marks), "pass")
    return Standing(mark, mark)


def gravest_first(runs: Sequence[Run]) -> list[Run]:
    return sorted(runs, key=lambda run: (run.status != 1, summary.MARKS.index(standing(run).mark)))


def fault_counts(run: Run) -> Counter[str]:
    """By change since the baseline, with one for each fault."""
    shown = [group.shown for group in summary.faults(run) if not group.shown.suppression]
    counts = Counter(r.change for r in shown if r.verdict == "fail" or r.change == "lost")
    counts["fixed"] = len(summary.fixed_faults(run))
    return counts


def _fault(runs: Sequence[Run], counting: Sequence[Card], regressions: Sequence[Card]) -> str:
    if regressions:
        return f"{counted(len(regressions), 'regression')} since the baseline"
    results = [r for run in runs for r in run.results if run.counts_against(r)]
    if any(run.sweep for run in runs):
        ops = {result.op for run in runs for result in run.nodes}
        return f"Faults in {len({result.op for result in results}):,} of {counted(len(ops), 'op')}"
    if len(models := {run.model for run in runs}) > 1:
        wrong = {card.run.model for card in counting}
        return f"{len(wrong)} of {len(models)} exports {'is' if len(wrong) == 1 else 'are'} wrong"
    if any(run.mending for run in runs):
        return "Not every fault could be mended"
    if any(result.rule_id == rules.EXPORT_FAILED.id for result in results):
        return "The export fails"
    if all(result.level == "warning" for result in results):
        return "There are warnings, and they count"
    what = "file" if runs[0].file else "export"
    if len(wrong := {card.run.runtime for card in counting}) < len(runs):
        return f"The {what} is wrong on {', '.join(sorted(wrong))}"
    return f"The {what} is wrong"


def _no_fault(runs: Sequence[Run], cards: Sequence[Card]) -> str:
    if wrong := len({run.model for run in runs if summary.has_errors(run)}):
        verb = "is" if wrong == 1 else "are"
        return f"No regression, but {counted(wrong, 'model')} {verb} still wrong"
    if any(run.baseline for run in runs):
        return "No regression since the baseline"
    shown = {card.mark for card in cards}
    if "warning" in shown:
        return "No error found, but there are warnings"
    if "known" in shown:
        return "No fault found but the known ones"
    is_mended = any(run.mending and run.mending.changes for run in runs)
    return "Mended, and no fault is left" if is_mended else "No fault found"


def _subject(runs: Sequence[Run]) -> str:
    models = list(dict.fromkeys(run.model for run in runs))
    what = models[0] if len(models) == 1 else counted(len(models), "model")
    if len(models) == 1 and (file := runs[0].file):
        what = file if pure(file).stem == what else f"{what} ({file})"
    what = "Operator sweep" if any(run.sweep for run in runs) else what
    runtimes = ", ".join(dict.fromkeys(run.runtime for run in runs))
    return f"{what} on {runtimes}" if runs else "An empty log"
