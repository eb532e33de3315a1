"""The findings of a report, grouped and in the order in which to read them."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from opcheck.reporting.summary import MARKS, Group, group_results, mark_of
from opcheck.results import messages
from opcheck.results.base import Location
from opcheck.results.records import Finding, Result, Run
from opcheck.results.rules import RULES, Rule


@dataclass(frozen=True)
class Card:
    anchor: str
    run_number: int
    run: Run
    group: Group
    script: str
    """The reproduction's text, if its files are at hand."""

    @property
    def result(self) -> Result:
        return _representative(self.group)

    @property
    def finding(self) -> Finding | None:
        return next(iter(self.result.findings), None)

    @property
    def mark(self) -> str:
        return mark_of(self.result)

    @property
    def counts(self) -> bool:
        return self.run.counts_against(self.result)

    @property
    def rule(self) -> Rule | None:
        return RULES.get(self.result.rule_id)

    @property
    def title(self) -> str:
        if self.result.scope == "model":
            return "The whole model"
        ops = self.group.ops
        return ", ".join(ops[:3]) + (f" and {len(ops) - 3} more" if len(ops) > 3 else "")

    @property
    def story(self) -> str:
        if self.finding:
            return f"It {messages.headline(self.finding)}"
        message = self.result.message
        return message.partition(" was not compared. ")[2] or message

    @property
    def locations(self) -> list[Location]:
        suspects = self.finding.suspect_locations if self.finding else ()
        return list(dict.fromkeys(suspects)) or self.group.locations

    @property
    def command(self) -> str:
        folder = self.finding.reproduction if self.finding else ""
        return f"python {shlex.quote(f'./{folder}/repro.py')}" if folder else ""


def cards_of(runs: Sequence[Run], attachments: Mapping[str, bytes]) -> list[Card]:
    """What decides the exit status comes first, then the gravest."""
    found = [(index, run, group) for index, run in enumerate(runs) for group in _groups(run)]
    found.sort(key=lambda each: _rank(*each[1:]))
    cards = []
    for number, (index, run, group) in enumerate(found, 1):
        folders = [finding.reproduction for finding in _representative(group).findings[:1]]
        script = attachments.get(f"{folders[0]}/repro.py", b"") if folders else b""
        cards.append(Card(f"finding-{number}", index, run, group, script.decode(errors="replace")))
    return cards


def _groups(run: Run) -> Iterator[Group]:
    """A known or unchanged failure never hides a new one of the same op."""
    alike: dict[tuple[str, str], list[Result]] = {}
    for result in run.results:
        alike.setdefault((result.suppression, result.change), []).append(result)
    for results in alike.values():
        yield from group_results(results)


def _rank(run: Run, group: Group) -> tuple[bool, bool, int]:
    first = group.shown
    return not run.counts_against(first), first.change == "unchanged", MARKS.index(mark_of(first))


def _representative(group: Group) -> Result:
    reproduced = (r for r in group.results if r.findings and r.findings[0].reproduction)
    return next(reproduced, group.shown)
