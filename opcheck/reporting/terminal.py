"""The summary that people read in a terminal."""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from opcheck.reporting import agreement, headlines, outcomes, steps, summary, tables
from opcheck.reporting.ansi import Line, line, print_lines
from opcheck.reporting.summary import Group, counted, some
from opcheck.results import messages
from opcheck.results.agreement import Agreement
from opcheck.results.base import Location
from opcheck.results.mending import Mending
from opcheck.results.precision import PrecisionLoss
from opcheck.results.records import Run
from opcheck.support.paths import inside

_MOST_LISTED = 3
_MOST_ANSWERS = 5
_MOST_LINES_OF_A_FAIL = 24
_LABELS = {
    "error": ("FAIL", "bold red"),
    "warning": ("WARNING", "bold yellow"),
    "none": ("BYPASS", "bold cyan"),
}
_BLANK = line("")


def print_summary(runs: Sequence[Run], log: Path | None = None, *, stderr: bool = False) -> None:
    lines = [*_lines(runs), *([line(f"Log: {log}")] if log else [])]
    print_lines(lines, sys.stderr if stderr else sys.stdout)


def plain_summary(runs: Sequence[Run]) -> str:
    return "\n".join("".join(text for text, _ in each) for each in _lines(runs))


def _lines(runs: Sequence[Run]) -> Iterator[Line]:
    # Against a baseline, the table would bury what changed.
    if tabled := [run for run in runs if run.sweep and not run.baseline]:
        yield from map(line, [*tables.sweep_table(tabled), ""])
    for index, run in enumerate(runs):
        if index:
            yield _BLANK
        if run.mending and not run.sweep:
            yield from _mended_lines(run.mending, run.root)
        yield from _finding_lines(run)
        if run.agreement and run.agreement.answers:
            yield from _worst_lines(run.agreement)
        if run.precision:
            yield from _precision_lines(run.precision, run)
        yield from _closing_lines(run)
    yield from map(line, tables.side_by_side([run for run in runs if not run.sweep]))
    if len(runs) > 1:
        yield _BLANK
        yield line(f"{headlines.subject(runs)}: {headlines.headline(runs)}.", "bold")
    if verdict := headlines.shipping(runs):
        yield line(verdict, "bold")
    # Said once, since the runs of a log nearly always share them.
    upgrades = (each for run in runs if run.baseline for each in run.baseline.versions.items())
    for name, (old, new) in dict.fromkeys(upgrades):
        yield line(f"Version changed: {name} {old} -> {new}")
    for entry in dict.fromkeys(entry for run in runs for entry in run.stale_entries):
        yield line(f"Stale entry in the settings, which matched nothing: {entry}", "yellow")
    for command in dict.fromkeys(run.fix_command for run in runs if run.status == 1):
        if command:
            yield line("To mend it, try: ") + line(command, "bold")


def _finding_lines(run: Run) -> Iterator[Line]:
    """With a baseline: only what changed, and what keeps the run from being checked."""
    shown = (r for r in run.results if r.change != "unchanged" or r.reason == "job-failed")
    if run.sweep and not run.baseline:
        shown = (r for r in run.results if r.reason == "job-failed")
    groups, echo = summary.group_results(shown), summary.echo_of_nodes(run)
    for group in groups:
        if not group.shown.suppression:
            yield from _echo_lines(group) if group.shown is echo else _group_lines(group, run)
            yield _BLANK
    for group in groups:
        if group.shown.suppression:
            yield _heading(group, "KNOWN", "bold") + line(f"  {group.shown.suppression}")
    for group in summary.fixed_faults(run):
        was = f"  Before, it {messages.headline(group.finding)}" if group.finding else ""
        yield _heading(group, "FIXED", "bold green") + line(was)


def _closing_lines(run: Run) -> Iterator[Line]:
    for error, count in Counter(run.errors).most_common(_MOST_LISTED):
        yield line(f"opcheck error: {error}" + (f" ({count} times)" if count > 1 else ""))
    colour = {0: "green", 1: "red"}.get(run.status, "yellow")
    if not run.status and summary.has_errors(run):
        colour = "yellow"
    whose = f"{headlines.name_of(run)} on {run.runtime}"
    yield line(f"{whose}: {headlines.conclusion(run)}", f"bold {colour}")
    if found := run.agreement:
        yield line(f"Agreement: {agreement.figure(found)}.", "bold")
        yield line(agreement.details(found))
    if run.steps:
        yield line(steps.answer(run.steps), "bold")
        yield from map(line, steps.details(run.steps))
    yield line(headlines.coverage_sentence(run))
    for note in summary.notes(run):
        yield line(f"Note: {note}", "yellow")
    if run.sweep:
        yield line(tables.overload_coverage(run))
        if mended := sum(bool(result.mended) for result in run.nodes):
            yield line(f"{counted(mended, 'node')} of the passes had to be mended.")
    elif run.mending:
        yield line(" ".join([outcomes.fate(run.mending, run), *outcomes.price(run.mending)]))
    elif run.file:
        yield line(f"File: {run.file}")
    if run.baseline:
        counts = headlines.fault_counts(run)
        faults = ", ".join(f"{counts[change]} {change}" for change in summary.CHANGES)
        regressions = counted(headlines.regression_count([run]), "regression")
        yield line(f"Against the baseline: {regressions}. Faults: {faults}.")


