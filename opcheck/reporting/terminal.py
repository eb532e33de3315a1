"""The summary that people read in a terminal. Users' text is never parsed as markup."""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from opcheck.reporting.ansi import Line, line, print_lines
from opcheck.reporting.grouping import Group, group_results
from opcheck.reporting.side_by_side import side_by_side
from opcheck.reporting.sweep_table import overload_coverage, sweep_table
from opcheck.results import messages
from opcheck.results.base import Location
from opcheck.results.records import Run

CHANGES = ("new", "lost", "fixed", "unchanged")

_MOST_LISTED = 3
_LABELS = {
    "error": ("FAIL", "bold red"),
    "warning": ("WARNING", "bold yellow"),
    "none": ("BYPASS", "bold cyan"),
}


def print_summary(runs: Sequence[Run], log: Path | None = None, *, stderr: bool = False) -> None:
    lines = [*summary_lines(runs), *([line(f"Log: {log}")] if log else [])]
    print_lines(lines, sys.stderr if stderr else sys.stdout)


def plain_summary(runs: Sequence[Run]) -> str:
    return "\n".join("".join(text for text, _ in each) for each in summary_lines(runs))


def summary_lines(runs: Sequence[Run]) -> Iterator[Line]:
    sweeps = [run for run in runs if run.sweep]
    # Against a baseline, the table would bury what changed.
    if tabled := [run for run in sweeps if not run.baseline]:
        yield from map(line, [*sweep_table(tabled), ""])
    for index, run in enumerate(runs):
        if index:
            yield line("")
        yield from _finding_lines(run)
        yield from _closing_lines(run)
    yield from map(line, side_by_side([run for run in runs if not run.sweep]))
    # Said once, since the runs of a log nearly always share them.
    upgrades = (each for run in runs if run.baseline for each in run.baseline.versions.items())
    for name, (old, new) in dict.fromkeys(upgrades):
        yield line(f"Version changed: {name} {old} -> {new}")
    for entry in dict.fromkeys(entry for run in runs for entry in run.stale_entries):
        yield line(f"Stale entry in the settings, which matched nothing: {entry}", "yellow")


def conclusion(run: Run) -> str:
    """The answer to "is the export right?", or with a baseline "is it worse?"."""
    counted = [result for result in run.results if run.counts_against(result)]
    active = {result.level for result in run.results if not result.suppression}
    match run.status:
        case 0 if run.baseline:
            return "no regression."
        case 0 if "warning" in active:
            return "no error found, but see the warnings."
        case 0 if any(result.suppression for result in run.results):
            return "no fault found but the known ones."
        case 0:
            return "no fault found."
        case 1 if all(result.change == "lost" for result in counted):
            return "coverage was lost."
        case 1 if any(result.level == "error" for result in counted):
            wrong = "some operators export wrongly." if run.sweep else "the export is wrong."
            return "there are new failures." if run.baseline else wrong
        case 1:
            return "there are warnings, and they count."
        case 2:
            return f"bad input. {run.input_error}"
        case 3:
            return "the check is incomplete, because opcheck itself failed."
    if run.unfinished:
        return "the check did not finish."
    return "too little was checked." if run.coverage else "nothing was checked."


def change_counts(run: Run) -> Counter[str]:
    """Of the fails that are not known ones, and of lost coverage."""
    fails = (r for r in run.results if r.verdict == "fail" and not r.suppression)
    counts = Counter(result.change for result in fails if result.change)
    counts["lost"] = sum(result.change == "lost" for result in run.results)
    counts["fixed"] = len(run.baseline.fixed) if run.baseline else 0
    return counts


def coverage_sentence(run: Run) -> str:
    counts = run.node_counts
    model = run.whole_model
    if model is None or not model.compared_on:
        whole = "was not compared"
    else:
        whole = "was compared and " + ("matches" if model.verdict == "pass" else "fails")
    # Rounded down, so that 100% means every node.
    coverage = int(run.coverage * 1000) / 10 if counts else 0
    return (
        f"{counts.total()} nodes: {counts['pass']} pass, {counts['bypass']} bypass,"
        f" {counts['fail']} fail; coverage {coverage:g}%."
    ) + ("" if run.sweep else f" The whole model {whole}.")


