"""Running a file's nodes one at a time, each on the values that it is given."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from opcheck.onnx_graph import narrow
from opcheck.onnx_graph.arrays import as_float, converted, is_float
from opcheck.onnx_graph.file import Node
from opcheck.onnx_graph.pieces import PieceRunner
from opcheck.runtimes.protocol import Array, RuntimeFailure

LARGEST_HALF = float(np.finfo(np.float16).max)
_NOT_TENSORS = ("SequenceConstruct", "SequenceEmpty", "SequenceInsert", "SplitToSequence")


@dataclass(frozen=True)
class NodeRun:
    """What one node gave. A node that the runtime rejects may still give values with some help."""

    outputs: dict[str, Array] = field(default_factory=dict)
    rejection: RuntimeFailure | None = None
    unbounded: dict[str, Array] = field(default_factory=dict)
    """In float32, the float16 outputs that overflow here or that follow from an overflow."""


class Stepper:
    def __init__(self, runner: PieceRunner, offsets: Mapping[str, Array] | None = None) -> None:
        """``offsets`` are added to some values as they are made."""
        self._offsets = offsets or {}
        self.runner = runner
        self.file = file = runner.file
        self.deferred = file.fixed - set(file.output_names)
        """Values that are never fetched. Their producers run along with each reader."""
        self.deferred.update(
            n for n, node in file.producers.items() if node.op_type in _NOT_TENSORS
        )
        self.ran_on: dict[Node, str] = {}
        """Where a node ran, if not on the device that was asked for."""
        self._grids: dict[str, narrow.Grid | None] = {}

    def runs_alone(self, node: Node) -> bool:
        return not self.deferred.issuperset(node.outputs)

    def piece(self, node: Node) -> list[Node]:
        return self.file.behind(node.outputs, self.deferred.__contains__)

    def needs(self, node: Node) -> list[str]:
        """The values that must be given for the node to run."""
        read = dict.fromkeys(name for each in self.piece(node) for name in each.inputs)
        return [name for name in read if name not in self.deferred and name not in self.file.stored]

    def run(self, node: Node, values: Mapping[str, Array], beyond: Mapping[str, Array]) -> NodeRun:
        """``beyond`` has the true values of the inputs that overflowed."""
        try:
            outputs = self._run(node, values, typed=True)
        except RuntimeFailure as failure:
            return NodeRun(self._despite_types(node, values), failure)
        self.ran_on[node] = self.runner.worker.ran_on
        needs = self.needs(node)
        halves = [name for name, array in outputs.items() if array.dtype == np.float16]
        follows = any(name in beyond for name in needs)
        if not follows and all(np.isfinite(as_float(outputs[name])).all() for name in halves):
            return NodeRun(outputs)
        try:
            given = {name: beyond.get(name, values[name]) for name in needs if name in values}
            wide = self._run(node, given, widened=True)
        except RuntimeFailure:
            return NodeRun(outputs)
        return NodeRun(outputs, None, {n: a for n, a in wide.items() if follows or overflows(a)})

    def past_rejection(self, node: Node, values: Mapping[str, Array], step: NodeRun) -> NodeRun:
        """With another runtime's values, so that the nodes behind a refused one are tried too."""
        with contextlib.suppress(RuntimeFailure):
            arrays = self.runner.run_elsewhere(self.piece(node), values, node.outputs)
            return NodeRun(dict(zip(node.outputs, arrays, strict=True)), step.rejection)
        return step

    def grid(self, name: str, array: Array) -> narrow.Grid | None:
        """For integers that pass from one quantized operator to the next."""
        if name not in self._grids:
            producer = self.file.producers.get(name)
            computed = producer and "QuantizeLinear" not in producer.op_type
            is_small = array.dtype in (np.int8, np.uint8, np.int16, np.uint16)
            self._grids[name] = narrow.grid_of(self.file, name) if computed and is_small else None
        return self._grids[name]

    def real(self, name: str, array: Array) -> Array:
        grid = self.grid(name, array)
        return grid.to_real(array) if grid else array

    def stored_like(self, name: str, real: Array, like: Array) -> Array:
        """A value of the reference, in the type in which the file holds it."""
        if grid := self.grid(name, like):
            return grid.to_integers(as_float(real))
        return converted(real, like.dtype)

    def _run(
        self, node: Node, values: Mapping[str, Array], typed: bool = False, widened: bool = False
    ) -> dict[str, Array]:
        piece = self.piece(node)
        arrays = self.runner.run(piece, values, node.outputs, typed=typed, widened=widened)
        outputs = dict(zip(node.outputs, arrays, strict=True))
        for name in outputs.keys() & self._offsets:
            if outputs[name].size == self._offsets[name].size:
                outputs[name] += self._offsets[name].reshape(outputs[name].shape)
        return outputs

    def _despite_types(self, node: Node, values: Mapping[str, Array]) -> dict[str, Array]:
        """Converters leave types that do not agree. The nodes after such a one deserve a check."""
        for widened in (False, True):
            try:
                outputs = self._run(node, values, widened=widened)
            except RuntimeFailure as failure:
                if failure.kind in ("crash", "timeout"):
                    break
                continue
            halved = any(values[n].dtype == np.float16 for n in self.needs(node) if n in values)
            for name, array in outputs.items():
                if declared := self.file.declared_types.get(name):
                    outputs[name] = array.astype(declared.numpy())
                elif widened and halved and is_float(array):
                    outputs[name] = array.astype(np.float16)
            return outputs
        return {}


def overflows(array: Array) -> bool:
    """Whether float16 cannot hold a finite element."""
    if not is_float(array):
        return False
    sizes = np.abs(as_float(array))
    return bool(((sizes > LARGEST_HALF) & np.isfinite(sizes)).any())
