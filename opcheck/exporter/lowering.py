"""One call as an ONNX model of its own, made by the exporter's own translation."""

import copy
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import onnx
import onnx_ir as ir
import onnxscript
import torch

from opcheck.exporter import compat
from opcheck.exporter.steps import Exporter
from opcheck.fx import tensors
from opcheck.fx.call import Call, Slot
from opcheck.fx.graph import Graph
from opcheck.support.errors import UnsupportedTorchError, root_cause

_LONGEST_TEXT = 4000


@dataclass(frozen=True)
class Lowered:
    """The ONNX of one call."""

    declared: onnx.ModelProto
    """With the output types and shapes that the exporter claims."""
    scalar_dtypes: tuple[Any, ...]
    ops: tuple[str, ...]

    @cached_property
    def runnable(self) -> bytes:
        """Without those claims, so that the runtime shows what it really computes."""
        bare = onnx.ModelProto()
        bare.CopyFrom(self.declared)
        for output in bare.graph.output:
            output.ClearField("type")
        return bytes(bare.SerializeToString())

    @cached_property
    def text(self) -> str:
        return onnx.printer.to_text(self.declared.graph)[:_LONGEST_TEXT]

    def feeds(self, values: Sequence[Any]) -> dict[str, Any]:
        return {
            f"input_{index}": tensors.to_array(value, dtype)
            for index, (value, dtype) in enumerate(zip(values, self.scalar_dtypes, strict=True))
        }


@compat.set_onnx_exporting_flag
def lower(call: Call, exporter: Exporter) -> Lowered:
    """Raises what the exporter would raise on this call."""
    graph = ir.Graph([], [], nodes=[], name="node")
    model = ir.Model(graph, ir_version=compat.ONNX_IR_VERSION, producer_name="opcheck")
    fx_graph, subgraphs = one_call_graph(call)
    _translate(fx_graph, subgraphs, graph, model, exporter)

    # An identity translation returns its input, renamed, and a runtime needs distinct names.
    for index, output in enumerate(graph.outputs):
        if output.is_graph_input() or output in list(graph.outputs)[:index]:
            graph.append(copy := ir.node("Identity", [output]))
            copy.outputs[0].type, copy.outputs[0].shape = output.type, output.shape
            copy.version = exporter.registry.opset_version
            graph.outputs[index] = copy.outputs[0]
    compat.add_opset_imports(model)
    model.opset_imports.setdefault("", exporter.registry.opset_version)
    graph = exporter.convert(model).graph
    for kind, values in (("input", graph.inputs), ("output", graph.outputs)):
        for index, value in enumerate(values):
            value.name = f"{kind}_{index}"

    nodes = list(graph.all_nodes())
    for node in nodes:
        node.metadata_props.clear()
    return Lowered(
        declared=ir.to_proto(model),
        scalar_dtypes=tuple(value.dtype and value.dtype.numpy() for value in graph.inputs),
        ops=tuple(dict.fromkeys(node.op_type for node in nodes)),
    )


def require_lowering(exporter: Exporter) -> None:
    """If the simplest call cannot be lowered, that is no node's fault: torch has changed."""
    target, value = torch.ops.aten.neg.default, torch.empty(2, device="meta")
    plain = Exporter({})
    plain.registry = copy.copy(exporter.registry)
    plain.registry.functions = {}
    try:
        plain.registry.register_op(target, lambda x: onnxscript.opset18.Neg(x))
        plain.opset = plain.registry.opset_version
        lower(Call(target, (Slot(0),), {}, (value,), value, None), plain)
    except Exception as error:
        raise UnsupportedTorchError(
            f"opcheck cannot lower single nodes with torch {torch.__version__}"
            f" ({root_cause(error)}). It supports torch {compat.SUPPORTED_TORCH}."
        ) from error


def one_call_graph(call: Call) -> tuple[torch.fx.Graph, dict[str, Graph]]:
    graph = torch.fx.Graph()
    subgraphs: dict[str, Graph] = {}

    def add(opcode: str, target: Any, value: Any, args: Any = (), kwargs: Any = None) -> Any:
        node = graph.create_node(opcode, target, args, kwargs)
        node.meta.update(val=value, nn_module_stack={})
        return node

    def attach(argument: Any) -> Any:
        if not isinstance(argument, Graph):
            return argument
        name = f"subgraph_{len(subgraphs)}"
        subgraphs[name] = argument
        return add("get_attr", name, None)

    slots = [add("placeholder", f"input_{i}", value) for i, value in enumerate(call.inputs)]
    node = add("call_function", call.target, call.output, *call.map_arguments(attach).bind(slots))
    if call.used is None:
        graph.output(call.select(None if call.output is None else node))
    else:
        # Taking the items here too keeps an ONNX sequence from being an output.
        graph.output(
            [add("call_function", operator.getitem, call.output[i], (node, i)) for i in call.used]
        )
    return graph, subgraphs


def _translate(
    fx_graph: torch.fx.Graph,
    subgraphs: dict[str, Graph],
    into: ir.Graph | ir.Function,
    model: ir.Model,
    exporter: Exporter,
) -> None:
    functions = {}
    for name, subgraph in subgraphs.items():
        function = functions[name] = ir.Function(
            compat.LOCAL_FUNCTION_DOMAIN,
            f"{name}_{len(model.functions)}",
            graph=ir.Graph((), (), nodes=()),
            attributes=(),
        )
        model.functions[function.identifier()] = function
        inner = {str(node.target): graph for node, graph in subgraph.subgraphs.items()}
        _translate(subgraph.module.graph, inner, function, model, exporter)
    compat.translate_graph(
        fx_graph,
        model,
        graph_like=into,
        owned_graphs=functions,
        lower="at_conversion",
        registry=exporter.registry,
    )
