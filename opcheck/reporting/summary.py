"""What every renderer says of a run: marks, and groups of results."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from opcheck.results import messages
from opcheck.results.base import Location
from opcheck.results.records import Finding, Result, Run

CHANGES = ("new", "lost", "fixed", "unchanged")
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
    return {name for each in model.findings for name in each.suspects if name not in failing}


def has_node(run: Run, name: str) -> bool:
    return any(n.name == name for n in run.graph) or any(r.node == name for r in run.results)


def node_marks(runs: Sequence[Run]) -> dict[str, str]:
    """Each node's gravest mark on any of one model's runtimes."""
    results = [result for run in runs for result in run.nodes]
    found = [(name, mark_of(r)) for r in results for name in (str(r.node), *r.onnx_nodes)]
    found += [(name, "suspect") for run in runs for name in suspects_of(run)]
    return dict(sorted(found, key=lambda pair: -MARKS.index(pair[1])))


def tally(marks: Iterable[str] | Counter[str]) -> dict[str, int]:
    """How often each mark occurs, gravest first."""
    counts = Counter(marks)
    return {mark: counts[mark] for mark in MARKS if counts[mark]}


def gravest(counts: dict[str, int]) -> str:
    return next(iter(counts), "")


def in_words(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {mark}" for mark, count in counts.items())


@dataclass(frozen=True)
class Group:
    """Results that tell the same story, gathered so that a real model's list stays short."""

    results: tuple[Result, ...]

    @property
    def shown(self) -> Result:
        """The one that speaks for all: the first that has a reproduction."""
        reproduced = (r for r in self.results if r.findings and r.findings[0].reproduction)
        return next(reproduced, self.results[0])

    @property
    def finding(self) -> Finding | None:
        return next(iter(messages.in_reading_order(self.shown)), None)

    @property
    def locations(self) -> list[Location]:
        """First the line that the shown numbers belong to."""
        suspects = self.finding.suspect_locations if self.finding else ()
        own = (r.location for r in (self.shown, *self.results) if r.location)
        return list(dict.fromkeys(suspects or own))

    @property
    def ops(self) -> list[str]:
        return list(dict.fromkeys(r.op for r in self.results if r.op))

    @property
    def modules(self) -> list[str]:
        return list(dict.fromkeys(r.module for r in (self.shown, *self.results) if r.module))


def group_results(results: Iterable[Result]) -> list[Group]:
    """Errors, warnings, then bypasses; blockers, nodes, then the model. Passes are left out."""
    groups: dict[tuple[object, ...], list[Result]] = {}
    for result in (part for each in results for part in messages.each_blocker(each)):
        story = (result.rule_id, result.change, result.suppression)
        if result.verdict == "fail":
            blocker = result.findings if messages.is_blocked(result) else ()
            parties = tuple((f.party, f.translation) for f in result.findings[:1])
            fault = (result.op, result.stage, result.level, parties, blocker)
            groups.setdefault((*story, *fault), []).append(result)
        elif result.verdict == "bypass":
            # Each failed job has its own cause.
            cause = result.message if result.reason == "job-failed" else ""
            groups.setdefault((*story, result.scope, cause), []).append(result)
    ranks = {"error": 0, "warning": 1, "none": 2}

    def rank(first: Result) -> tuple[int, bool, bool]:
        return ranks[first.level], not messages.is_blocked(first), first.scope == "model"

    ordered = sorted(groups.values(), key=lambda members: rank(members[0]))
    return [Group(tuple(members)) for members in ordered]


def echo_of_nodes(run: Run) -> Result | None:
    """The whole model's fail, if it says nothing that failing nodes do not say."""
    model = run.whole_model
    if not (model and model.findings and all(f.explained_by_nodes for f in model.findings)):
        return None
    standing = (mark_of(model), model.change)
    return model if any((mark_of(node), node.change) == standing for node in run.nodes) else None


def faults(run: Run) -> list[Group]:
    """The run's groups, with one for each fault."""
    echo = echo_of_nodes(run)
    return group_results(result for result in run.results if result is not echo)


def fixed_faults(run: Run) -> list[Group]:
    fixed = run.baseline.fixed if run.baseline else ()
    return faults(Run(model=run.model, runtime=run.runtime, results=fixed))


def regressions(run: Run) -> list[Group]:
    """A whole model that is no longer compared is one only if no other explains it."""
    counting = [group for group in faults(run) if run.counts_against(group.shown)]
    causes = [g for g in counting if (g.shown.scope, g.shown.change) != ("model", "lost")]
    return counting if run.sweep else causes or counting


def has_errors(run: Run) -> bool:
    """Whether it is wrong, whatever a baseline says. Known failures do not count."""
    return any(mark_of(result) == "fail" for result in run.results)


def notes(run: Run) -> list[str]:
    """What limits the answer."""
    elsewhere: dict[str, list[str]] = {}
    for result in run.nodes:
        if result.ran_on:
            elsewhere.setdefault(result.ran_on, []).append(str(result.op))
    return [
        *dict.fromkeys(run.caveats),
        *(
            f"{counted(len(ops), 'node')} ran on {place}, not on the device that was asked for:"
            f" {some(list(dict.fromkeys(ops)))}"
            for place, ops in elsewhere.items()
        ),
    ]


def overloads_reached(run: Run) -> tuple[int, int]:
    """In a sweep: how many overloads were compared, of those that have a translation."""
    translated = set(run.sweep.translated if run.sweep else ())
    return len(translated & {r.op for r in run.nodes if r.verdict != "bypass"}), len(translated)


def percent(part: int, whole: int) -> str:
    """Rounded down, so that 100% means all."""
    return f"{part * 1000 // whole / 10 if whole else 0:g}%"


def some(names: Sequence[str], most: int = 3) -> str:
    return ", ".join([*names[:most], *(["..."] if len(names) > most else [])])


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def shortened(text: str, longest: int) -> str:
    return text if len(text) <= longest else text[: longest - 1] + "…"
