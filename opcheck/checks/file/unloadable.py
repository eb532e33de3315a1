"""A file that plain ONNX Runtime does not load, and that has no other reference."""

import torch

from opcheck.checks.record import RunRecord
from opcheck.fx import tensors
from opcheck.locate.file import verdicts
from opcheck.locate.file.faults import Fault, rejected_nodes
from opcheck.locate.file.lineup import LineUp
from opcheck.locate.file.stepping import FileStepper
from opcheck.models.made_up_inputs import inputs_from_shapes
from opcheck.models.model import as_difference
from opcheck.models.trace import Trace
from opcheck.onnx_graph import provenance
from opcheck.onnx_graph.pieces import PieceRunner
from opcheck.results import messages, rules
from opcheck.runtimes.protocol import RuntimeFailure
from opcheck.support.progress import OnProgress


def report_rejection(
    runner: PieceRunner, failure: RuntimeFailure, record: RunRecord, progress: OnProgress
) -> None:
    file = runner.file
    values = next(inputs_from_shapes(file, torch.Generator().manual_seed(0)))
    pairs = enumerate(zip(file.input_names, values, strict=True))
    feeds = {name: (tensors.to_array(value), at) for at, (name, value) in pairs}
    walk = LineUp(FileStepper(runner), Trace(), feeds, {}, file_runs=False).run(False, 0, progress)
    common = {"stage": "file", "probe": "example", "party": "file"}
    # Made-up inputs may be at fault for what only a run rejects.
    faults = [
        Fault(
            [node],
            node,
            own.finding(**common),
            provenance.module_of(node),
            provenance.location_of(node),
        )
        for node, own in list(rejected_nodes(walk, as_difference(failure)).items())[:1]
    ]
    record.results += verdicts.node_results(file, (), faults, record.origin)
    record.graph = verdicts.graph_of(file, walk, record.results)
    suspects = tuple(fault.principal.name for fault in faults)
    finding = as_difference(failure).finding(
        rules.MODEL_ERROR, suspects=suspects, explained_by_nodes=bool(faults), **common
    )
    record.results.append(
        messages.failed([finding], "model", location=record.origin, compared_on=("example",))
    )
