"""Mending a graph that is wrong before it is translated, or that cannot be made at all."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from opcheck.checks.cases import Case
from opcheck.exporter import kept_calls
from opcheck.fx.call import fits
from opcheck.fx.graph import Site
from opcheck.fx.program import Program
from opcheck.isolation.forking import isolated
from opcheck.judge.outcome import Differs
from opcheck.locate.failure import Failure
from opcheck.mend import captures
from opcheck.mend.builds import Blocked, Builder
from opcheck.mend.clock import Clock
from opcheck.mend.fewest import fewest
from opcheck.mend.formulations import formulations_for
from opcheck.mend.plan import Plan
from opcheck.models.candidates import EagerCandidate

KEPT = "translated as it is, without decomposition or type promotion"
STRICT = "captured with torch.export's strict=True"
SEPARATED = "captured with a tensor of its own for each input"


def past_error(builder: Builder, plan: Plan, blocked: Blocked, clock: Clock) -> Plan | None:
    """A plan under which capture and decomposition get through."""
    if blocked.stage == "capture":
        for changed in _other_captures(builder, plan):
            clock.step("Capturing again")
            with contextlib.suppress(Blocked):
                builder.captured(changed)
                return changed
        return None
    origins = builder.origins(plan)
    while (site := origins.get(kept_calls.origin_of_error(blocked.error))) is not None:
        if site.name in plan.kept or not kept_calls.can_keep(site):
            break
        clock.step("Getting past the decomposition's error")
        plan = replace(plan, kept=plan.kept | _with_its_like([site], origins))
        try:
            builder.program(plan)
        except Blocked as again:
            blocked = again
        else:
            return plan
    return _keeping(builder, plan, lambda program: True, (), clock)


def right_in_pytorch(builder: Builder, plan: Plan, failure: Failure, clock: Clock) -> Plan | None:
    """A plan whose decomposed graph gives the module's answer on the failure's case."""
    is_right = functools.partial(_passes, failure=failure)
    for changed in (plan, *_other_captures(builder, plan)):
        clock.step("Capturing again")
        with contextlib.suppress(Blocked):
            if not is_right(Program(builder.captured(changed, unspoilt=True))):
                continue
            if changed is plan:
                return _keeping(builder, plan, is_right, failure.suspects, clock)
            return changed
    return None


def _keeping(
    builder: Builder,
    plan: Plan,
    is_right: Callable[[Program], bool],
    suspects: Sequence[Site],
    clock: Clock,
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
        clock.step("Looking for the wrong decomposition")
        # Apart, so that what a trial assumes about sizes does not call for another capture.
        return isolated(lambda: passes(chosen))

    found = kinds[:1] if kinds and works(kinds[:1]) else fewest(kinds, works)
    return keeping(found) if found else None


def _other_captures(builder: Builder, plan: Plan) -> Iterator[Plan]:
    if not builder.subject.is_module or plan.strict:
        return
    leaves = [leaf for leaf in builder.example() or () if hasattr(leaf, "shape")]
    if not plan.separates_inputs and len(set(map(id, leaves))) < len(leaves):
        yield (plan := replace(plan, separates_inputs=True))
    # Names differ from one capture to the next.
    fresh = replace(plan, kept=frozenset(), folded=frozenset())
    yield from (replace(fresh, unaware=count) for count in captures.UNAWARE if count > plan.unaware)
    yield replace(fresh, unaware=0, strict=True)


def _passes(program: Program, failure: Failure) -> bool:
    assert failure.compare and isinstance(failure.case, Case)
    recorded = [node.meta.get("val") for node in program.inputs]
    return all(map(fits, recorded, failure.case.inputs)) and not isinstance(
        failure.compare(EagerCandidate(program)), Differs
    )


def _kind(site: Site) -> tuple[str, str]:
    return site.call.op, site.node.meta.get("stack_trace") or site.name


def _with_its_like(sites: Sequence[Site], origins: dict[str | None, Site]) -> set[str]:
    """The same line of a model's other layers will meet the same fault."""
    kinds = set(map(_kind, sites))
    return {site.name for site in origins.values() if _kind(site) in kinds}
