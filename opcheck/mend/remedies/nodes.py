"""Another translation for each failing node."""

from collections.abc import Iterator
from dataclasses import replace

from opcheck.locate.failure import Failure
from opcheck.mend.build import Build, Refusal
from opcheck.mend.node_search import NodeSearch
from opcheck.mend.plan import Plan
from opcheck.mend.rewrites.exportable.onnx_exporter import converting_subgraphs
from opcheck.mend.trial import Trial


def other_translations(failure: Failure, trial: Trial) -> Iterator[Build | Refusal]:
    """For all failing nodes at once, since each build costs an export."""
    if not (failure.op and trial.export):
        return
    search, checked = node_search(trial, trial.build.plan), trial.export.checked
    assert checked.nodes and checked.axes
    search.mend(checked.nodes, checked.axes, [each for each in trial.failures if each.op])
    refused = search.refused.get(failure.suspects[0].call.signature, {})
    yield from (Refusal(*each) for each in refused.items())
    if search.plan != trial.build.plan:
        yield replace(trial.build, plan=search.plan, means="given other translations", cure="")


def converted_subgraphs(failure: Failure, trial: Trial) -> Iterator[Build]:
    """For a branch or a loop that fails, though each of its nodes is right."""
    build, is_holder = trial.build, (failure.op or "").startswith("higher_order.")
    if is_holder and trial.export and converting_subgraphs not in build.contexts:
        done = "converted to the file's opset inside its branches and loops too"
        snippet = "torch.onnx.export(..., opset_version=18)"
        yield build.changed(done, snippet, contexts=(*build.contexts, converting_subgraphs))


def node_search(trial: Trial, plan: Plan) -> NodeSearch:
    """There is one for each capture, which remembers what was in vain."""
    assert trial.export
    builder, tools = trial.export.builder, trial.tools
    search = tools.once((builder, plan.way_of_capture), lambda: NodeSearch(builder, tools))
    search.plan = plan
    return search
