"""The summary that people read in a terminal. Users' text is never parsed as markup."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.console import Console
from rich.text import Text

from opcheck import messages
from opcheck.reporting.grouping import Group, group_results
from opcheck.reporting.side_by_side import side_by_side
from opcheck.results import Location, Run

_MOST_LISTED = 3
_LABELS = {
    "error": ("FAIL", "bold red"),
    "warning": ("WARNING", "bold yellow"),
    "none": ("BYPASS", "bold cyan"),
}
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f]")


def print_summary(runs: Sequence[Run], log: Path | None = None, *, stderr: bool = False) -> None:
    console = Console(stderr=stderr, soft_wrap=True)
    for line in summary_lines(runs):
        console.print(line)
    if log is not None:
        console.print(_line(f"Log: {log}"))


def plain_summary(runs: Sequence[Run]) -> str:
    return "\n".join(line.plain for line in summary_lines(runs))


def summary_lines(runs: Sequence[Run]) -> Iterator[Text]:
    for run in runs:
        for group in group_results(run.results):
            yield from _group_lines(group, run.root)
            yield Text()
        for error, count in Counter(run.errors).most_common(_MOST_LISTED):
            yield _line(f"opcheck error: {error}" + (f" ({count} times)" if count > 1 else ""))
        colour = {0: "green", 1: "red"}.get(run.status, "yellow")
        yield _line(f"{run.model} on {run.runtime}: {conclusion(run)}", f"bold {colour}")
        yield _line(coverage_sentence(run))
    yield from map(_line, side_by_side(runs))


def conclusion(run: Run) -> str:
    """The answer to "is the export right?", to follow the model's name."""
    warnings = any(result.level == "warning" for result in run.results)
    errors = any(result.level == "error" for result in run.results)
    match run.status:
        case 0:
            return "no error found, but see the warnings." if warnings else "no fault found."
        case 1:
            return "the export is wrong." if errors else "there are warnings, and they count."
        case 2:
            return f"bad input. {run.input_error}"
        case 3:
            return "the check is incomplete, because opcheck itself failed."
    return "too little was checked." if run.coverage else "nothing was checked."


def coverage_sentence(run: Run) -> str:
    counts = Counter(result.verdict for result in run.nodes)
    model = run.whole_model
    if model is None or not model.compared_on:
        whole = "was not compared"
    else:
        whole = "was compared and " + ("matches" if model.verdict == "pass" else "fails")
    # Rounded down, so that 100% means every node.
    coverage = int(run.coverage * 1000) / 10 if run.nodes else 0
    return (
        f"{len(run.nodes)} nodes: {counts['pass']} pass, {counts['bypass']} bypass,"
        f" {counts['fail']} fail; coverage {coverage:g}%. The whole model {whole}."
    )


def _group_lines(group: Group, root: str) -> Iterator[Text]:
    first = group.first
    label, style = _LABELS[first.level]
    title = "whole model"
    if first.scope == "node":
        names = [str(result.node) for result in group.results]
        count = f"{len(names)} nodes" if len(names) > 1 else "node"
        called = f", from {first.called}" if first.called and len(group.ops) == 1 else ""
        title = f"{_some(group.ops)}{called} ({count}: {_some(names)})"
    yield Text.assemble((label, style), " ", _line(title, "bold"), (f"  {first.rule_id}", "dim"))

    suspects = first.findings[0].suspect_locations if first.findings else ()
    locations = list(dict.fromkeys(suspects)) or group.locations
    for location in locations[:_MOST_LISTED]:
        yield _line(f"  {_place(location, root)}", "blue")
        if location.code:
            yield _line(f"      {location.code}")
    if len(locations) > _MOST_LISTED:
        yield _line(f"  and {len(locations) - _MOST_LISTED} more lines, in the log", "dim")

    if not first.findings:
        yield _line(f"  {first.message.partition(' was not compared. ')[2] or first.message}")
        return
    gravest, *others = first.findings
    yield _line(f"  It {messages.headline(gravest)}")
    for detail in messages.details(gravest):
        yield _line(f"  {detail}")
    for finding in others[:_MOST_LISTED]:
        if finding.probe != "materialized" or finding.rule_id != gravest.rule_id:
            yield _line(f"  It also {messages.headline(finding)}", "dim")


def _place(location: Location, root: str) -> str:
    path = Path(location.path)
    shown = path.relative_to(root) if root and path.is_relative_to(root) else path
    return f"{shown}:{location.line}" + (f" in {location.function}" if location.function else "")


def _some(names: Sequence[str]) -> str:
    return ", ".join([*names[:_MOST_LISTED], *(["..."] if len(names) > _MOST_LISTED else [])])


def _line(text: str, style: str = "") -> Text:
    return Text(_CONTROL_CHARACTERS.sub(" ", text), style)
