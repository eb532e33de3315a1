"""A plan in the user's terms: what was changed, where, and at what cost."""

from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from opcheck.exporter import kept_calls, optimizer_rules
from opcheck.fx import source
from opcheck.fx.graph import Site
from opcheck.fx.program import Program
from opcheck.mend import barriers, captures, folding, graph_search
from opcheck.mend.plan import Plan
from opcheck.results.base import Location
from opcheck.results.mending import Change
from opcheck.results.records import Result

WHOLE_MODEL = "the whole model"


def node_changes(plan: Plan, program: Program, origins: Mapping[str | None, Site]) -> list[Change]:
    """One for each op, line and cure."""
    changes: dict[object, Change] = {}
    for site in program.sites:
        if change := _change_at(site, plan, origins):
            key = change.op, change.done, change.location
            if known := changes.get(key):
                change = replace(
                    known,
                    nodes=known.nodes + change.nodes,
                    added_nodes=known.added_nodes + change.added_nodes,
                    module=known.module if known.module == change.module else "",
                )
            changes[key] = change
    return list(changes.values())


def model_changes(before: Plan, after: Plan, place: Location | None, added: int) -> list[Change]:
    """Of a step that mended the whole model, and made its file so many nodes longer."""
    changes = [
        Change(op=WHOLE_MODEL, done=sentence_case(done), location=place, snippet=snippet)
        for done, snippet in _differences(before, after)
    ]
    return [replace(change, added_nodes=added) for change in changes[:1]] + changes[1:]


def marked(result: Result, changes: Sequence[Change]) -> Result:
    """A result that was mended says so, and where."""
    own = [
        change
        for change in changes
        if (result.node in change.nodes if result.scope == "node" else change.op == WHOLE_MODEL)
    ]
    if not own or result.verdict == "fail":
        return result
    placed = replace(result, location=result.location or own[0].location)
    return as_mended(placed, "; ".join(change.done for change in own))


def as_mended(result: Result, done: str) -> Result:
    if result.verdict == "fail":
        return result
    return replace(result, mended=done, message=f"{result.message} Mended: {done}.")


def sentence_case(text: str) -> str:
    return text[:1].upper() + text[1:]


def _change_at(site: Site, plan: Plan, origins: Mapping[str | None, Site]) -> Change | None:
    origin = origins.get(kept_calls.origin_of(site.node))
    cure, op, added, snippet = plan.cures.get(site.call.signature), site.call.op, 0, ""
    if folded := site.node.meta.get(folding.FOLDED):
        op, done = folded, "computed beforehand, since it reads no input"
    elif cure:
        done, added = cure.done, cure.added_nodes
        # The user has no call to replace where the node is only a piece of theirs.
        is_whole = origin is not None and origin.call.family.rstrip("_") == site.call.family
        snippet = cure.snippet if is_whole or cure.snippet.startswith("del ") else ""
    elif kept_calls.was_kept(site.node):
        done = graph_search.KEPT
    else:
        return None
    return Change(
        op=op,
        done=sentence_case(done),
        nodes=(site.name,),
        module=source.module_of(site.node),
        location=source.location_of(site.node),
        added_nodes=added,
        snippet=snippet,
    )


def _differences(before: Plan, after: Plan) -> Iterator[tuple[str, str]]:
    if after.strict != before.strict:
        yield graph_search.STRICT, "torch.onnx.export(torch.export.export(..., strict=True), ...)"
    elif after.unaware != before.unaware:
        yield captures.UNAWARE[after.unaware], ""
    if after.separates_inputs != before.separates_inputs:
        yield graph_search.SEPARATED, ""
    if rules := sorted(after.skipped_rules - before.skipped_rules):
        snippet = optimizer_rules.snippet_for(after.skipped_rules)
        yield f"optimized without onnxscript's {' and '.join(rules)}", snippet
    if after.optimizes != before.optimizes:
        yield "exported without onnxscript's optimizer", "torch.onnx.export(..., optimize=False)"
    if places := after.unfused - before.unfused:
        ops = " and ".join(sorted(set(map(barriers.op_of, places))))
        yield f"given a node that changes no value after {ops}, to stop the runtime's fusion", ""
    if axes := sorted(after.open_axes - before.open_axes):
        listed = ", ".join(f"axis {axis} of output {output}" for output, axis in axes)
        yield f"declared with a dynamic size for {listed}", ""
    elif after.forgets_shapes != before.forgets_shapes:
        yield "written without the exporter's claims about its inner shapes", ""
