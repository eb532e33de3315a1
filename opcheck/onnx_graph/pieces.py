"""Some nodes of a file as a model of their own, and running that."""

import itertools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from opcheck.onnx_graph import op_kinds
from opcheck.onnx_graph.file import Node, OnnxFile, tensors_of
from opcheck.runtimes.protocol import Array, Optimization, RuntimeFailure
from opcheck.runtimes.worker.client import Worker

_MOST_ELEMENTS_BUILT_IN = 256
_LARGEST_SENT_WHOLE = 1_000_000
_FEEDABLE = (
    *(TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE),
    *(TensorProto.INT8, TensorProto.UINT8, TensorProto.INT32, TensorProto.INT64),
)
_LEAST_IR_WITH_PLAIN_INITIALIZERS = 4
_file_numbers = itertools.count()


class PieceRunner:
    """Runs a file, or any of its nodes on given values, in the worker's runtime."""

    def __init__(self, file: OnnxFile, worker: Worker, timeout: float) -> None:
        self.file = file
        self.worker = worker
        self._timeout = timeout

    def run_path(
        self, path: Path, feeds: Mapping[str, Array] | None, optimization: Optimization
    ) -> list[Array]:
        return self._ask(str(path), feeds, optimization)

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

        With ``widened``, all that is float16 is float32 instead.
        """
        lean = optimization == "none" and self.worker.runtime == "onnxruntime"
        piece = _Piece(self.file, nodes, values, outputs, typed, widened)
        if lean and not any(True for node in nodes for _ in op_kinds.subgraphs(node.proto)):
            try:
                return self._run_model(*piece.lean(), optimization)
            except RuntimeFailure as failure:
                # Some kernels need constant weights, and an error should give the file's names.
                if failure.kind in ("crash", "timeout"):
                    raise
        return self._run_model(*piece.verbatim(), optimization)

    def save(self, model: onnx.ModelProto) -> Path:
        """Under a new name, since the worker keeps the session of a path."""
        path = self.worker.folder / f"piece_{next(_file_numbers)}.onnx"
        save_with_external_data(model, path)
        return path

    def _run_model(
        self, model: onnx.ModelProto, feeds: Mapping[str, Array], optimization: Optimization
    ) -> list[Array]:
        if sum(math.prod(each.dims) for each in tensors_of(model.graph)) < _LARGEST_SENT_WHOLE:
            return self._ask(model.SerializeToString(), feeds, optimization)
        # The worker would keep hundreds of models that were sent whole.
        path = self.save(model)
        try:
            return self.run_path(path, feeds, optimization)
        finally:
            for each in path.parent.glob(f"{path.name}*"):
                each.unlink()

    def _ask(
        self, model: bytes | str, feeds: Mapping[str, Array] | None, optimization: Optimization
    ) -> list[Array]:
        dense = feeds and {name: np.require(each, requirements="C") for name, each in feeds.items()}
        outputs = self.worker.run(model, dense, timeout=self._timeout, optimization=optimization)
        return [np.array(output) for output in outputs]


def save_with_external_data(model: onnx.ModelProto, path: Path) -> None:
    """So that protobuf's 2 GB limit does not apply. The model loses its weights."""
    data = path.with_name(f"{path.name}.data")
    data.unlink(missing_ok=True)
    onnx.save(model, path, format="protobuf", save_as_external_data=True, location=data.name)


def with_weights_inside(file: OnnxFile, model: onnx.ModelProto) -> onnx.ModelProto:
    """Reads the external data that a model, made of the file's parts, points to."""
    for tensor in tensors_of(model.graph):
        if tensor.data_location == TensorProto.EXTERNAL:
            tensor.CopyFrom(numpy_helper.from_array(file.array(tensor), tensor.name))
    return model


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
        inside = {name for node in nodes for name in node.outputs}
        read = dict.fromkeys((*(name for node in nodes for name in node.inputs), *outputs))
        outside = [name for name in read if name not in inside]
        self._stored = {name: file.stored[name] for name in outside if name in file.stored}
        self._feeds = {name: values[name] for name in outside if name in values}

    def verbatim(self) -> tuple[onnx.ModelProto, dict[str, Array]]:
        return self._build(self._feeds, self._stored)

    def lean(self) -> tuple[onnx.ModelProto, dict[str, Array]]:
        """Nameless, and with its weights as inputs, so that equal layers share one session."""
        fed = {
            name: self._file.array(tensor)
            for name, tensor in self._stored.items()
            if math.prod(tensor.dims) > _MOST_ELEMENTS_BUILT_IN and tensor.data_type in _FEEDABLE
        }
        rest = {name: tensor for name, tensor in self._stored.items() if name not in fed}
        model, feeds = self._build({**self._feeds, **fed}, rest)
        graph, numbers = model.graph, {"": ""}

        def numbered(name: str) -> str:
            return numbers.setdefault(name, f"v{len(numbers)}")

        for node in graph.node:
            node.input[:] = map(numbered, list(node.input))
            node.output[:] = map(numbered, list(node.output))
            for field in ("name", "doc_string", "metadata_props"):
                node.ClearField(field)
        for value in (*graph.input, *graph.output):
            value.name = numbered(value.name)
        for tensor in graph.initializer:
            tensor.name = numbered(tensor.name)
        return model, {numbered(name): array for name, array in feeds.items()}

    def _build(
        self, given: Mapping[str, Array], stored: Mapping[str, TensorProto]
    ) -> tuple[onnx.ModelProto, dict[str, Array]]:
        source = self._file.model
        model = onnx.ModelProto(
            ir_version=max(source.ir_version, _LEAST_IR_WITH_PLAIN_INITIALIZERS),
            opset_import=source.opset_import,
            functions=source.functions,
        )
        graph, feeds = model.graph, {name: self._widen(array) for name, array in given.items()}
        graph.name = "piece"
        graph.node.extend(node.proto for node in self._nodes)
        for name, array in feeds.items():
            data_type = helper.np_dtype_to_tensor_dtype(array.dtype)
            graph.input.append(helper.make_tensor_value_info(name, data_type, array.shape))
        for name, tensor in stored.items():
            if self._widened and tensor.data_type == TensorProto.FLOAT16:
                tensor = numpy_helper.from_array(self._widen(self._file.array(tensor)))
            graph.initializer.add().CopyFrom(tensor)
            graph.initializer[-1].name = name
        inner = (name for node in self._nodes for name in node.outputs if name not in self._outputs)
        for listed, names in ((graph.output, self._outputs), (graph.value_info, inner)):
            for name in names:
                if data_type := self._types.get(name, 0):
                    listed.add(name=name).type.tensor_type.elem_type = data_type
                elif name in self._outputs:
                    listed.add(name=name)
        for node in graph.node if self._widened else ():
            for attribute in node.attribute:
                if attribute.name == "to" and attribute.i == TensorProto.FLOAT16:
                    attribute.i = TensorProto.FLOAT
        return with_weights_inside(self._file, model), feeds

    def _widen(self, array: Array) -> Array:
        return array.astype(np.float32) if self._widened and array.dtype == np.float16 else array
