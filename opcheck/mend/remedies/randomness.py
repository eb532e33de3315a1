"""For a model that is meant to be random, and a file that is not."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from opcheck.fx import python_draws
from opcheck.isolation.forking import isolated
from opcheck.locate.failure import Failure
from opcheck.mend.build import Build
from opcheck.mend.trial import Trial
from opcheck.onnx_graph import op_kinds, storage
from opcheck.results import rules

_FLOAT = ir.DataType.FLOAT


def random_ops(failure: Failure, trial: Trial) -> Iterator[Build]:
    plan, finding = trial.build.plan, failure.finding
    if not trial.export or python_draws.as_tensors in plan.while_capturing:
        return
    subject = trial.export.builder.subject
    if failure.op or finding.stage != "capture" or not subject.has_data:
        return
    if isolated(lambda: python_draws.are_made_by(subject.model, subject.arguments)):
        done = "captured with random ops for Python's and NumPy's random numbers"
        yield trial.build.changed(done, plan=plan.captured_with(python_draws.as_tensors))


def lasting_dropout(failure: Failure, trial: Trial) -> Iterator[Build]:
    """A runtime takes every ``Dropout`` out of a model that it runs for inference."""
    if failure.finding.rule_id != rules.RANDOMNESS_LOST.id or not trial.file:
        return
    model = storage.load(trial.file)
    nodes = [n for n in model.graph.all_nodes() if n.op_type == "Dropout" and op_kinds.draws(n)]
    for node in nodes:
        _write_out(node)
    if nodes:
        NameFixPass()(model)
        done = "given a random mask in place of Dropout, which the runtime takes out"
        yield trial.with_file(done, trial.tools.save(model))


def _write_out(node: ir.Node) -> None:
    (data, ratio, training), tape = node.inputs, ir.tape.Tape()

    def number(value: float) -> ir.Value:
        return tape.op("Constant", [], {"value": ir.tensor(np.array(value, np.float32))})

    def as_float(value: ir.Value | None) -> ir.Value:
        return tape.op("Cast", [value], {"to": _FLOAT})

    rate = tape.op("Mul", [as_float(ratio or number(0.5)), as_float(training)])
    share, wide = tape.op("Sub", [number(1), rate]), as_float(data)
    kept = tape.op("Less", [tape.op("RandomUniformLike", [wide]), share])
    result = tape.op("Mul", [wide, tape.op("Div", [as_float(kept), share])])
    assert data and node.graph is not None
    if data.dtype:
        result = tape.op("Cast", [result], {"to": data.dtype})
    else:
        result = tape.op("CastLike", [result, data])
    for count, made in enumerate(tape.nodes):
        made.name = made.outputs[0].name = f"{node.name}.mask{count}"
        made.metadata_props.update(node.metadata_props)
    new = [result, kept][: len(node.outputs)]
    ir.convenience.replace_nodes_and_values(node.graph, node, [node], tape.nodes, node.outputs, new)
