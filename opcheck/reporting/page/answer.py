"""What the page opens on: is the export right, and if not, where is it wrong?"""

from collections.abc import Sequence
from dataclasses import dataclass

from opcheck.reporting import headlines, summary
from opcheck.reporting.page.cards import Card
from opcheck.results.records import Run
from opcheck.results.statuses import gravest_status


@dataclass(frozen=True)
class FirstScreen:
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


def answer_of(runs: Sequence[Run], cards: Sequence[Card]) -> FirstScreen:
    status = gravest_status(run.status for run in runs)
    counting = [card for card in cards if card.counts]
    worse = {group.shown for run in runs if run.baseline for group in summary.regressions(run)}
    regressions = [card for card in counting if card.result in worse]
    fresh = (c for c in cards if c.mark in summary.TROUBLE and c.result.change != "unchanged")
    lead = next(iter(regressions or counting), None) or next(fresh, None)
    # Where the whole model was not compared, its reason says what to do.
    reasons = (card for card in cards if card.run.not_compared and card.result.scope == "model")
    lead = lead or next(reasons, None)
    mark = "fail" if status == 1 else "bypass"
    if status == 0:
        mark = "warning" if lead or any(map(summary.has_errors, runs)) else "pass"
    unchecked = [run for run in runs if run.unfinished or not run.node_counts.total()]
    words = headlines.headline(runs), headlines.subject(runs)
    return FirstScreen(mark, *words, lead, regressions, headlines.node_counts(runs), unchecked)


def gravest_first(runs: Sequence[Run]) -> list[Run]:
    def rank(run: Run) -> tuple[bool, int]:
        return run.status != 1, summary.MARKS.index(headlines.standing(run).mark)

    return sorted(runs, key=rank)
