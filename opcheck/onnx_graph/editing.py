"""Writing a changed copy of a file."""

from pathlib import Path

import onnx
from onnx import helper

from opcheck.onnx_graph import op_kinds
from opcheck.onnx_graph.file import OnnxFile, in_running_order, reads, tensors_of
from opcheck.onnx_graph.pieces import save_with_external_data, with_weights_inside

_LARGEST_IN_ONE_FILE = 2_000_000_000


class Edit:
    """Changes to a file. What no output needs any more is left out of the copy."""

    def __init__(self, file: OnnxFile) -> None:
        self._file = file
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []
        self.keeps_declarations = True
        self._disowned: set[str] = set()
        self._aliases: dict[str, str] = {}
        self._definitions: list[onnx.ModelProto] = []

    def disown(self, name: str) -> str:
        """A new node will make this value. Gives the name that the old node's result gets."""
        self._disowned.add(name)
        return f"{name}_before_mending"

    def alias(self, name: str, source: str) -> None:
        if any(value.name == name for value in self._file.outputs):
            self.nodes.append(helper.make_node("Identity", [source], [name], f"{source}_as_{name}"))
        else:
            self._aliases[name] = source

    def take_definitions(self, model: onnx.ModelProto) -> None:
        """The opsets and functions of a model that new nodes come from."""
        self._definitions.append(model)

    def save(self, path: Path) -> None:
        file, model = self._file, onnx.ModelProto()
        for field, value in file.model.ListFields():
            if field.name != "graph":
                model.MergeFrom(onnx.ModelProto(**{field.name: value}))
        old, graph = file.model.graph, model.graph
        nodes, needed = self._live_nodes()
        graph.name, graph.doc_string = old.name, old.doc_string
        graph.node.extend(nodes)
        graph.initializer.extend(t for t in (*old.initializer, *self.weights) if t.name in needed)
        graph.sparse_initializer.extend(old.sparse_initializer)
        graph.input.extend(v for v in old.input if v.name in needed or v.name not in file.stored)
        graph.output.extend(old.output)
        if self.keeps_declarations:
            kept = needed - self._disowned
            graph.value_info.extend(value for value in old.value_info if value.name in kept)
        self._define(model)
        was_external = any(each.data_location for each in tensors_of(old))
        size = sum(each.ByteSize() for each in tensors_of(with_weights_inside(file, model).graph))
        if was_external or size > _LARGEST_IN_ONE_FILE:
            save_with_external_data(model, path)
        else:
            onnx.save(model, path, format="protobuf")

    def _live_nodes(self) -> tuple[list[onnx.NodeProto], set[str]]:
        nodes = [self._copy(node, is_old=True) for node in self._file.model.graph.node]
        nodes += (self._copy(node, is_old=False) for node in self.nodes)
        needed, live = {value.name for value in self._file.outputs}, []
        for node in reversed(in_running_order(nodes)):
            if needed.intersection(node.output):
                live.append(node)
                needed.update(reads(node))
        return live[::-1], needed

    def _copy(self, node: onnx.NodeProto, is_old: bool) -> onnx.NodeProto:
        copy = onnx.NodeProto()
        copy.CopyFrom(node)
        for inner in op_kinds.nested(copy):
            inner.input[:] = [self._resolved(name) for name in inner.input]
        if is_old:
            copy.output[:] = [self.disown(n) if n in self._disowned else n for n in node.output]
        return copy

    def _resolved(self, name: str) -> str:
        return self._resolved(self._aliases[name]) if name in self._aliases else name

    def _define(self, model: onnx.ModelProto) -> None:
        domains = {inner.domain for node in model.graph.node for inner in op_kinds.nested(node)}
        for other in self._definitions:
            known = {(each.domain, each.name) for each in model.functions}
            used = any(each.domain in domains for each in other.functions)
            new = [
                each for each in other.functions if used and (each.domain, each.name) not in known
            ]
            model.functions.extend(new)
            imported = {each.domain for each in model.opset_import}
            wanted = (each for each in other.opset_import if new or each.domain in domains)
            model.opset_import.extend(each for each in wanted if each.domain not in imported)
            if new:
                model.ir_version = max(model.ir_version, other.ir_version)
