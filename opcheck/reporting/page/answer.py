"""What the page opens on: is the export right, and if not, where is it wrong?"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from opcheck.reporting import summary
from opcheck.reporting.page.cards import Card
from opcheck.reporting.summary import counted
from opcheck.results import messages, rules
from opcheck.results.records import Run

_NO_ANSWER = {2: "The input is bad", 3: "The check is incomplete", 4: "Too little was checked"}


@dataclass(frozen=True)
class Answer:
    mark: str
    headline: str
    subject: str
    lead: Card | None
    """The finding to look at first."""
    counts: dict[str, int]
    coverage: str


def answer_of(runs: Sequence[Run], cards: Sequence[Card]) -> Answer:
    statuses = {run.status for run in runs} or {4}
    status = next(each for each in (2, 1, 3, 4, 0) if each in statuses)
    fresh = (c for c in cards if c.mark in summary.TROUBLE and c.result.change != "unchanged")
    lead = next((card for card in cards if card.counts), None) or next(fresh, None)
    if status == 1:
        mark, headline = "fail", _fault(runs, [card for card in cards if card.counts])
    elif status == 0:
        mark, headline = "warning" if lead else "pass", _no_fault(runs, cards)
    else:
        anything = status != 4 or any(run.coverage for run in runs)
        mark, headline = "bypass", _NO_ANSWER[status] if anything else "Nothing was checked"
    counts = node_counts(runs)
    total = sum(counts.values())
    coverage = percent(total - counts.get("bypass", 0), total)
    return Answer(mark, headline, _subject(runs), lead, counts, coverage)


def node_counts(runs: Sequence[Run]) -> dict[str, int]:
    counts = Counter(summary.mark_of(result) for run in runs for result in run.nodes)
    # A compact baseline counts its passes without listing them.
    counts["pass"] = sum(run.node_counts["pass"] for run in runs)
    return summary.tally(counts.elements())


def percent(part: int, whole: int) -> str:
    """Rounded down, so that 100% means all."""
    return f"{part * 1000 // whole / 10 if whole else 0:g}%"


def whole_model(run: Run) -> str:
    model = run.whole_model
    if model is None or not model.compared_on:
        return "not compared"
    return "matches" if model.verdict == "pass" else "fails"


def status_mark(run: Run) -> str:
    if run.status:
        return "fail" if run.status == 1 else "bypass"
    return "warning" if "warning" in map(summary.mark_of, run.results) else "pass"


def gravest_first(runs: Sequence[Run]) -> list[Run]:
    return sorted(runs, key=lambda run: summary.MARKS.index(status_mark(run)))


def advice(card: Card) -> str:
    if finding := card.finding:
        return " ".join([messages.advice(finding), *messages.cures(finding)]).strip()
    return card.rule.help if card.rule else ""


def _fault(runs: Sequence[Run], counting: Sequence[Card]) -> str:
    results = [result for card in counting for result in card.group.results]
    if any(run.baseline for run in runs):
        return f"{counted(len(results), 'regression')} since the baseline"
    if any(run.sweep for run in runs):
        ops = {result.op for run in runs for result in run.nodes}
        return f"Faults in {len({result.op for result in results}):,} of {counted(len(ops), 'op')}"
    if len(models := {run.model for run in runs}) > 1:
        wrong = {card.run.model for card in counting}
        return f"{len(wrong)} of {len(models)} exports {'is' if len(wrong) == 1 else 'are'} wrong"
    if any(result.rule_id == rules.EXPORT_FAILED.id for result in results):
        return "The export fails"
    if all(result.level == "warning" for result in results):
        return "There are warnings, and they count"
    if len(wrong := {card.run.runtime for card in counting}) < len(runs):
        return f"The export is wrong on {', '.join(sorted(wrong))}"
    return "The export is wrong"


def _no_fault(runs: Sequence[Run], cards: Sequence[Card]) -> str:
    if any(run.baseline for run in runs):
        return "No regression since the baseline"
    shown = {card.mark for card in cards}
    if "warning" in shown:
        return "No error found, but there are warnings"
    return "No fault found but the known ones" if "known" in shown else "No fault found"


def _subject(runs: Sequence[Run]) -> str:
    models = list(dict.fromkeys(run.model for run in runs))
    what = models[0] if len(models) == 1 else counted(len(models), "model")
    what = "Operator sweep" if any(run.sweep for run in runs) else what
    runtimes = ", ".join(dict.fromkeys(run.runtime for run in runs))
    return f"{what} on {runtimes}" if runs else "An empty log"
