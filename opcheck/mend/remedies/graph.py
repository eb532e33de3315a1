"""For a graph that is wrong before it is translated, or that cannot be made at all."""

import contextlib
import functools
import itertools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from unittest import mock

import torch

from opcheck.exporter import kept_calls
from opcheck.exporter.private import dynamo
from opcheck.exporter.steps import without_strict_capture
from opcheck.fx import tensors
from opcheck.fx.call import fits
from opcheck.fx.graph import Site
from opcheck.fx.program import Program
from opcheck.isolation.forking import isolated
from opcheck.judge.outcome import Match
from opcheck.locate.failure import Failure
from opcheck.mend.build import Build, Refusal
from opcheck.mend.builder import Blocked, Builder
from opcheck.mend.changes import KEPT
from opcheck.mend.fewest import fewest
from opcheck.mend.formulations import formulations_for
from opcheck.mend.formulations.comparisons import COMPARISONS
from opcheck.mend.plan import Plan
from opcheck.mend.remedies.nodes import node_search
from opcheck.mend.tools import Tools
from opcheck.mend.trial import Trial
from opcheck.models.by_module import run_eagerly
from opcheck.models.candidates import EagerCandidate
from opcheck.models.subject import Subject
from opcheck.results.cures import STRICT
from opcheck.support.errors import root_cause

_QUESTIONS = (
    (torch.onnx, "is_in_onnx_export"),
    (torch.compiler, "is_exporting"),
    (torch.compiler, "is_compiling"),
    (dynamo(), "is_compiling"),
)
_DENIALS = {
    1: "captured with torch.onnx.is_in_onnx_export() false, as in a normal run",
    len(_QUESTIONS): "captured without telling the model that it is being exported or compiled",
}
_TORCH = os.path.dirname(torch.__file__) + os.sep


def another_capture(failure: Failure, trial: Trial) -> Iterator[Build | Refusal]:
    if not is_of_capture(failure, trial):
        return
    assert trial.export
    build = trial.build
    leaves = [leaf for leaf in trial.export.builder.example() or () if hasattr(leaf, "shape")]
    if not build.plan.separates_inputs and len(set(map(id, leaves))) < len(leaves):
        done = "captured with a tensor of its own for each input"
        yield if_captured(build.planned(done, separates_inputs=True), failure, trial)
    subject = trial.export.builder.subject
    asked = trial.tools.once(_asked_by, lambda: isolated(lambda: _asked_by(subject)))
    for earlier, count in itertools.pairwise([0, *_DENIALS]):
        if asked.intersection(range(earlier, count)):
            denials = (*build.plan.while_capturing, functools.partial(_denying_the_export, count))
            planned = build.planned(_DENIALS[count], while_capturing=denials)
            yield if_captured(planned, failure, trial)


def strict_capture(failure: Failure, trial: Trial) -> Iterator[Build | Refusal]:
    if is_of_capture(failure, trial):
        snippet = "torch.onnx.export(torch.export.export(..., strict=True), ...)"
        build = trial.build.planned(
            "captured with torch.export's strict=True", snippet, strict=True
        )
        cure = f"{STRICT}, and that program as the model"
        yield if_captured(replace(build, cure=cure), failure, trial)


def fewer_decompositions(failure: Failure, trial: Trial) -> Iterator[Build | Refusal]:
    if failure.op or not trial.export or failure.finding.stage != "decomposition":
        return
    builder, plan, tools = trial.export.builder, trial.build.plan, trial.tools
    if trial.export.blocked:
        found = past_error(builder, plan, trial.export.blocked, tools)
    elif _is_replayable(failure):
        is_right = functools.partial(_passes, failure=failure)
        found = _keeping(builder, plan, is_right, failure.suspects, tools)
    elif narrow := [s.name for s in builder.origins(plan).values() if _compares_halves(s)]:
        found = replace(plan, kept=plan.kept.union(narrow))
    else:
        return
    if found is None or found == plan:
        yield Refusal(KEPT, "the failure stays")
        return
    search = node_search(trial, found)
    search.mend_origins(found.kept - plan.kept, getattr(failure.case, "inputs", None))
    yield replace(trial.build, plan=search.plan, means=KEPT, cure="")


def past_error(builder: Builder, plan: Plan, blocked: Blocked, tools: Tools) -> Plan | None:
    """A plan under which decomposition gets through."""
    origins = builder.origins(plan)
    while (site := origins.get(kept_calls.origin_of_error(blocked.error))) is not None:
        if site.name in plan.kept or not kept_calls.can_keep(site):
            break
        tools.step("Getting past the decomposition's error")
        plan = replace(plan, kept=plan.kept | _with_its_like([site], origins))
        try:
            builder.program(plan)
        except Blocked as again:
            blocked = again
        else:
            return plan
    return _keeping(builder, plan, lambda program: True, (), tools)


