"""``sweep --fix``: which failing nodes the search mends. There is no file, so only nodes count."""

import contextlib

from opcheck.checks.nodes.program import check_program
from opcheck.checks.nodes.runner import NodeRunner
from opcheck.checks.nodes.verdicts import Verdicts
from opcheck.checks.record import RunRecord
from opcheck.exporter.kept_calls import origin_of
from opcheck.fx.graph import Site
from opcheck.inputs.program_axes import DynamicAxes
from opcheck.mend import changes
from opcheck.mend.builder import Blocked, Builder
from opcheck.mend.node_search import NodeSearch
from opcheck.mend.remedies import graph
from opcheck.mend.tools import OutOfTime, Tools
from opcheck.models.dynamo import OnnxLowering
from opcheck.results import messages, rules
from opcheck.results.records import Result


def cures(builder: Builder, verdicts: Verdicts, record: RunRecord) -> dict[Site, str]:
    """What was done for each failing site, if all that its captured op became is right now."""
    program = verdicts.nodes.program
    failures = [each for site in program.sites for each in verdicts.failures(site)]
    if not failures:
        return {}
    search = _search(builder, verdicts.nodes.runner)
    with contextlib.suppress(OutOfTime):
        search.mend(verdicts.nodes, DynamicAxes(program, {}), failures)
    done, failing = _checked_again(builder, search, verdicts.nodes.runner, record)
    origins = {each.suspects[0]: origin_of(each.suspects[0].node) for each in failures}
    return {site: done.get(name, "") for site, name in origins.items() if name not in failing}


def past_error(builder: Builder, blocked: Blocked, runner: NodeRunner, record: RunRecord) -> str:
    """What was done for a sample that could not be decomposed, if all its nodes are right now."""
    search = _search(builder, runner)
    with contextlib.suppress(OutOfTime):
        tools = Tools(runner.options, runner.worker)
        if blocked.stage == "decomposition" and (
            plan := graph.past_error(builder, search.plan, blocked, tools)
        ):
            search.plan = plan
            search.mend_origins(builder.origins(plan).keys())
            done, failing = _checked_again(builder, search, runner, record)
            return "" if failing else "; ".join(done.values())
    return ""


def as_mended(result: Result, done: str) -> Result:
    if not done:
        return result
    fields = {name: getattr(result, name) for name in ("node", "op", "sample", "called")}
    detail = f"Mended: {done}."
    return messages.passed(
        rules.NODE_PASS, "node", detail, mended=done, compared_on=("example",), **fields
    )


def _search(builder: Builder, runner: NodeRunner) -> NodeSearch:
    return NodeSearch(builder, Tools(runner.options, runner.worker))


def _checked_again(
    builder: Builder, search: NodeSearch, runner: NodeRunner, record: RunRecord
) -> tuple[dict[str | None, str], set[str | None]]:
    """By captured op: what was done, and whether anything still fails."""
    plan = search.plan
    program = builder.program(plan)
    mended = NodeRunner(OnnxLowering(builder.exporter(plan)), runner.worker, runner.options)
    verdicts = check_program(program, builder.example(), mended, record)
    origins = {site.name: origin_of(site.node) for site in program.sites}
    changed = {
        name: change.done
        for change in changes.node_changes(plan, program, builder.origins(plan))
        for name in change.nodes
    }
    unproven = {
        origins[site.name]
        for site in program.sites
        if verdicts.failures(site)
        or (site.name in changed and verdicts.result(site).verdict != "pass")
    }
    return {origins[name]: done for name, done in changed.items()}, unproven
