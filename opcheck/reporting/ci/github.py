"""The form of a log that GitHub code scanning takes.

GitHub ignores kinds and suppressions, needs a file of the repository for every result, and takes
20 runs at most. So this is one run, of active fails alone.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import sarif_om as om
from msgspec.structs import replace

from opcheck.reporting.ansi import encodable
from opcheck.reporting.sarif import objects
from opcheck.reporting.summary import echo_of_nodes
from opcheck.results import messages
from opcheck.results.base import Location
from opcheck.results.identity import fault_of, fingerprints, operator_of, place_of
from opcheck.results.messages import plain
from opcheck.results.records import Result, Run
from opcheck.support import paths

# GitHub keeps 5,000 results, and takes 10 MB.
_MOST_ALERTS = 5000
_LONGEST_MESSAGE = 1000


@dataclass
class _Alert:
    """The nodes that fail alike on one line."""

    run: Run
    location: Location
    results: list[Result] = field(default_factory=list)

    def identity(self) -> tuple[str | None, ...]:
        first = self.results[0]
        where = (self.location.path, operator_of(first), place_of(first, self.location).code)
        return self.run.model, self.run.runtime, *fault_of(first), *where


def encode(runs: Sequence[Run], folder: Path) -> bytes:
    """The repository is the one that holds the folder."""
    alerts = [alert for run in runs for alert in _alerts(run, _Repository(folder))]
    alerts.sort(key=lambda alert: alert.results[0].level != "error")
    notes = [
        f"{run.model} on {run.runtime} was not checked in full."
        for run in runs
        if run.unfinished or run.errors or run.input_error
    ]
    if len(alerts) > _MOST_ALERTS:
        notes.append(f"{len(alerts) - _MOST_ALERTS} more alerts are only in the full log.")
        del alerts[_MOST_ALERTS:]
    hashes = fingerprints(alert.identity() for alert in alerts)
    invocation = om.Invocation(
        # GitHub rejects the whole upload of a run that did not succeed.
        execution_successful=True,
        tool_execution_notifications=objects.notifications(map(encodable, notes), "warning"),
    )
    run = om.Run(
        tool=objects.tool(alert.results[0] for alert in alerts),
        invocations=[invocation],
        results=list(map(_result, alerts, hashes)),
    )
    return objects.encode_log([run])


class _Repository:
    """The checkout whose files alerts may point to."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._top = next((p for p in (folder, *folder.parents) if (p / ".git").exists()), folder)

    def first_inside(self, places: Iterable[Location | None], root: str) -> Location | None:
        for place in filter(None, places):
            path = self._folder / place.path
            # The log may come from a checkout in another folder, or on another machine.
            relative = paths.inside(place.path, root)
            is_here = paths.inside(root, str(self._top)) or paths.inside(place.path, str(self._top))
            if relative and not is_here:
                path = self._folder / relative
            installed = {"site-packages", "dist-packages"} & set(path.parts)
            if path.is_relative_to(self._top) and not installed and path.is_file():
                return replace(place, path=path.relative_to(self._top).as_posix())
        return None

    def anchor(self) -> Location:
        """For a fail that has no line in the repository, as in a sweep."""
        names = sorted(file.name for file in self._top.iterdir() if file.is_file())
        usual = [name for name in ("pyproject.toml", "README.md") if name in names]
        return Location([*usual, *names, "pyproject.toml"][0], 1)


def _alerts(run: Run, repository: _Repository) -> Iterator[_Alert]:
    echo = echo_of_nodes(run)
    active = [r for r in run.results if r.verdict == "fail" and not r.suppression and r is not echo]
    active = [messages.worded(part) for each in active for part in messages.each_blocker(each)]
    anywhere = (each for result in active for each in (result.location, *result.stack))
    fallback = repository.first_inside(anywhere, run.root) or repository.anchor()
    alerts: dict[object, _Alert] = {}
    for result in active:
        location = repository.first_inside([result.location, *result.stack], run.root) or fallback
        key = (fault_of(result), operator_of(result), location.path, location.line)
        alerts.setdefault(key, _Alert(run, location)).results.append(result)
    yield from alerts.values()


def _result(alert: _Alert, line_hash: str) -> om.Result:
    first, count = alert.results[0], len(alert.results)
    nodes = f", {count} nodes" if count > 1 else ""
    text = f"{alert.run.model} on {alert.run.runtime}{nodes}: {first.message}"
    place = om.PhysicalLocation(
        artifact_location=om.ArtifactLocation(uri=paths.to_uri(alert.location.path)),
        region=om.Region(start_line=alert.location.line),
    )
    return om.Result(
        rule_id=first.rule_id,
        kind="fail",
        level=first.level,
        message=objects.message(plain(encodable(text[:_LONGEST_MESSAGE]))),
        locations=[om.Location(physical_location=place)],
        # Left to the upload, every alert on a line would get the same one.
        partial_fingerprints={"primaryLocationLineHash": line_hash},
    )
