"""An ONNX file from any maker, with its nodes in an order in which they can run."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from opcheck.onnx_graph import op_kinds, storage


@dataclass(frozen=True, eq=False)
class Node:
    """One node of a graph, with its subgraphs."""

    index: int
    name: str
    """The file's name for it, unless that is empty or not unique."""
    raw: ir.Node
    op_type: str
    inputs: tuple[str, ...]
    """With the values that its subgraphs read from outside."""
    outputs: tuple[str, ...]
    holder: "Node | None" = None
    """The node in whose subgraph it lies."""

    @property
    def outermost(self) -> "Node":
        return self.holder.outermost if self.holder else self

    @property
    def place(self) -> tuple[int, ...]:
        """To sort the nodes of several subgraphs by."""
        return (*(self.holder.place if self.holder else ()), self.index)

    @property
    def op(self) -> str:
        return f"{self.raw.domain or 'onnx'}.{self.op_type}"

    @property
    def is_random(self) -> bool:
        return op_kinds.is_random(self.raw)

    def input(self, slot: int) -> str:
        """The name of the input at this place of the op's schema. Empty if it is left out."""
        return name_of(self.raw.inputs[slot]) if slot < len(self.raw.inputs) else ""


class OnnxFile:
    """Read-only. It is read at its first use, and external weights when they are asked for."""

    def __init__(
        self, path: Path, model: ir.Model | None = None, holder: Node | None = None
    ) -> None:
        """``model`` is what the file holds, with sorted nodes, if that is in memory already.

        With a ``holder``, it is a subgraph of that node instead.
        """
        self.path = path
        self._given, self._holder = model, holder

    @cached_property
    def model(self) -> ir.Model:
        """Raises ``InputError`` if the file is no ONNX model. Local functions are inlined."""
        if self._given is None:
            return storage.load(self.path)
        if self._holder or not self._given.functions:
            return self._given
        storage.inline_functions(model := self._given.clone())
        return model

    @cached_property
    def inputs(self) -> list[ir.Value]:
        """Those that a run needs."""
        return [value for value in self.model.graph.inputs if value.name not in self.stored]

    @cached_property
    def optional_inputs(self) -> list[ir.Value]:
        """Those that have an initializer, which a run may override. Before IR 4, all have one."""
        listed = self.model.graph.inputs if self.model.ir_version > 3 else ()
        return [value for value in listed if value.name in self.stored]

    @cached_property
    def outputs(self) -> list[ir.Value]:
        return list(self.model.graph.outputs)

    @cached_property
    def input_names(self) -> list[str]:
        return [name_of(value) for value in self.inputs]

    @cached_property
    def output_names(self) -> list[str]:
        return [name_of(value) for value in self.outputs]

    @cached_property
    def stored(self) -> dict[str, ir.TensorProtocol]:
        """Initializers, and the tensors of Constant nodes."""
        graph = self.model.graph
        held = {name: value.const_value for name, value in graph.initializers.items()}
        for node in filter(_is_constant, graph):
            held[name_of(node.outputs[0])] = node.attributes["value"].as_tensor()
        return {name: tensor for name, tensor in held.items() if tensor is not None}

    @cached_property
    def nodes(self) -> list[Node]:
        computing = [raw for raw in self.model.graph if not _is_constant(raw)]
        counts, nodes = Counter(raw.name for raw in computing), []
        for index, raw in enumerate(computing):
            name = raw.name if counts[raw.name] == 1 else None
            name = name or f"{raw.name or raw.op_type}#{index}"
            outputs = tuple(filter(None, map(name_of, raw.outputs)))
            nodes.append(
                Node(index, name, raw, raw.op_type, tuple(reads(raw)), outputs, self._holder)
            )
        return nodes

    @cached_property
    def is_random(self) -> bool:
        return any(node.is_random for node in self.nodes)

    @cached_property
    def producers(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs}

    @cached_property
    def readers(self) -> dict[str, list[Node]]:
        readers = defaultdict(list)
        for node in self.nodes:
            for name in dict.fromkeys(node.inputs):
                readers[name].append(node)
        return readers

    @cached_property
    def fixed(self) -> set[str]:
        """The values that are the same in every run."""
        fixed = set(self.stored)
        for node in self.nodes:
            if fixed.issuperset(node.inputs) and not node.is_random:
                fixed.update(node.outputs)
        return fixed

    @cached_property
    def declared_types(self) -> dict[str, ir.DataType]:
        """Of the tensors that the file declares one for, which may be stale."""
        values = ir.convenience.create_value_mapping(self.model.graph, include_subgraphs=False)
        types = {name: value.type for name, value in values.items()}
        return {n: t.dtype for n, t in types.items() if isinstance(t, ir.TensorType) and t.dtype}

    @property
    def opset(self) -> int:
        return max(self.model.opset_imports.get(domain, 0) for domain in ("", "ai.onnx"))

    @property
    def has_external_data(self) -> bool:
        return bool(storage.data_files(self.model))

    @property
    def size(self) -> int:
        """In bytes, with its external data."""
        return sum(path.stat().st_size for path in {self.path, *storage.data_files(self.model)})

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

    def downstream(
        self, starts: Callable[[Node], bool], not_through: Collection[str] = op_kinds.SIZE_QUERIES
    ) -> set[str]:
        """The outputs of the chosen nodes, and all that is computed from their values."""
        reached: set[str] = set()
        for node in self.nodes:
            reads = node.op_type not in not_through and reached.intersection(node.inputs)
            if reads or starts(node):
                reached.update(node.outputs)
        return reached


def name_of(value: ir.Value | None) -> str:
    return "" if value is None else value.name or ""


def declared_shape(value: ir.Value) -> tuple[int | str, ...] | None:
    """A dynamic size is its name, which may be empty. None if even the rank is open."""
    if value.shape is None or not isinstance(value.type, ir.TensorType):
        return None
    sizes = (size if isinstance(size, int) else str(size.value or "") for size in value.shape)
    return tuple("" if isinstance(size, int) and size < 0 else size for size in sizes)


def declared_dtype(value: ir.Value) -> np.dtype[Any] | None:
    """None if it is no tensor, or if its type is left open."""
    is_typed = isinstance(value.type, ir.TensorType) and value.dtype
    return value.dtype.numpy() if is_typed and value.dtype else None


def reads(node: ir.Node) -> list[str]:
    """The names of its inputs, and of the values that its subgraphs take from outside."""
    names = list(filter(None, map(name_of, node.inputs)))
    for graph in op_kinds.subgraphs(node):
        own = set(map(name_of, own_values(graph)))
        used = [*(name for inner in graph for name in reads(inner)), *map(name_of, graph.outputs)]
        names += (name for name in used if name not in own)
    return names


def own_values(graph: ir.Graph) -> list[ir.Value]:
    made = (value for node in graph for value in node.outputs if value.name)
    return [*graph.inputs, *graph.initializers.values(), *made]


def _is_constant(node: ir.Node) -> bool:
    if node.op_type != "Constant" or len(node.outputs) != 1 or list(node.attributes) != ["value"]:
        return False
    return node.attributes["value"].type == ir.AttributeType.TENSOR
