"""Some nodes of a file as a model of their own, and running that."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from opcheck.onnx_graph import containers, formats, op_kinds, same_noise, storage
from opcheck.onnx_graph.building import GraphBuilder, Rename, unchanged
from opcheck.onnx_graph.file import Node, OnnxFile
from opcheck.runtimes.protocol import Array, Optimization, RuntimeFailure
from opcheck.runtimes.worker.client import Worker
from opcheck.support import noise

_MOST_ELEMENTS_BUILT_IN = 256
_MOST_BYTES_SENT_WHOLE = 4_000_000
_FEEDABLE = ("FLOAT", "FLOAT16", "DOUBLE", "INT8", "UINT8", "INT32", "INT64")
_LEAST_IR_WITH_PLAIN_INITIALIZERS = 4
_SLOW_SECONDS = 20.0
_file_numbers = itertools.count()


class PieceRunner:
    """Runs a file, or any of its nodes on given values, in the worker's runtime.

    Random ops get the shared noise.
    """

    def __init__(
        self, file: OnnxFile, worker: Worker, timeout: float, runtime: str | None = None
    ) -> None:
        """``runtime`` takes the place of the worker's own."""
        self.file = file
        self.worker = worker
        self._timeout, self._runtime = timeout, runtime
        self._with_same_noise: dict[Path, Path] = {}

    def on(self, file: OnnxFile) -> "PieceRunner":
        return PieceRunner(file, self.worker, self._timeout, self._runtime)

    def load_ahead(self) -> None:
        if not self.file.is_random:
            self.worker.load_ahead(str(self.file.path), self._timeout, "default")

    def run_path(
        self, path: Path, feeds: Mapping[str, Array] | None, optimization: Optimization
    ) -> list[Array]:
        """The file, or a changed copy. Text, a sequence or a map comes as an array of numbers."""
        if self.file.is_random and not noise.is_fresh():
            if path not in self._with_same_noise:
                model = self.file.model if path == self.file.path else storage.load(path)
                self._with_same_noise[path] = self.save(same_noise.with_same_noise(model))
            path = self._with_same_noise[path]
        return [containers.as_array(each) for each in self._ask(str(path), feeds, optimization)]

    def run(
        self,
        nodes: Sequence[Node],
        values: Mapping[str, Array],
        outputs: Sequence[str],
        *,
        optimization: Optimization = "none",
        typed: bool = False,
        widened: bool = False,
    ) -> list[Array]:
        """With ``typed``, the outputs must have the dtypes that the file declares for them.

        With ``widened``, all that is float16 is float32 instead. A value that has the name of a
        stored tensor takes its place.
        """
        lean = optimization == "none" and self.worker.runtime == "onnxruntime"
        piece = _Piece(self.file, nodes, values, outputs, typed, widened)
        if lean and not any(True for node in nodes for _ in op_kinds.subgraphs(node.raw)):
            try:
                return self._run_model(*piece.lean(), optimization)
            except RuntimeFailure as failure:
                # Some kernels need constant weights, and an error should give the file's names.
                if failure.kind in ("crash", "timeout"):
                    raise
        return self._run_model(*piece.verbatim(), optimization)

    def run_elsewhere(
        self, nodes: Sequence[Node], values: Mapping[str, Array], outputs: Sequence[str]
    ) -> list[Array]:
        """In plain ONNX Runtime, or in the reference evaluator where that has no kernel."""
        try:
            plain = PieceRunner(self.file, self.worker, self._timeout, "onnxruntime")
            return plain.run(nodes, values, outputs)
        except RuntimeFailure as failure:
            if failure.kind != "missing-kernel":
                raise
        slow = PieceRunner(self.file, self.worker, min(self._timeout, _SLOW_SECONDS), "reference")
        return slow._run_model(*self.piece(nodes, values, outputs), "none")

    def piece(
        self, nodes: Sequence[Node], values: Mapping[str, Array], outputs: Sequence[str]
    ) -> tuple[ir.Model, dict[str, Array]]:
        """The nodes as a model of their own, and its feeds."""
        return _Piece(self.file, nodes, values, outputs, False, False).verbatim()

    def save(self, model: ir.Model) -> Path:
        """Under a new name, since the worker keeps the session of a path."""
        path = self.worker.folder / f"piece_{next(_file_numbers)}.onnx"
        wanted = replace(formats.Format.of(model), external_data=True)
        storage.save(model, path, formats.nearest(wanted, self.worker).external_data)
        return path

    def _run_model(
        self, model: ir.Model, feeds: Mapping[str, Array], optimization: Optimization
    ) -> list[Array]:
        if not noise.is_fresh() and same_noise.random_nodes(model):
            model = same_noise.with_same_noise(model)
        model = model if self._runtime else formats.as_piece(model, self.worker)
        if storage.weight_bytes(model) < _MOST_BYTES_SENT_WHOLE:
            return _tensors(self._ask(storage.serialized(model), feeds, optimization))
        # The worker would keep hundreds of models that were sent whole.
        path = self.save(model)
        try:
            return _tensors(self._ask(str(path), feeds, optimization))
        finally:
            for each in path.parent.glob(f"{path.name}*"):
                # Windows keeps a file that the worker has mapped. It goes with the worker's folder.
                with contextlib.suppress(PermissionError):
                    each.unlink()

    def _ask(
        self, model: bytes | str, feeds: Mapping[str, Array] | None, optimization: Optimization
    ) -> list[Array]:
        dense = feeds and {name: np.require(each, requirements="C") for name, each in feeds.items()}
        return self.worker.run(
            model, dense, timeout=self._timeout, optimization=optimization, runtime=self._runtime
        )


