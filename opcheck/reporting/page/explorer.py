"""The data from which the page's script builds the graph and the table of nodes."""

from collections.abc import Sequence
from typing import Any

from opcheck.reporting import outcomes, summary
from opcheck.reporting.page.cards import Card
from opcheck.reporting.page.views import Views
from opcheck.reporting.picture.engine import LayoutError
from opcheck.reporting.picture.labels import with_stride
from opcheck.reporting.picture.outline import Outline
from opcheck.results import messages
from opcheck.results.records import GraphNode, Result, Run
from opcheck.support.paths import short_path

_FIELDS = (
    *("name", "op", "mark", "module", "place", "code", "values", "comparedOn", "onnxOps"),
    *("arguments", "inputs", "kind", "why", "message", "finding", "change", "suspect"),
    *("known", "onnxNodes", "ranOn", "mended"),
)


def data_of(runs: Sequence[Run], cards: Sequence[Card]) -> dict[str, Any]:
    """Most texts repeat from node to node, so a node is a list of indices into ``texts``."""
    anchors = {id(result): card.anchor for card in cards for result in card.group.results}
    texts = {"": 0}
    views = Views()
    described = []
    for run in runs:
        graph = {node.name: node for node in run.graph}
        numbers = {name: number for number, name in enumerate(graph)}
        suspects = summary.suspects_of(run)
        results = {result.node: result for result in run.nodes}
        pairs = [(node, results.get(name)) for name, node in graph.items()]
        rows = [{**_from_graph(node, run, numbers), **_from_result(r, run)} for node, r in pairs]
        listed = [result for _, result in pairs]
        for result in run.nodes:
            if result.node not in graph or results[result.node] is not result:
                listed.append(result)
                rows.append(_from_result(result, run))
        for row, listed_result in zip(rows, listed, strict=True):
            if row.get("name") in suspects:
                row["suspect"] = anchors.get(id(run.whole_model), "")
            row["finding"] = anchors.get(id(listed_result), "")
        outline = Outline(run.graph, summary.node_marks([run]))
        described.append(
            {
                "name": f"{run.model} on {run.runtime}",
                "isMismatch": bool(run.whole_model and run.whole_model.mismatch),
                "nodes": [_packed(row, texts) for row in rows],
                "views": views.of(outline, numbers) if graph else [],
            }
        )
    try:
        layouts, problem = views.layouts(), ""
    except LayoutError as error:
        layouts, problem = [], str(error)
    return {
        "fields": _FIELDS,
        "marks": summary.MARKS,
        "texts": list(texts),
        "runs": described,
        "layouts": layouts,
        "problem": problem,
    }


def _from_graph(node: GraphNode, run: Run, numbers: dict[str, int]) -> dict[str, str]:
    place = node.location
    return {
        "name": node.name,
        "op": node.target,
        "kind": node.role or node.kind,
        "module": node.module,
        "place": f"{short_path(place.path, run.root)}:{place.line}" if place else "",
        "code": place.code if place else "",
        "values": "\n".join(map(with_stride, node.values)),
        "arguments": node.arguments,
        "inputs": " ".join(str(numbers[name]) for name in node.inputs if name in numbers),
    }


def _from_result(result: Result | None, run: Run) -> dict[str, str]:
    if result is None:
        return {}
    place = result.location
    fields = {
        "name": result.node or "",
        "op": result.op or "",
        "mark": summary.mark_of(result),
        "module": result.module,
        "place": f"{short_path(place.path, run.root)}:{place.line}" if place else "",
        "code": place.code if place else "",
        "comparedOn": ", ".join(result.compared_on),
        "onnxOps": ", ".join(result.onnx_ops),
        "why": result.stage or result.reason or "mended" * bool(result.mended),
        "message": _story(result, run),
        "change": result.change,
        "known": result.suppression,
        "onnxNodes": ", ".join(result.onnx_nodes),
        "ranOn": result.ran_on,
        "mended": result.mended,
    }
    return {key: text for key, text in fields.items() if text}


def _story(result: Result, run: Run) -> str:
    if result.verdict == "pass":
        return outcomes.why_it_passes(result, run)
    if not result.findings:
        return messages.why_bypassed(result)
    numbers = messages.describe_mismatch(result.mismatch) if result.mismatch else ""
    return f"It {messages.headline(result.findings[0])}\n{numbers}"


def _packed(row: dict[str, str], texts: dict[str, int]) -> list[int]:
    packed = [texts.setdefault(row.get(field, ""), len(texts)) for field in _FIELDS]
    while packed and not packed[-1]:
        packed.pop()
    return packed
