"""Reading and writing ONNX files. The only place that sees protobuf, for what onnx-ir lacks."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx import numpy_helper
from onnx_ir.passes.common import InlinePass

from opcheck.support.errors import InputError, root_cause

_PROTOBUF_LIMIT = 2**31
_LARGEST_IN_ONE_FILE = 2_000_000_000
_LEAST_EXTERNAL_BYTES = 1024
_LFS_POINTER = b"version https://git-lfs"
_MAP_TYPE = "opcheck.map_type"
"""onnx-ir has no type for maps, so a value keeps its own under this key until it is written."""


class _OnDisk(ir.LazyTensor):
    """External data. It is mapped only while an array of it lives, and can be saved anywhere."""

    def __init__(self, tensor: ir.ExternalTensor, path: Path) -> None:
        place = path, tensor.offset, tensor.nbytes, tensor.dtype
        super().__init__(
            lambda: ir.ExternalTensor(*place, shape=tensor.shape, name=tensor.name),
            tensor.dtype,
            tensor.shape,
            name=tensor.name,
        )
        self.path = path


def load(path: Path) -> ir.Model:
    """With its functions inlined and its nodes in running order. External data stays on disk."""
    proto = _parsed(path)
    try:
        _make_readable(proto.graph)
        model = ir.serde.deserialize_model(proto)
    except (ir.serde.SerdeError, ValueError, IndexError) as error:
        raise InputError(f"{path} is not a valid ONNX model: {root_cause(error)}") from error
    inline_functions(model)
    with contextlib.suppress(ValueError):  # A cycle is left for the runtime to reject.
        model.graph.sort()
    for graph in model.graphs():
        for value in graph.initializers.values():
            if isinstance(value.const_value, ir.ExternalTensor):
                value.const_value = _on_disk(path, value.const_value)
        for node in graph:
            for name, attribute in list(node.attributes.items()):
                if isinstance(attribute.value, ir.ExternalTensor):
                    node.attributes[name] = ir.AttrTensor(name, _on_disk(path, attribute.value))
    return model


def inline_functions(model: ir.Model) -> None:
    """Those that cannot be inlined, such as recursive ones, stay calls."""
    for function in model.functions.values():
        # ONNX demands that both opsets define the function's ops alike.
        shared = function.opset_imports.keys() & model.opset_imports.keys()
        function.opset_imports.update({domain: model.opset_imports[domain] for domain in shared})
    with contextlib.suppress(ir.passes.PassError, ir.passes.InvariantError, ValueError):
        if model.functions:
            InlinePass()(model)


def save(model: ir.Model, path: Path, external: bool = False) -> None:
    """Large weights go to ``NAME.data`` if that is asked for, or if one file cannot hold them."""
    external = external or weight_bytes(model) > _LARGEST_IN_ONE_FILE
    values = [value for graph in model.graphs() for value in graph.initializers.values()]
    tensors = [value.const_value for value in values]
    large = [
        (value, tensor)
        for value, tensor in zip(values, tensors, strict=True)
        if external and tensor is not None and tensor.dtype != ir.DataType.STRING
        if tensor.nbytes >= _LEAST_EXTERNAL_BYTES
    ]
    try:
        if large:
            written = ir.external_data.convert_tensors_to_external(
                [tensor for _, tensor in large], path.parent, f"{path.name}.data"
            )
            for (value, _), reference in zip(large, written, strict=True):
                value.const_value = reference
        path.write_bytes(serialized(model))
    finally:
        for value, tensor in large:
            value.const_value = tensor


def serialized(model: ir.Model) -> bytes:
    proto = ir.serde.serialize_model(model)
    for value in (*proto.graph.input, *proto.graph.output, *proto.graph.value_info):
        for entry in [entry for entry in value.metadata_props if entry.key == _MAP_TYPE]:
            value.type.ParseFromString(bytes.fromhex(entry.value))
            value.metadata_props.remove(entry)
    return bytes(proto.SerializeToString())


def holds_map(value: ir.Value) -> bool:
    """Whether it is declared as a map, or as a sequence of maps."""
    return _MAP_TYPE in value.metadata_props


def data_files(model: ir.Model) -> set[Path]:
    on_disk = (each for each in _tensors(model) if isinstance(each, _OnDisk | ir.ExternalTensor))
    return {Path(each.path) for each in on_disk}


def weight_bytes(model: ir.Model) -> int:
    return sum(each.nbytes for each in _tensors(model) if each.dtype != ir.DataType.STRING)


def _tensors(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    for graph in model.graphs():
        held = [value.const_value for value in graph.initializers.values()]
        attributes = (each for node in graph for each in node.attributes.values())
        held += (each.value for each in attributes if each.type == ir.AttributeType.TENSOR)
        yield from (tensor for tensor in held if tensor is not None)


def _parsed(path: Path) -> onnx.ModelProto:
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    if path.stat().st_size >= _PROTOBUF_LIMIT:
        raise InputError(
            f"{path} cannot be an ONNX file: above 2 GB, the weights must be external data."
        )
    try:
        _refuse_pointer(path)
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError as error:
        raise InputError(f"{path} is cut short, corrupt or not an ONNX file.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if not model.graph.output or not model.opset_import:
        raise InputError(f"{path} is cut short or not an ONNX model: it lacks outputs or an opset.")
    return model


def _refuse_pointer(path: Path) -> None:
    with path.open("rb") as stream:
        if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise InputError(f"{path} is a Git LFS pointer. Fetch the file with: git lfs pull")


def _on_disk(path: Path, tensor: ir.ExternalTensor) -> _OnDisk:
    """Data must lie in the model's folder. A model hub's cache links both files to another."""
    named = path.parent / tensor.location
    try:
        data = named.resolve()
        if not any(data.is_relative_to(h) for h in (path.parent.resolve(), path.resolve().parent)):
            raise InputError(f"{path} keeps its weights in {named}, outside its own folder.")
        if not data.is_file():
            raise InputError(f"{path} keeps its weights in {named}, which is missing.")
        _refuse_pointer(named)
        if data.stat().st_size < (tensor.offset or 0) + tensor.nbytes:
            raise InputError(f"{named}, which holds the weights of {path}, is cut short.")
    except InputError:
        raise
    except (ValueError, TypeError, OSError) as error:
        raise InputError(f"Cannot read the external data of {path}: {root_cause(error)}") from error
    return _OnDisk(tensor, data)


def _make_readable(graph: onnx.GraphProto) -> None:
    """onnx-ir knows neither sparse tensors nor maps."""
    graph.initializer.extend(map(_dense, graph.sparse_initializer))
    del graph.sparse_initializer[:]
    for value in (*graph.input, *graph.output, *graph.value_info):
        if value.type.HasField("map_type") or value.type.sequence_type.elem_type.HasField(
            "map_type"
        ):
            value.metadata_props.add(key=_MAP_TYPE, value=value.type.SerializeToString().hex())
            value.ClearField("type")
    for attribute in (each for node in graph.node for each in node.attribute):
        if attribute.name == "sparse_value":
            attribute.CopyFrom(onnx.helper.make_attribute("value", _dense(attribute.sparse_tensor)))
        elif attribute.HasField("g"):
            _make_readable(attribute.g)


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    values, indices = map(numpy_helper.to_array, (sparse.values, sparse.indices))
    if math.prod(sparse.dims) * values.itemsize >= _PROTOBUF_LIMIT:
        raise ValueError(f"the sparse tensor {sparse.values.name} is over 2 GB when it is dense")
    dense = np.zeros(sparse.dims, values.dtype)
    if indices.ndim == 1:
        dense.flat[indices] = values
    else:
        dense[tuple(indices.T)] = values
    return numpy_helper.from_array(dense, sparse.values.name)
