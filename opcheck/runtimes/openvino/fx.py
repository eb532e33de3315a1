"""OpenVINO, straight from FX through its PyTorch front end. This worker does import torch."""

import io
import operator
import pkgutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.fx.node import map_aggregate

from opcheck.runtimes.openvino.device import Device, ov, session_of, text_of
from opcheck.runtimes.openvino.fx_format import MemoryFormat, NodeSpec, Ref, TensorSpec
from opcheck.runtimes.protocol import Description, Optimization, RuntimeFailure, Session

BLOB_SUFFIX = ".blob"
_SCALAR_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float32}


class OpenVinoFx:
    def __init__(self, options: Mapping[str, str]) -> None:
        self._device = Device(options)

    def describe(self) -> Description:
        return self._device.describe()

    def load(self, model: bytes | str, optimization: Optimization) -> Session:
        if isinstance(model, str) and model.endswith(BLOB_SUFFIX):
            return session_of(self._device.import_blob(Path(model)), by_name=False)
        return session_of(self._compile(model), by_name=False)

    def write_blob(self, model: str, blob: str) -> None:
        stream = io.BytesIO()
        self._compile(model).export_model(stream)
        Path(blob).write_bytes(stream.getbuffer())

    def _compile(self, model: bytes | str) -> Any:
        # opcheck itself wrote this pickle.
        source = io.BytesIO(model) if isinstance(model, bytes) else model
        nodes = torch.load(source, weights_only=False, mmap=isinstance(model, str))
        try:
            converted = _convert(nodes)
        except Exception as error:
            _, missing, ops = str(error).partition("No conversion rule found for operations:")
            text = f"there is no rule for {ops.split()[0]}" if missing else text_of(error)
            raise RuntimeFailure("untranslatable", text) from None
        return self._device.compile(converted)


def _convert(nodes: Sequence[NodeSpec]) -> Any:
    from openvino.frontend.pytorch.fx_decoder import TorchFXPythonDecoder

    inputs = [_as_tensor(node.value) for node in nodes if node.opcode == "placeholder"]
    decoder = TorchFXPythonDecoder(
        _graph_module(nodes),
        input_shapes=[
            [
                -1 if dynamic else size
                for size, dynamic in zip(spec.shape, spec.dynamic, strict=True)
            ]
            for spec in inputs
        ],
        input_types=[spec.dtype for spec in inputs],
    )
    front_end = ov.frontend.FrontEndManager().load_by_framework("pytorch")
    return front_end.convert(front_end.load(decoder))


def _graph_module(nodes: Sequence[NodeSpec]) -> torch.fx.GraphModule:
    graph, owner = torch.fx.Graph(), torch.nn.Module()
    built: dict[str, torch.fx.Node] = {}

    def argument(item: Any) -> Any:
        if isinstance(item, MemoryFormat):
            return pkgutil.resolve_name(item.name)
        return built[item.name] if isinstance(item, Ref) else item

    for spec in nodes:
        target = spec.name
        if spec.opcode == "get_attr":
            is_subgraph = isinstance(spec.target, list)
            setattr(owner, target, _graph_module(spec.target) if is_subgraph else spec.target)
        elif spec.opcode == "call_function":
            target = _resolve(spec.target)
        args, kwargs = map_aggregate((spec.args, spec.kwargs), argument)
        node = built[spec.name] = graph.create_node(spec.opcode, target, args, kwargs, spec.name)
        if spec.value is not None:
            node.meta["val"] = map_aggregate(spec.value, _metadata)
    return torch.fx.GraphModule(owner, graph)


def _resolve(op: str) -> Any:
    if op.startswith(("operator.", "math.", "torch.", "builtins.")):
        return pkgutil.resolve_name(op)
    try:
        return operator.attrgetter(op)(torch.ops)
    except AttributeError:
        raise NotImplementedError(f"{op} is not one of PyTorch's own ops") from None


def _metadata(value: Any) -> Any:
    if not isinstance(value, TensorSpec):
        return value
    return torch.empty_strided(value.shape, value.stride, dtype=value.dtype, device="meta")


def _as_tensor(value: Any) -> TensorSpec:
    is_tensor = isinstance(value, TensorSpec)
    return value if is_tensor else TensorSpec(_SCALAR_DTYPES[type(value)], (), (), ())
