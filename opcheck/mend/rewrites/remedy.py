"""Rewritten source as a remedy of the loop."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from opcheck.exporter.private import pytree
from opcheck.exporter.steps import without_strict_capture
from opcheck.fx.source import location_of_error
from opcheck.locate.failure import Failure
from opcheck.mend.build import Build, Refusal
from opcheck.mend.builder import Blocked
from opcheck.mend.formulated_calls import with_formulated
from opcheck.mend.rewrites import diffs, search
from opcheck.mend.rewrites.exportable import branching
from opcheck.mend.rewrites.sites import Stop
from opcheck.mend.rewrites.sources import swapped_in
from opcheck.mend.trial import Trial
from opcheck.support import debug
from opcheck.support.errors import root_cause

_MEANS = "rewritten so that its branches, loops and numbers stay in the graph"


def rewritten_source(failure: Failure, trial: Trial) -> Iterator[Build | Refusal]:
    export, plan = trial.export, trial.build.plan
    if failure.op or not export or not export.builder.subject.is_module or plan.strict:
        return
    if failure.finding.stage != "capture" and not export.blocked:
        return
    swaps = [each for each in plan.while_capturing if getattr(each, "func", None) is swapped_in]
    others = tuple(each for each in plan.while_capturing if each not in swaps)
    # Names differ from one capture to the next.
    plan = replace(plan, while_capturing=others, kept=frozenset(), folded=frozenset())
    start = {each.key: each for swap in swaps for each in swap.args[0]}  # type: ignore[attr-defined]
    build = replace(trial.build, plan=plan)
    tried = [(plan, start)]
    for is_harmful in _choices_of_guards(trial):
        build, found = _search(trial, build, start, is_harmful)
        if (build.plan, found.sources) in tried:
            continue
        tried.append((build.plan, found.sources))
        # What is raised outside the model's code is for another remedy.
        if found.error and found.is_in_the_model:
            shown = (each.snippet for each in diffs.changes_of(list(found.sources.values()), {}))
            debug.note_error("\n".join(["after these rewrites:", *shown]), found.error)
            line = location_of_error(found.error)
            where = f" in {line.function}" if line else ""
            yield Refusal(_MEANS, f"then capture raises{where} {root_cause(found.error)}")
        else:
            yield _rewritten(trial, build, found.sources) if found.sources else build


def _choices_of_guards(trial: Trial) -> Iterator[Callable[[Stop], bool]]:
    """First those that are known to do harm, since a library asks about sizes all the time."""
    assert trial.export
    declared = trial.export.builder.subject.declared_dims
    inputs = (getattr(each.case, "inputs", ()) for each in trial.failures if not each.op)
    failing = [
        {
            (leaf, axis): size
            for leaf, value in enumerate(leaves)
            for axis, size in enumerate(getattr(value, "shape", ()))
        }
        for leaves in inputs
    ]

    def is_harmful(stop: Stop) -> bool:
        assert stop.guard
        axis = stop.guard.frozen_axis
        is_frozen = axis is not None and axis in declared and declared[axis].required
        return is_frozen or not all(map(stop.guard.holds, failing))

    yield is_harmful
    if declared:
        yield lambda stop: True


def _search(
    trial: Trial, build: Build, start: search.Sources, is_harmful: Callable[[Stop], bool]
) -> tuple[Build, search.Rewritten]:
    """The build gains a formulation for each of torch's functions that freezes a size."""
    assert trial.export
    builder, tools, blocked = trial.export.builder, trial.tools, trial.export.blocked
    subject = builder.subject

    def replaces(name: str) -> bool:
        nonlocal build
        build = (formulated := with_formulated(build, name)) or build
        return bool(formulated)

    def capture() -> Any:
        exporter = builder.exporter(build.plan)
        with without_strict_capture(), tools.modes.entered():
            captured = exporter.capture(subject.model, subject.args)
        return exporter.decompose(captured) if blocked and blocked.stage != "capture" else None

    step = functools.partial(tools.step, "Rewriting the model's source")
    leaves = pytree.tree_leaves(subject.arguments)
    found = search.rewritten(capture, leaves, start, is_harmful, step, replaces)
    return build, found


def _rewritten(trial: Trial, build: Build, sources: search.Sources) -> Build:
    assert trial.export
    swap = functools.partial(swapped_in, tuple(sources.values()))
    plan = build.plan.captured_with(swap)
    branching.assumptions.clear()
    try:
        with without_strict_capture():
            trial.export.builder.captured(plan)
    except Blocked:  # The check will meet it again, and the loop goes on from there.
        branching.assumptions.clear()
    others = (change for change in build.changes if not change.edits)
    changes = (*others, *diffs.changes_of(list(sources.values()), branching.assumptions))
    return replace(build, plan=plan, changes=changes, means=_MEANS, cure="")
