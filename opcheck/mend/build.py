"""What a remedy proposes: a way to make the file, or the file itself."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from opcheck.mend.changes import WHOLE_MODEL, sentence_case
from opcheck.mend.plan import Context, Plan
from opcheck.models.subject import Subject
from opcheck.results.mending import Change, Point


class Refused(Exception):
    """Why a build cannot be made. Its text completes "since"."""


@dataclass(frozen=True)
class Refusal:
    """What a remedy yields for a means that it tried by itself, in vain."""

    means: str
    why: str


@dataclass(frozen=True, eq=False)
class Build:
    """An export of the subject under a plan, unless it has a file."""

    subject: Subject | None = None
    """The reference, its example and the export's settings. None for a shipped file."""
    plan: Plan = field(default_factory=Plan)
    file: Path | None = None
    inputs: tuple[Any, ...] = ()
    """The subject's further input sets, as in ``Options.inputs``."""
    contexts: tuple[Context, ...] = ()
    """In force during the export and its check, so the reference sees them too."""
    edits: tuple[Callable[[ir.Model], None], ...] = ()
    """Of the exported file, once that is right. It is then compared with the user's own model."""
    changes: tuple[Change, ...] = ()
    """So far. Those of single nodes follow from the plan."""
    grafted: Mapping[str, str] = field(default_factory=dict)
    """In a shipped file: what was done, by the name of each node that was put in."""
    point: Point | None = None
    """Where the search for an agreement has measured this file."""
    means: str = ""
    """The last step, which completes "It was ..."."""
    cure: str = ""
    """The last step as the user would take it, where ``check`` may offer it."""

    @property
    def is_traced(self) -> bool:
        """Whether it is an export with ``dynamo=False``."""
        if self.file or not (self.subject and self.subject.is_module):
            return False
        return not self.subject.exporter.settings.get("dynamo", True)

    def changed(self, done: str, snippet: str = "", **fields: Any) -> "Build":
        """With other fields. The loop adds the failure's line and the cost to the change."""
        change = Change(op=WHOLE_MODEL, done=sentence_case(done), snippet=snippet)
        own: dict[str, Any] = {"means": done, "cure": "", "changes": (*self.changes, change)}
        return replace(self, **own | fields)

    def planned(self, done: str, snippet: str = "", **fields: Any) -> "Build":
        """With other fields of the plan."""
        return self.changed(done, snippet, plan=replace(self.plan, **fields))
