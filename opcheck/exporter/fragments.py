"""Other translations for single calls, while every other call of the op keeps its own."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from torch.onnx._internal.exporter import _core, _dispatching, _tensors

from opcheck.fx import tensors
from opcheck.fx.call import Call, op_name

Translation = Callable[[torch.fx.Node], Any]
"""Gives the function that the exporter calls on the node's arguments."""


def with_translations(registry: Any, by_signature: Mapping[str, Translation]) -> Any:
    """A copy of the registry in which calls with these signatures are translated otherwise."""
    _dispatch_by_signature()
    changed = copy.copy(registry)
    changed.opcheck_translations = dict(by_signature)
    return changed


def without_custom(registry: Any) -> Any:
    stock = copy.copy(registry)
    stock.functions = {
        op: [each for each in found if not each.is_custom]
        for op, found in registry.functions.items()
    }
    return stock


def without_op(registry: Any, op: Any) -> Any:
    fewer = copy.copy(registry)
    fewer.functions = {
        name: found for name, found in registry.functions.items() if name != op.name()
    }
    return fewer


def translation_in(registry: Any) -> Translation:
    return lambda node: _dispatching.dispatch(node, registry)[0]


@functools.cache
def _dispatch_by_signature() -> None:
    """The exporter asks a registry only about the op. Other registries behave as before."""
    by_op = _dispatching.dispatch

    def dispatch(node: torch.fx.Node, registry: Any) -> tuple[Any, str]:
        table = getattr(registry, "opcheck_translations", {})
        op = op_name(node.target)
        if any(signature.startswith(op) for signature in table) and (
            translation := table.get(Call.of(node, {})[0].signature)
        ):
            return translation(node), "opcheck's translation is used"
        return by_op(node, registry)

    _dispatching.dispatch = dispatch


@dataclass(frozen=True)
class Fragment:
    """A ``Translation`` that copies an ONNX graph in, whose outputs are the call's used ones."""

    graph: ir.Graph
    slots: tuple[int, ...]
    """For each input of the graph, the call's input that fills it."""

    @classmethod
    def of(cls, model: ir.Model, slots: Sequence[int]) -> "Fragment":
        passes.InlinePass()(model)
        passes.RemoveUnusedNodesPass()(model)
        graph = model.graph
        for value in list(graph.initializers.values()):
            del graph.initializers[str(value.name)]
            if value.const_value is not None:
                constant = ir.node("Constant", [], {"value": value.const_value})
                graph.insert_before(graph[0], constant) if len(graph) else graph.append(constant)
                value.replace_all_uses_with(constant.outputs[0], replace_graph_outputs=True)
        # The exporter renames a call's outputs, so each has to be a value of its own.
        for index, output in enumerate(graph.outputs):
            if output.is_graph_input() or output in list(graph.outputs)[:index]:
                graph.append(alias := ir.node("Identity", [output]))
                graph.outputs[index] = alias.outputs[0]
        passes.NameFixPass()(model)
        return cls(graph, tuple(slots))

    def __call__(self, node: torch.fx.Node) -> Any:
        call, sources = Call.of(node, {})

        def translate(*args: Any, **kwargs: Any) -> Any:
            written = tensors.leaves((node.args, dict(node.kwargs)))
            pairs = zip(written, tensors.leaves((args, kwargs)), strict=True)
            given = {each: value for each, value in pairs if isinstance(each, torch.fx.Node)}
            outputs = self._record([given[sources[slot]] for slot in self.slots], node.name)
            if call.used is None:
                return outputs[0]
            used = dict(zip(call.used, outputs, strict=True))
            return [used.get(index) or ir.Value() for index in range(len(call.output))]

        return translate

    def _record(self, inputs: Sequence[ir.Value], prefix: str) -> list[ir.Value]:
        recorder = _core.current_tracer
        assert recorder is not None
        graph = self.graph.clone()
        for inner in graph.subgraphs():
            for value in inner.inputs:
                value.name = f"{prefix}.{value.name}"
            for value in (*inner.inputs, *inner.outputs):
                value.shape = value.shape if value.shape and value.shape.is_static() else None
        for node in graph.all_nodes():
            node.name = f"{prefix}.{node.name}"
            for value in node.outputs:
                value.name = f"{prefix}.{value.name}"
                if node.graph is graph or not value.is_graph_output():
                    # Its symbols mean nothing here, and the optimizer would trust a wrong claim.
                    value.type = value.shape = None
        for own, value in zip(graph.inputs, inputs, strict=True):
            own.replace_all_uses_with(value)

        # Translations further on use Python's operators on these, which plain values lack.
        for node in list(graph):
            outputs = [_tensors.SymbolicTensor(recorder.opset, name=v.name) for v in node.outputs]
            recorder.nodes.append(
                ir.Node(
                    node.domain,
                    node.op_type,
                    node.inputs,
                    node.attributes.values(),
                    outputs=outputs,
                    version=node.version,
                    name=node.name,
                )
            )
            for old, new in zip(node.outputs, outputs, strict=True):
                old.replace_all_uses_with(new, replace_graph_outputs=True)
            graph.remove(node, safe=True)
        results = list(graph.outputs)
        graph.outputs.clear()
        for value in results:
            value._graph = None
        return results
