"""A stepper that also tells what lies behind each value."""

from collections.abc import Mapping
from dataclasses import replace

from opcheck.locate.file.matching import Lineage
from opcheck.onnx_graph import narrow, op_kinds, stepping
from opcheck.onnx_graph.file import Node
from opcheck.onnx_graph.pieces import PieceRunner
from opcheck.runtimes.protocol import Array


class FileStepper(stepping.Stepper):
    def __init__(self, runner: PieceRunner, offsets: Mapping[str, Array] | None = None) -> None:
        super().__init__(runner, offsets)
        self._own: dict[Node, Lineage] = {}

    def lineage(self, node: Node, inputs: list[Lineage], outputs: Mapping[str, Array]) -> Lineage:
        if node.op_type in op_kinds.SIZE_QUERIES:
            return Lineage()
        if node not in self._own:
            self._own[node] = self._own_lineage(node)
        own = self._own[node]
        kind = narrow.coarsest([own.kind, *map(narrow.kind_of_array, outputs.values())])
        # Arithmetic on sizes does not change the numbers that it is used to move.
        data = inputs[:1] if node.op_type in op_kinds.MOVES else inputs
        joined = Lineage.joined([*inputs, replace(own, kind=kind)])
        computes = own.computes or any(each.computes for each in data)
        return replace(joined, depth=joined.depth + bool(joined.reach), computes=computes)

    def _own_lineage(self, node: Node) -> Lineage:
        piece, stored = self.piece(node), self.file.stored
        read = [stored[name] for each in piece for name in each.inputs if name in stored]
        idle = op_kinds.MOVES | op_kinds.ROUNDINGS
        return Lineage(
            kind=narrow.coarsest(map(narrow.kind_of_node, piece)),
            has_layer=any(len(tensor.shape) > 1 for tensor in read),
            computes=any(
                each.op_type not in idle and each.outputs[0] not in self.file.fixed
                for each in piece
            ),
        )
