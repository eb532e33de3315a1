"""An ONNX file from any maker, with its nodes in an order in which they can run."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from opcheck.onnx_graph import op_kinds
from opcheck.runtimes.protocol import Array
from opcheck.support.errors import InputError, root_cause

_PROTOBUF_LIMIT = 2**31


@dataclass(frozen=True, eq=False)
class Node:
    """One node of the main graph. A subgraph or a function counts as part of its node."""

    index: int
    name: str
    """The file's name for it, unless that is empty or not unique."""
    proto: onnx.NodeProto
    op_type: str
    inputs: tuple[str, ...]
    """With the values that its subgraphs read from outside."""
    outputs: tuple[str, ...]

    @property
    def op(self) -> str:
        domain = self.proto.domain
        return f"{'onnx' if domain in ('', 'ai.onnx') else domain}.{self.op_type}"


class OnnxFile:
    """Read-only. External weights stay on disk until they are asked for."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = _load(path)
        graph = self.model.graph
        self.stored = {tensor.name: tensor for tensor in graph.initializer}
        """Initializers, and the tensors of Constant nodes."""
        computing = []
        for proto in graph.node:
            holds_tensor = [attribute.name for attribute in proto.attribute] == ["value"]
            if proto.op_type == "Constant" and holds_tensor and len(proto.output) == 1:
                self.stored[proto.output[0]] = proto.attribute[0].t
            else:
                computing.append(proto)
        self.nodes = list(_as_nodes(in_running_order(computing)))
        self.inputs = [value for value in graph.input if value.name not in self.stored]
        self.outputs = list(graph.output)
        self.declared_types = {
            value.name: value.type.tensor_type.elem_type
            for value in (*graph.value_info, *graph.input, *graph.output)
        }
        self.producers = {name: node for node in self.nodes for name in node.outputs}
        self.readers: dict[str, list[Node]] = defaultdict(list)
        self.fixed = set(self.stored)
        """The values that are the same in every run."""
        for node in self.nodes:
            for name in dict.fromkeys(node.inputs):
                self.readers[name].append(node)
            if self.fixed.issuperset(node.inputs) and not op_kinds.is_random(node.proto):
                self.fixed.update(node.outputs)

    @property
    def size(self) -> int:
        """In bytes, with its external data."""
        external = (each for each in tensors_of(self.model.graph) if each.data_location)
        paths = {self.path, *(Path(_external(self.path, each).path) for each in external)}
        return sum(path.stat().st_size for path in paths)

    def array(self, tensor: onnx.TensorProto) -> Array:
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            return _external(self.path, tensor).numpy()
        return ir.serde.deserialize_tensor(tensor).numpy()

    def behind(self, values: Iterable[str], follow: Callable[[str], bool]) -> list[Node]:
        """In order, the producers of the values, and of those of their inputs that one follows."""
        found: set[Node] = set()
        waiting = list(values)
        while waiting:
            node = self.producers.get(waiting.pop())
            if node is not None and node not in found:
                found.add(node)
                waiting += filter(follow, node.inputs)
        return sorted(found, key=lambda node: node.index)

    def downstream(self, starts: Callable[[Node], bool]) -> set[str]:
        """The outputs of the chosen nodes, and all that is computed from their values."""
        reached: set[str] = set()
        for node in self.nodes:
            reads = node.op_type not in op_kinds.SIZE_QUERIES and reached.intersection(node.inputs)
            if reads or starts(node):
                reached.update(node.outputs)
        return reached


def declared_shape(value: onnx.ValueInfoProto) -> tuple[int | str, ...] | None:
    """A dynamic size is its name, which may be empty. None if even the rank is open."""
    if not value.type.tensor_type.HasField("shape"):
        return None
    return tuple(
        size.dim_value if size.HasField("dim_value") and size.dim_value >= 0 else size.dim_param
        for size in value.type.tensor_type.shape.dim
    )


def tensors_of(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    """Every stored tensor, those of attributes and subgraphs too."""
    yield from graph.initializer
    for node in graph.node:
        yield from (each.t for each in node.attribute if each.HasField("t"))
        for subgraph in op_kinds.subgraphs(node):
            yield from tensors_of(subgraph)


def reads(node: onnx.NodeProto) -> list[str]:
    names = [name for name in node.input if name]
    for graph in op_kinds.subgraphs(node):
        own = {value.name for value in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        used = [name for inner in graph.node for name in reads(inner)]
        names += (name for name in (*used, *(v.name for v in graph.output)) if name not in own)
    return names


def in_running_order(nodes: list[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """As near to the given order as can be. Nodes on a cycle come last, for a runtime to reject."""
    producer = {name: at for at, node in enumerate(nodes) for name in node.output if name}
    needs = [{producer[name] for name in reads(node) if name in producer} for node in nodes]
    needed_by = defaultdict(list)
    for at, earlier in enumerate(needs):
        for each in earlier:
            needed_by[each].append(at)
    ready, order = [at for at, earlier in enumerate(needs) if not earlier], []
    while ready:
        order.append(done := heapq.heappop(ready))
        for at in needed_by[done]:
            needs[at].remove(done)
            if not needs[at]:
                heapq.heappush(ready, at)
    return [nodes[at] for at in (*order, *(at for at, earlier in enumerate(needs) if earlier))]


def _as_nodes(protos: list[onnx.NodeProto]) -> Iterator[Node]:
    counts = Counter(proto.name for proto in protos)
    for index, proto in enumerate(protos):
        unique = proto.name and counts[proto.name] == 1
        name = proto.name if unique else f"{proto.name or proto.op_type}#{index}"
        outputs = tuple(filter(None, proto.output))
        yield Node(index, name, proto, proto.op_type, tuple(reads(proto)), outputs)


def _load(path: Path) -> onnx.ModelProto:
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    if path.stat().st_size >= _PROTOBUF_LIMIT:
        raise InputError(
            f"{path} cannot be an ONNX file: above 2 GB, the weights must be external data."
        )
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError as error:
        raise InputError(f"{path} is cut short, corrupt or not an ONNX file.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if not model.graph.output or not model.opset_import:
        raise InputError(f"{path} is cut short or not an ONNX model: it lacks outputs or an opset.")
    for tensor in tensors_of(model.graph):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            _require_data(path, tensor)
    return model


def _require_data(path: Path, tensor: onnx.TensorProto) -> None:
    try:
        external = _external(path, tensor)
        data = Path(external.path)
        if not data.is_file():
            raise InputError(f"{path} keeps its weights in {data}, which is missing.")
        if data.stat().st_size < (external.offset or 0) + external.nbytes:
            raise InputError(f"{data}, which holds the weights of {path}, is cut short.")
        external.numpy()
    except InputError:
        raise
    except (ValueError, OSError) as error:
        raise InputError(f"Cannot read the external data of {path}: {root_cause(error)}") from error


def _external(path: Path, tensor: onnx.TensorProto) -> ir.ExternalTensor:
    """onnx_ir refuses data outside the folder. A model hub's cache links both files elsewhere."""
    found = ir.serde.deserialize_tensor(tensor, path.absolute().parent)
    assert isinstance(found, ir.ExternalTensor)
    data, home = Path(found.path).resolve(), path.resolve().parent
    if data.parent != home:
        return found
    place = data.name, found.offset, found.length, found.dtype
    return ir.ExternalTensor(*place, shape=found.shape, name=tensor.name, base_dir=home)