def _tensors(outputs: list[Array]) -> list[Array]:
    """Copies, since the worker's last only until its next run."""
    if not all(map(containers.is_numeric_array, outputs)):
        raise RuntimeFailure("error", "its outputs are no tensors of numbers")
    return [np.array(output) for output in outputs]


class _Piece:
    def __init__(
        self,
        file: OnnxFile,
        nodes: Sequence[Node],
        values: Mapping[str, Array],
        outputs: Sequence[str],
        typed: bool,
        widened: bool,
    ) -> None:
        self._file, self._nodes, self._outputs, self._widened = file, nodes, outputs, widened
        self._types = file.declared_types if typed else {}
        self._inside = dict.fromkeys(name for node in nodes for name in node.outputs)
        read = dict.fromkeys((*(name for node in nodes for name in node.inputs), *outputs))
        outside = [name for name in read if name not in self._inside]
        self._feeds = {n: values[n] for n in outside if n in values and n not in file.stored}
        self._stored: dict[str, ir.TensorProtocol] = {
            name: ir.Tensor(values[name]) if name in values else file.stored[name]
            for name in outside
            if name in file.stored
        }

    def verbatim(self) -> tuple[ir.Model, dict[str, Array]]:
        return self._build(self._feeds, self._stored, unchanged)

    def lean(self) -> tuple[ir.Model, dict[str, Array]]:
        """Nameless, and with its weights as inputs, so that equal layers share one session."""
        fed = {
            name: tensor.numpy()
            for name, tensor in self._stored.items()
            if tensor.size > _MOST_ELEMENTS_BUILT_IN and tensor.dtype.name in _FEEDABLE
        }
        rest = {name: tensor for name, tensor in self._stored.items() if name not in fed}
        numbers: dict[str, str] = {}
        model, feeds = self._build(
            {**self._feeds, **fed}, rest, lambda name: numbers.setdefault(name, f"v{len(numbers)}")
        )
        for node in model.graph:
            node.name, node.doc_string = "", None
            node.metadata_props.clear()
        return model, feeds

    def _build(
        self, given: Mapping[str, Array], stored: Mapping[str, ir.TensorProtocol], rename: Rename
    ) -> tuple[ir.Model, dict[str, Array]]:
        built = GraphBuilder()
        for node in self._nodes:
            copy = built.copy(node.raw, rename, rename)
            if self._widened and copy.attributes.get_int("to") == ir.DataType.FLOAT16:
                copy.attributes["to"] = ir.AttrInt64("to", ir.DataType.FLOAT)
        feeds = {rename(name): self._widen(array) for name, array in given.items()}
        for name, array in feeds.items():
            built.declare(name, ir.DataType.from_numpy(array.dtype), array.shape)
        for name, tensor in stored.items():
            if self._widened and tensor.dtype == ir.DataType.FLOAT16:
                tensor = ir.Tensor(self._widen(tensor.numpy()))
            built.store(rename(name), tensor)
        for name in self._inside:
            if name in self._types:
                built.declare(rename(name), self._types[name])
        model = built.model(self._file.model, feeds, map(rename, self._outputs))
        model.ir_version = max(model.ir_version, _LEAST_IR_WITH_PLAIN_INITIALIZERS)
        return model, feeds

    def _widen(self, array: Array) -> Array:
        return array.astype(np.float32) if self._widened and array.dtype == np.float16 else array
