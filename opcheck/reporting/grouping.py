"""Results that tell the same story, gathered so that a real model's list stays short."""

from collections.abc import Iterable
from dataclasses import dataclass

from opcheck.results.base import Location
from opcheck.results.records import Result


@dataclass(frozen=True)
class Group:
    results: tuple[Result, ...]

    @property
    def first(self) -> Result:
        return self.results[0]

    @property
    def locations(self) -> list[Location]:
        return list(dict.fromkeys(r.location for r in self.results if r.location))

    @property
    def ops(self) -> list[str]:
        return list(dict.fromkeys(r.op for r in self.results if r.op))


def group_results(results: Iterable[Result]) -> list[Group]:
    """Errors, then warnings, then bypasses; nodes before the model. Passes are left out."""
    groups: dict[tuple[object, ...], list[Result]] = {}
    for result in results:
        story = (result.rule_id, result.change, result.suppression)
        if result.verdict == "fail":
            groups.setdefault((*story, result.op, result.stage, result.level), []).append(result)
        elif result.verdict == "bypass":
            # Each failed job has its own cause.
            cause = result.message if result.reason == "job-failed" else ""
            groups.setdefault((*story, result.scope, cause), []).append(result)
    ranks = {"error": 0, "warning": 1, "none": 2}
    ordered = sorted(groups.values(), key=lambda g: (ranks[g[0].level], g[0].scope == "model"))
    return [Group(tuple(members)) for members in ordered]
