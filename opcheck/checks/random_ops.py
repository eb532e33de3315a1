"""Each kind of random op in a file, by itself: the runtime must draw what ONNX says it does."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from opcheck.fx import tensors
from opcheck.judge import distribution, limits
from opcheck.judge.outcome import MATCH, Differs, Outcome
from opcheck.locate.failure import Failure
from opcheck.onnx_graph import op_kinds, provenance
from opcheck.onnx_graph.building import GraphBuilder
from opcheck.onnx_graph.file import OnnxFile
from opcheck.onnx_graph.pieces import PieceRunner
from opcheck.runtimes.protocol import RuntimeFailure
from opcheck.support import noise

_COLUMNS = 64


def wrong_random_ops(runner: PieceRunner) -> Iterator[Failure]:
    """The comparison of the whole file never sees these kernels, since it has the shared noise."""
    file = runner.file
    kinds = {
        (raw.op_type, str(_parameters(raw))): (raw, node)
        for node in reversed(file.nodes)
        for raw in op_kinds.nested(node.raw)
        if not raw.domain and op_kinds.draws(raw)
    }
    for raw, node in kinds.values():
        if isinstance(outcome := _judged(raw, runner), Differs):
            finding = outcome.finding(
                stage="runtime",
                probe="materialized",
                party="runtime",
                attribution=f"By itself, {node.name} ({raw.op_type}) does not draw as ONNX says.",
                suspects=(node.name,),
                suspect_locations=tuple(filter(None, [provenance.location_of(node)])),
            )
            yield Failure(finding, outcome)


def _parameters(node: ir.Node) -> dict[str, Any]:
    kept = ("mean", "scale", "low", "high")
    return {name: node.attributes[name].value for name in kept if name in node.attributes}


def _judged(node: ir.Node, runner: PieceRunner) -> Outcome:
    """Each row of one large output is a draw. The shared noise shows what it should be like."""
    shape, built = (limits.LAW_DRAWS[1], _COLUMNS), GraphBuilder()
    values = np.broadcast_to(np.linspace(0.05, 0.95, _COLUMNS, dtype=np.float32) ** 2, shape)
    attributes, inputs = _parameters(node), ["x"] * bool(node.inputs)
    if not inputs:
        attributes["shape"] = list(shape)
    elif node.op_type == "Multinomial":
        attributes["sample_size"], values = _COLUMNS, 3 * values
    elif node.op_type == "Dropout":
        built.store("ratio", ir.tensor(np.array(0.25, np.float32)))
        built.store("training", ir.tensor(np.array(True)))
        inputs += ["ratio", "training"]
    built.declare("x", ir.DataType.FLOAT, shape)
    built.add(node.op_type, inputs, ["y"], **attributes)
    file = OnnxFile(runner.file.path, built.model(runner.file.model, ["x"], ["y"]))
    alone, feeds = runner.on(file), {"x": values}
    # A runtime that lacks the op has rejected the whole file too.
    with contextlib.suppress(RuntimeFailure):
        [expected] = alone.run(file.nodes, feeds, ["y"])
        with noise.fresh():
            [actual] = alone.run(file.nodes, feeds, ["y"])
        return distribution.compare_laws(0, *map(tensors.from_array, (actual, expected)))
    return MATCH
