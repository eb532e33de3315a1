"""Writing a changed copy of a file."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx import version_converter

from opcheck.onnx_graph import storage
from opcheck.onnx_graph.building import GraphBuilder, declare_like, unchanged
from opcheck.onnx_graph.file import OnnxFile, name_of, own_values, reads

_ANNOTATION = "quant_parameter_tensor_names"


class Edit(GraphBuilder):
    """New nodes and weights for a file. What no output needs any more is left out of the copy."""

    def __init__(self, file: OnnxFile) -> None:
        super().__init__()
        self._file = file
        self.keeps_declarations = True
        self.inputs: list[str] = []
        self.outputs: list[str] = []
        """Names that come after the file's own. ``declare`` gives them their types."""
        self._disowned: set[str] = set()
        self._aliases: dict[str, str] = {}
        self._definitions: list[ir.Model] = []

    def disown(self, name: str) -> str:
        """A new node will make this value. Gives the name that the old node's result gets."""
        self._disowned.add(name)
        return self._former(name)

    def alias(self, name: str, source: str) -> None:
        """The readers of a value get another one."""
        if name in self._file.output_names:
            self.add("Identity", [source], [name], f"{source}_as_{name}")
        else:
            self._aliases[name] = source

    def take_definitions(self, model: ir.Model) -> None:
        """The opsets and functions of a model that new nodes come from."""
        self._definitions.append(model)

    def save(self, path: Path) -> None:
        storage.save(self.edited(), path, external=self._file.has_external_data)

    def edited(self) -> ir.Model:
        file, built = self._file, GraphBuilder()
        old = file.model.graph
        declared = {name_of(value): value for value in own_values(old)}
        outputs = [*file.output_names, *self.outputs]
        needed = self._needed(outputs, declared)
        for nodes, write in ((old, self._former), (self.nodes, unchanged)):
            for node in nodes:
                if any(write(name_of(value)) in needed for value in node.outputs):
                    built.copy(node, self._resolved, write)
        weights = [(self._former(name), value) for name, value in old.initializers.items()]
        for name, value in (*weights, *self.values.items()):
            if name in needed and value.const_value is not None:
                built.store(name, value.const_value)
        inputs = [n for n in map(name_of, old.inputs) if n in needed or n not in file.stored]
        inputs += self.inputs
        for name in (*built.values, *inputs, *outputs):
            is_kept = self.keeps_declarations and name not in self._disowned
            if name in self.values and self.values[name].type is not None:
                declare_like(built.value(name), self.values[name])
            elif name in declared and (is_kept or name in inputs or name in outputs):
                declare_like(built.value(name), declared[name])
        if file.model.ir_version < 4:  # Every initializer had to be an input then.
            for name, value in built.values.items():
                if (tensor := value.const_value) is not None and name not in inputs:
                    inputs.append(name)
                    built.declare(name, tensor.dtype, tensor.shape.numpy())
        return self._described(built.model(file.model, inputs, outputs))

    def _needed(self, outputs: Sequence[str], declared: dict[str, ir.Value]) -> set[str]:
        old = self._file.model.graph
        makers = {self._former(name_of(value)): node for node in old for value in node.outputs}
        makers |= {name_of(value): node for node in self.nodes for value in node.outputs}
        needed, waiting = set[str](), list(outputs)
        while waiting:
            if (name := waiting.pop()) not in needed:
                needed.add(name)
                waiting += map(self._resolved, reads(makers[name])) if name in makers else ()
                waiting += (
                    declared[name].meta.get(_ANNOTATION, {}).values() if name in declared else ()
                )
        return needed

    def _former(self, name: str) -> str:
        return f"{name}_before_mending" if name in self._disowned else name

    def _resolved(self, name: str) -> str:
        return self._resolved(self._aliases[name]) if name in self._aliases else name

    def _described(self, model: ir.Model) -> ir.Model:
        old = self._file.model
        for field in ("producer_name", "producer_version", "domain", "model_version", "doc_string"):
            setattr(model, field, getattr(old, field))
        model.metadata_props.update(old.metadata_props)
        model.graph.metadata_props.update(old.graph.metadata_props)
        model.graph.doc_string = old.graph.doc_string
        domains = {node.domain for node in model.graph.all_nodes()}
        for other in self._definitions:
            if calls := any(each.domain in domains for each in other.functions.values()):
                model.functions.update({**other.functions, **model.functions})
                model.ir_version = max(model.ir_version, other.ir_version)
            for domain, version in other.opset_imports.items():
                if calls or domain in domains:
                    model.opset_imports.setdefault(domain, version)
        with contextlib.suppress(ValueError):  # A cycle is left for the runtime to reject.
            model.graph.sort()
        return model


def with_opset(file: OnnxFile, opset: int, path: Path) -> OnnxFile:
    """A copy at ``path``. Raises ``RuntimeError`` or ``ValueError`` if ONNX cannot convert it."""
    storage.save(file.model, path, external=True)
    # The weights are external, so the converter passes them by.
    model = version_converter.convert_version(onnx.load(path, load_external_data=False), opset)
    path.write_bytes(model.SerializeToString())
    return OnnxFile(path)
