"""A format that the runtime reads, and other nodes for those that it refuses or gets wrong."""

from collections.abc import Iterator
from dataclasses import replace

import onnx_ir as ir

from opcheck.locate.failure import Failure
from opcheck.mend import changes
from opcheck.mend.build import Build, Refusal
from opcheck.mend.runtime import forms
from opcheck.mend.runtime.nodes import FormSearch
from opcheck.mend.trial import Trial
from opcheck.onnx_graph import formats, rewriting, storage
from opcheck.onnx_graph.file import Node
from opcheck.onnx_graph.pieces import PieceRunner
from opcheck.results import rules
from opcheck.results.mending import Change
from opcheck.runtimes.protocol import RuntimeFailure

_REFUSED = (rules.RUNTIME_ERROR.id, rules.MISSING_KERNEL.id, rules.CRASH.id, rules.TIMEOUT.id)
_NO_FORM = "no other form of it is right in the runtime"
_LARGEST_FOLDED = 1_000_000


def is_the_runtimes(failure: Failure) -> bool:
    found = failure.finding
    return found.stage == "runtime" or found.rule_id in (*_REFUSED, rules.MODEL_ERROR.id)


def counting(trial: Trial) -> list[Failure]:
    levels = ("error", trial.tools.options.fail_on)
    return [each for each in trial.failures if each.finding.level in levels]


def readable_format(failure: Failure, trial: Trial) -> Iterator[Build | Refusal]:
    """A shipped file gets it first. An export gets it last, since it is only a file after that."""
    asked = [each for each in trial.failures if each.finding.rule_id == rules.UNREADABLE.id]
    if not (asked and trial.file) or failure is not asked[0]:
        return
    if trial.export and any(
        each.finding.rule_id != rules.UNREADABLE.id for each in counting(trial)
    ):
        return  # The check of a file might not see what the nodes' own probes have shown.
    model = storage.load(trial.file)
    wanted = own = formats.Format.of(model)
    for worker in trial.tools.workers:
        wanted = formats.nearest(wanted, worker)
    steps = [
        *[f"IR version {wanted.ir_version}"] * (wanted.ir_version < own.ir_version),
        *[f"opset {wanted.opset}"] * (wanted.opset < own.opset),
        *["its weights inside the file"] * (wanted.external_data < own.external_data),
    ]
    yield _converted(trial, model, wanted, f"written with {' and '.join(steps)}")


def other_nodes(failure: Failure, trial: Trial) -> Iterator[Build | Refusal]:
    """For all failing nodes at once, since each build costs a comparison."""
    if not _is_first_of_the_runtime(failure, trial):
        return
    assert trial.shipped
    file, tools = trial.shipped.file, trial.tools
    runners = [PieceRunner(file, worker, tools.options.timeout) for worker in tools.workers]
    homes = {name: result for result in trial.report.results for name in result.onnx_nodes}
    found: dict[str, tuple[Node, forms.Form]] = {}
    usual: dict[str, str] = {}
    for diagnosis in trial.shipped.examination.diagnoses:
        walk, file = diagnosis.walk, diagnosis.walk.file
        values = (
            name for fault in diagnosis.faults for n in fault.nodes for name in n.outermost.outputs
        )
        for node in file.behind(values, walk.deferred.__contains__):
            tools.step(f"Mending {node.op}")
            try:
                search = FormSearch([each.on(file) for each in runners], node, walk.values)
            except RuntimeFailure:
                continue
            if node.outputs[0] not in found and search.is_needed:
                if form := search.run(usual.get(node.op, "")):
                    found[node.outputs[0]], usual[node.op] = (node, form), form[0]
                else:
                    yield Refusal(f"given other nodes for {node.op}", _NO_FORM)
    if not found:
        return
    model, made = file.model.clone(), dict[object, Change]()
    by_name = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
    rewriting.expand(model, {by_name[n].producer(): form[1] for n, (_, form) in found.items()})  # type: ignore[misc]
    if any(worker.describe().needs_finished_graphs for worker in tools.workers):
        rewriting.folded(model)
    for node, (done, _) in found.values():
        home = homes.get(node.name)
        module, line = (home.module, home.location) if home else ("", None)
        before = made.get(key := (node.op, done, line))
        names = (*(before.nodes if before else ()), node.name)
        made[key] = Change(
            op=node.op, done=changes.sentence_case(done), nodes=names, module=module, location=line
        )
    yield replace(
        trial.build,
        file=tools.save(model),
        changes=(*trial.changes, *made.values()),
        means="given other nodes",
    )


def other_scatters(failure: Failure, trial: Trial) -> Iterator[Build]:
    """Each ScatterND that combines values is replaced, since no run can tell which one races."""
    if not (failure.is_by_chance and trial.file):
        return
    model = storage.load(trial.file)
    scatters = (node for node in model.graph.all_nodes() if node.op_type == "ScatterND")
    nodes = [node for node in scatters if node.attributes.get_string("reduction", "none") != "none"]
    if nodes:
        rewriting.expand(model, {node: forms.element_by_element(node) for node in nodes})
        done = "written with ScatterElements for each ScatterND that combines values"
        yield trial.with_file(done, trial.tools.save(model))


def simpler_file(failure: Failure, trial: Trial) -> Iterator[Build | Refusal]:
    """Where no node can be mended alone."""
    if not _is_first_of_the_runtime(failure, trial):
        return
    assert trial.shipped
    file, save = trial.shipped.file, trial.tools.save
    if len((folded := rewriting.folded(file.model.clone(), _LARGEST_FOLDED)).graph) < len(
        file.model.graph
    ):
        yield trial.with_file("rid of the nodes that always give the same", save(folded))
    if rewriting.without_float64(narrow := file.model.clone()):
        yield trial.with_file(
            "computed in float32 where it had float64, with that dtype's precision", save(narrow)
        )
    refused = {name for each in trial.failures if each.op for name in each.finding.suspects}
    schemas = (rewriting.schema_of(n.raw, file.opset) for n in file.nodes if n.name in refused)
    if (
        opset := max((each.since_version for each in schemas if each), default=0) - 1
    ) >= formats.OLDEST_WORTH_TRYING:
        older = replace(formats.Format.of(file.model), opset=opset)
        yield _converted(trial, file.model, older, f"written with opset {opset}")


def _is_first_of_the_runtime(failure: Failure, trial: Trial) -> bool:
    return bool(trial.shipped) and failure is next(filter(is_the_runtimes, trial.failures), None)


def _converted(trial: Trial, model: ir.Model, wanted: formats.Format, done: str) -> Build | Refusal:
    try:
        model = formats.converted(model, wanted, forms.in_older_opset)
    except rewriting.NoOlderForm as error:
        return Refusal(done, str(error))
    storage.save(model, path := trial.tools.new_path(), wanted.external_data)
    return trial.with_file(done, path)