def is_of_capture(failure: Failure, trial: Trial) -> bool:
    export, finding = trial.export, failure.finding
    if failure.op or not export or not export.builder.subject.is_module or trial.build.plan.strict:
        return False
    if export.blocked:
        return finding.stage == "capture"
    return finding.stage in ("capture", "decomposition") and _is_replayable(failure)


def if_captured(build: Build, failure: Failure, trial: Trial) -> Build | Refusal:
    assert trial.export
    trial.tools.step("Capturing again")
    plan = build.plan.captured_with()
    try:
        with without_strict_capture():
            captured = trial.export.builder.captured(plan, unspoilt=True)
    except Blocked as blocked:
        return Refusal(build.means, f"capture raises {root_cause(blocked.error)}")
    if _is_replayable(failure) and not _passes(Program(captured), failure):
        return Refusal(build.means, "the failure stays")
    return replace(build, plan=plan)


@contextlib.contextmanager
def _denying_the_export(count: int) -> Iterator[set[int]]:
    """Tells the model's code, but not torch's own, "no" to the first so many ways of asking.

    Gives the numbers of those that it has asked.
    """
    asked: set[int] = set()

    def denying(number: int, ask: Callable[[], bool]) -> Callable[[], bool]:
        def answer() -> bool:
            if sys._getframe(1).f_code.co_filename.startswith(_TORCH):
                return ask()
            asked.add(number)
            return False

        return answer

    with contextlib.ExitStack() as stack:
        for number, (owner, name) in enumerate(_QUESTIONS[:count]):
            denial = denying(number, getattr(owner, name))
            stack.enter_context(mock.patch.object(owner, name, denial))
        yield asked


def _asked_by(subject: Subject) -> set[int]:
    """An eager run tells that for far less than a capture."""
    with _denying_the_export(len(_QUESTIONS)) as asked, contextlib.suppress(Exception):
        run_eagerly(subject.model, subject.arguments)
    return asked


def _keeping(
    builder: Builder,
    plan: Plan,
    is_right: Callable[[Program], bool],
    suspects: Sequence[Site],
    tools: Tools,
) -> Plan | None:
    """Keeps the fewest captured calls from decomposition."""
    builder.captured(plan, unspoilt=True)
    origins = builder.origins(plan)
    suspected = {kept_calls.origin_of(site.node) for site in suspects}
    sites = [s for s in origins.values() if kept_calls.can_keep(s) and s.name not in plan.kept]
    sites.sort(
        key=lambda site: (site.name not in suspected, not formulations_for(site.call.target))
    )
    kinds = list({_kind(site): site for site in sites}.values())

    def keeping(chosen: Sequence[Site]) -> Plan:
        return replace(plan, kept=plan.kept | _with_its_like(chosen, origins))

    def passes(chosen: Sequence[Site]) -> bool:
        try:
            return is_right(builder.program(keeping(chosen)))
        except Blocked:
            return False

    def works(chosen: Sequence[Site]) -> bool:
        tools.step("Looking for the wrong decomposition")
        # Apart, so that what a trial assumes about sizes does not call for another capture.
        return isolated(lambda: passes(chosen))

    found = kinds[:1] if kinds and works(kinds[:1]) else fewest(kinds, works)
    return keeping(found) if found else None


def _compares_halves(site: Site) -> bool:
    """Type promotion compares them in float32, where PyTorch first rounds the other operand."""
    is_comparison = site.call.family.removeprefix("aten.") in COMPARISONS
    return is_comparison and not site.call.dtypes.isdisjoint(tensors.HALVES)


def _is_replayable(failure: Failure) -> bool:
    return bool(failure.case and failure.compare)


def _passes(program: Program, failure: Failure) -> bool:
    assert failure.compare
    recorded = [node.meta.get("val") for node in program.inputs]
    does_fit = all(map(fits, recorded, getattr(failure.case, "inputs", ())))
    return does_fit and isinstance(failure.compare(EagerCandidate(program)), Match)


def _kind(site: Site) -> tuple[str, str]:
    return site.call.op, site.node.meta.get("stack_trace") or site.name


def _with_its_like(sites: Sequence[Site], origins: dict[str | None, Site]) -> set[str]:
    """The same line of a model's other layers will meet the same fault."""
    kinds = set(map(_kind, sites))
    return {site.name for site in origins.values() if _kind(site) in kinds}