def _heading(group: Group, label: str, style: str) -> Line:
    shown = group.shown
    title = some([result.sample for result in group.results if result.sample]) or "whole model"
    if shown.scope == "node":
        names = [str(result.node) for result in group.results]
        count = f"{len(names)} nodes" if len(names) > 1 else "node"
        called = f", from {shown.called}" if shown.called and len(group.ops) == 1 else ""
        title = f"{some(group.ops)}{called} ({count}: {some(names)})"
    return line(label, style) + line(f" {title}", "bold") + line(f"  {shown.rule_id}", "dim")


def _echo_lines(group: Group) -> Iterator[Line]:
    found = group.shown.findings[0]
    yield line(f"Because of the nodes above, the whole model {messages.headline(found)}")
    more = [messages.describe_sizes(found), found.advice, *messages.cures(found)]
    yield from (line(f"  {text}") for text in more if text)


def _group_lines(group: Group, run: Run) -> Iterator[Line]:
    shown = group.shown
    label, style = _LABELS[shown.level]
    if shown.change == "lost":
        label, style = "LOST COVERAGE", "bold red"
    yield _heading(group, f"NEW {label}" if shown.change == "new" else label, style)
    yield from _place_lines(group.locations, run.root)
    if not shown.findings:
        yield line(f"  {messages.why_bypassed(shown)}")
        return
    opening = f"Node {shown.node}" if len(group.results) > 1 and shown.node else "It"
    for text in list(messages.account(shown, opening, run.runtime))[:_MOST_LINES_OF_A_FAIL]:
        yield line(f"  {text}")
    if group.modules:
        yield line(f"  Module: {some(group.modules)}")
    if set(shown.onnx_nodes) - {shown.node}:
        yield line(f"  ONNX nodes: {some(shown.onnx_nodes, 6)}")


def _place_lines(locations: Sequence[Location], root: str) -> Iterator[Line]:
    for location in locations[:_MOST_LISTED]:
        yield line(f"  {_place(location, root)}", "blue")
        if location.code:
            yield line(f"      {location.code}")
    if len(locations) > _MOST_LISTED:
        yield line(f"  and {len(locations) - _MOST_LISTED} more lines, in the log", "dim")


def _mended_lines(mending: Mending, root: str) -> Iterator[Line]:
    for change in mending.changes:
        nodes = change.nodes and f" ({counted(len(change.nodes), 'node')}: {some(change.nodes)})"
        yield line("MENDED", "bold green") + line(f" {change.op}{nodes or ''}", "bold")
        yield from _place_lines([change.location] if change.location else [], root)
        yield line(f"  {messages.sentence(change.done)} {outcomes.cost(change)}".rstrip())
        if change.module:
            yield line(f"  Module: {change.module}")
        if change.snippet:
            yield line("  The same without opcheck:")
            yield from (line(f"      {text}", "dim") for text in change.snippet.splitlines())
        yield _BLANK
    for attempt in mending.unmended:
        yield line("NOT MENDED", "bold red") + line(f" {attempt.op}", "bold")
        yield from _place_lines([attempt.location] if attempt.location else [], root)
        yield from (line(f"  {text}") for text in outcomes.refusals(attempt))
        yield _BLANK


def _worst_lines(found: Agreement) -> Iterator[Line]:
    rows = [agreement.HEADINGS, *map(agreement.row, found.answers[:_MOST_ANSWERS])]
    heading, *rest = tables.aligned(rows)
    yield line(heading, "bold")
    yield from map(line, rest)
    if found.replay_command:
        yield line(f"To replay them: {found.replay_command}")
    elif found.reproduction:
        yield line(f"To replay them, give as the inputs {found.reproduction}, beside the log.")
    yield _BLANK


def _precision_lines(loss: PrecisionLoss, run: Run) -> Iterator[Line]:
    where = " on your inputs" if run.agreement else ""
    heading = f" Signal over noise{where}, by output:" if loss.outputs else ""
    yield line(f"The file uses {loss.kind}.{heading}", "bold")
    # A decoder has dozens of caches.
    first, rest = loss.outputs[:1], sorted(loss.outputs[1:], key=lambda each: float(each.snr_db))
    shown = [each for each in loss.outputs if each in (*first, *rest[:_MOST_ANSWERS])]
    rows = [[f"  {output.name}", outcomes.output_noise(output)] for output in shown]
    yield from map(line, tables.aligned(rows))
    if more := len(loss.outputs) - len(shown):
        yield line(f"  and {more} more, with less noise")
    if layers := outcomes.costliest(loss):
        yield line("The costliest layers, with the ratio if only that one were narrow:", "bold")
        rows = [
            [
                f"  {layer.module or some(layer.onnx_nodes)}",
                f"{outcomes.decibels(layer.snr_db)} {layer.cause}",
                _place(layer.location, run.root) if layer.location else "",
            ]
            for layer in layers
        ]
        yield from map(line, tables.aligned(rows))
    if loss.exclusion:
        exclusion = outcomes.exclusion(loss)
        if not any(exclusion in each.advice for r in run.results for each in r.findings):
            yield line(f"To keep enough layers wide, convert with {exclusion}")
        yield from map(line, filter(None, [outcomes.promise(loss.exclusion)]))
    yield _BLANK


def _place(location: Location, root: str) -> str:
    path = inside(location.path, root) or location.path
    return f"{path}:{location.line}" + (f" in {location.function}" if location.function else "")
