"""Recording every value of an ONNX file, those in the branches and loops that it runs too."""

from collections.abc import Mapping
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from opcheck.judge import limits
from opcheck.models.recording import TooMuchToRecord
from opcheck.models.trace import Entry, Trace
from opcheck.onnx_graph import op_kinds, provenance, subgraphs
from opcheck.onnx_graph.file import Node, OnnxFile
from opcheck.onnx_graph.pieces import PieceRunner
from opcheck.onnx_graph.stepping import Stepper
from opcheck.runtimes.protocol import Array

T = TypeVar("T")


class FileRecorder:
    """Adds to the trace, and to ``weights`` each stored tensor that an entry stands for."""

    def __init__(self, trace: Trace, weights: dict[str, ir.TensorProtocol], most_bytes: float):
        self._trace, self._weights, self._room = trace, weights, most_bytes

    def record(self, stepper: Stepper, values: dict[str, Array], entries: dict[str, Entry]) -> None:
        """Both begin with the inputs, and end with all values."""
        runner = stepper.runner
        for node in filter(stepper.runs_alone, runner.file.nodes):
            outputs = stepper.run(node, values, {}).outputs
            if not outputs:
                stepper.deferred.update(node.outputs)
            self._room -= sum(array.nbytes for array in outputs.values())
            if self._room < 0:
                raise TooMuchToRecord
            read = [entries[name] for name in stepper.needs(node) if name in entries]
            reach = 0
            for each in () if node.op_type in op_kinds.SIZE_QUERIES else read:
                reach |= each.reach
            inside = self._inside(runner, node, values, entries)
            read = [*inside, *read, *self._stand_ins(runner.file, stepper.piece(node))]
            values.update(outputs)
            place = provenance.module_of(node), provenance.location_of(node)
            for name, array in outputs.items():
                key = None if node.holder else name  # Nothing can be put in or taken from there.
                entry = Entry(stepper.real(name, array), node.op, read, *place, key, reach=reach)
                entries[name] = self._trace.add(entry)

    def _inside(
        self, runner: PieceRunner, node: Node, values: dict[str, Array], entries: dict[str, Entry]
    ) -> list[Entry]:
        """The results of the node's last turn."""
        last_values: dict[str, Array] = {}
        last: dict[str, Entry] = {}
        results: list[Entry] = []

        def run(turn: subgraphs.Turn) -> Mapping[str, Array]:
            nonlocal last_values, last
            own_values = _renamed(values, turn.outer) | _renamed(last_values, turn.carried)
            own = _renamed(entries, turn.outer) | _renamed(last, turn.carried)
            for name, whole in _renamed(entries, turn.sliced).items():
                own[name] = self._trace.add(
                    Entry(turn.own[name], node.op, [whole], reach=whole.reach)
                )
            last_values, last = own_values | dict(turn.own), own
            self.record(Stepper(runner.on(turn.file)), last_values, last)
            results[:] = (last[name] for name in turn.file.output_names if name in last)
            return last_values

        subgraphs.run_turns(runner.file, node, values, run, limits.LOOP_TURNS)
        return results

    def _stand_ins(self, file: OnnxFile, piece: list[Node]) -> list[Entry]:
        """Of the right shape, since a copy of every weight would double the memory."""
        read = {n: file.stored[n] for node in piece for n in node.inputs if n in file.stored}
        self._weights.update(read)
        shapes = {name: tensor.shape.numpy() for name, tensor in read.items()}
        return [Entry(np.broadcast_to(np.float32(0), s), weight=n) for n, s in shapes.items() if s]


def _renamed(held: Mapping[str, T], names: Mapping[str, str]) -> dict[str, T]:
    return {new: held[old] for new, old in names.items() if old in held}
