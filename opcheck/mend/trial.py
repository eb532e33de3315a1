"""A build that was checked, and the protocol of the remedies that read it."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from opcheck.checks.file.pipeline import Examination
from opcheck.checks.file.sides import Sides
from opcheck.checks.pipeline import Checked
from opcheck.judge.outcome import Differs
from opcheck.locate.blockers import Blocker
from opcheck.locate.failure import Failure
from opcheck.mend.build import Build, Refusal
from opcheck.mend.builder import Blocked, Builder
from opcheck.mend.parts import Parts
from opcheck.mend.tools import Tools
from opcheck.onnx_graph.file import OnnxFile
from opcheck.report import Report
from opcheck.results import rules
from opcheck.results.mending import Change


@dataclass(frozen=True)
class Shipped:
    """What is left of the comparison of a file that somebody else made."""

    sides: Sides
    file: OnnxFile
    examination: Examination
    parts: Parts


@dataclass(frozen=True)
class Export:
    """What is left of an export with ``dynamo=True``."""

    builder: Builder
    checked: Checked
    blocked: Blocked | None = None
    """If capture or decomposition raised. Then there are no nodes and no file."""


@dataclass(eq=False)
class Trial:
    """Remedies read it, and never change it."""

    build: Build
    tools: Tools
    report: Report
    failures: Sequence[Failure]
    """Those worth mending: of nodes first, and none that failing nodes explain."""
    file: Path | None = None
    export: Export | None = None
    shipped: Shipped | None = None
    blockers: Callable[[], Sequence[Blocker]] = tuple
    """All that stops the subject's plain export. The first call is slow."""
    node_changes: Sequence[Change] = ()
    seconds: float | None = None
    """Of one run on the example."""

    @property
    def changes(self) -> tuple[Change, ...]:
        return (*self.node_changes, *self.build.changes)

    @property
    def was_compared(self) -> bool:
        return any(run.whole_model and run.whole_model.compared_on for run in self.report.runs)

    @property
    def is_right(self) -> bool:
        return self.report.ok and self.was_compared

    def with_file(self, done: str, file: Path, snippet: str = "") -> Build:
        """For a remedy that has edited this trial's file. ``tools.save`` writes one."""
        edited = dataclasses.replace(self.build, changes=self.changes, file=file)
        return edited.changed(done, snippet)


Remedy = Callable[[Failure, Trial], Iterable[Build | Refusal]]
"""Yields builds that may be rid of the failure, best first. Nothing, if it does not apply."""


def worst(trials: Iterable[Trial]) -> Trial:
    """Of one build on several runtimes. Nodes come first, while the build can still be exported."""

    def rank(trial: Trial) -> tuple[bool, ...]:
        levels = {each.finding.level for each in trial.failures if each.op}
        return trial.is_right, "error" not in levels, not levels, not trial.failures

    return min(trials, key=rank)


def failures_in(report: Report) -> Iterator[Failure]:
    """Of a check that leaves only its report. They cannot be replayed."""
    for result in sorted(report.results, key=lambda r: (r.level != "error", r.scope == "model")):
        for finding in result.findings:
            if result.scope == "node":
                place = tuple(filter(None, [result.location]))
                finding = replace(finding, suspects=result.onnx_nodes, suspect_locations=place)
            if not finding.explained_by_nodes:
                difference = Differs(rules.RULES[finding.rule_id], finding.symptom)
                yield Failure(finding, difference, op=result.op)