def _finding_lines(run: Run) -> Iterator[Line]:
    """With a baseline: only what changed, and what keeps the run from being checked."""
    shown = (r for r in run.results if r.change != "unchanged" or r.reason == "job-failed")
    if run.sweep and not run.baseline:
        shown = (r for r in run.results if r.reason == "job-failed")
    groups = group_results(shown)
    for group in groups:
        if not group.first.suppression:
            yield from _group_lines(group, run.root)
            yield line("")
    for group in groups:
        if group.first.suppression:
            yield _heading(group, "KNOWN", "bold") + line(f"  {group.first.suppression}")
    for group in group_results(run.baseline.fixed if run.baseline else ()):
        findings = group.first.findings
        was = f"  Before, it {messages.headline(findings[0])}" if findings else ""
        yield _heading(group, "FIXED", "bold green") + line(was)


def _closing_lines(run: Run) -> Iterator[Line]:
    for error, count in Counter(run.errors).most_common(_MOST_LISTED):
        yield line(f"opcheck error: {error}" + (f" ({count} times)" if count > 1 else ""))
    colour = {0: "green", 1: "red"}.get(run.status, "yellow")
    yield line(f"{run.model} on {run.runtime}: {conclusion(run)}", f"bold {colour}")
    yield line(coverage_sentence(run))
    if run.sweep:
        yield line(overload_coverage(run))
    if run.baseline:
        counts = change_counts(run)
        yield line(f"Against the baseline: {', '.join(f'{counts[c]} {c}' for c in CHANGES)}.")


def _heading(group: Group, label: str, style: str) -> Line:
    first = group.first
    title = _some([result.sample for result in group.results if result.sample]) or "whole model"
    if first.scope == "node":
        names = [str(result.node) for result in group.results]
        count = f"{len(names)} nodes" if len(names) > 1 else "node"
        called = f", from {first.called}" if first.called and len(group.ops) == 1 else ""
        title = f"{_some(group.ops)}{called} ({count}: {_some(names)})"
    return line(label, style) + line(f" {title}", "bold") + line(f"  {first.rule_id}", "dim")


def _group_lines(group: Group, root: str) -> Iterator[Line]:
    first = group.first
    label, style = _LABELS[first.level]
    if first.change == "lost":
        label, style = "LOST COVERAGE", "bold red"
    yield _heading(group, f"NEW {label}" if first.change == "new" else label, style)

    suspects = first.findings[0].suspect_locations if first.findings else ()
    locations = list(dict.fromkeys(suspects)) or group.locations
    for location in locations[:_MOST_LISTED]:
        yield line(f"  {_place(location, root)}", "blue")
        if location.code:
            yield line(f"      {location.code}")
    if len(locations) > _MOST_LISTED:
        yield line(f"  and {len(locations) - _MOST_LISTED} more lines, in the log", "dim")

    if not first.findings:
        yield line(f"  {first.message.partition(' was not compared. ')[2] or first.message}")
        return
    gravest, *others = first.findings
    yield line(f"  It {messages.headline(gravest)}")
    for detail in messages.details(gravest):
        yield line(f"  {detail}")
    for finding in others[:_MOST_LISTED]:
        if finding.probe != "materialized" or finding.rule_id != gravest.rule_id:
            yield line(f"  It also {messages.headline(finding)}", "dim")


def _place(location: Location, root: str) -> str:
    path = Path(location.path)
    shown = path.relative_to(root) if root and path.is_relative_to(root) else path
    return f"{shown}:{location.line}" + (f" in {location.function}" if location.function else "")


def _some(names: Sequence[str]) -> str:
    return ", ".join([*names[:_MOST_LISTED], *(["..."] if len(names) > _MOST_LISTED else [])])
