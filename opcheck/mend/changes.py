"""A plan in the user's terms: what was changed, where, and at what cost."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from opcheck.exporter import kept_calls
from opcheck.fx import source
from opcheck.fx.graph import Site
from opcheck.fx.program import Program
from opcheck.mend import folding
from opcheck.mend.plan import Plan
from opcheck.results.base import Location
from opcheck.results.mending import Change
from opcheck.results.records import Result

WHOLE_MODEL = "the whole model"
KEPT = "translated as it is, without decomposition or type promotion"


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


def placed(
    changes: Sequence[Change], earlier: Sequence[Change], line: Location | None, added: int
) -> tuple[Change, ...]:
    """A step's new changes get the line of its failure, and share the nodes that it added."""
    new = [change for change in changes if change not in earlier]
    share, rest = divmod(added, len(new) or 1)
    return (
        *(change for change in changes if change in earlier),
        *(
            replace(change, location=change.location or line, added_nodes=share + (number < rest))
            for number, change in enumerate(new)
        ),
    )


def marked(result: Result, changes: Sequence[Change], grafted: Mapping[str, str]) -> Result:
    """A result that was mended says so, and where."""
    own = [
        change
        for change in changes
        if (result.node in change.nodes if result.scope == "node" else change.op == WHOLE_MODEL)
    ]
    grafts = (grafted[name] for name in result.onnx_nodes if name in grafted)
    done = "; ".join(dict.fromkeys([*(change.done for change in own), *grafts]))
    if not done or result.verdict == "fail":
        return result
    line = result.location or next((change.location for change in own), None)
    return replace(result, location=line, mended=done, message=f"{result.message} Mended: {done}.")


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
        done = KEPT
    else:
        return None
    return Change(
        op=op,
        done=sentence_case(done),
        nodes=(site.name,),
        module=source.module_of(site.node),
        location=source.location_of(site.node),
        added_nodes=added,
        slowdown=cure.slowdown if cure else None,
        timed_on=cure.timed_on if cure else 0,
        snippet=snippet,
    )
