"""Writing nodes another way, in place: by a function's body, or as an older opset has them."""

import contextlib
import copy
from collections.abc import Callable, Mapping
from typing import Any

import onnx
import onnx_ir as ir
from onnx import defs, helper, version_converter
from onnx_ir.passes import common as passes

from opcheck.onnx_graph import storage
from opcheck.onnx_graph.file import own_values

_DOMAIN = "opcheck"
_DEEPEST_DEFINITION = 8
_LARGEST_ARGUMENT = 64

OlderForm = Callable[[ir.Node], onnx.FunctionProto | None]


class NoOlderForm(Exception):
    """A node cannot be written in an opset."""


def expand(model: ir.Model, bodies: Mapping[ir.Node, onnx.FunctionProto]) -> None:
    """Each body takes its node's place, and inherits its line."""
    for number, (node, body) in enumerate(bodies.items()):
        if schema := schema_of(node, model.opset_imports.get("", 1)):
            for name, formal in schema.attributes.items():
                if name not in node.attributes and formal.default_value.name:
                    node.attributes.add(ir.serde.deserialize_attribute(formal.default_value))
        body = copy.deepcopy(body)
        del body.output[len(node.outputs) :], body.opset_import[:]
        for at, value in enumerate(node.outputs):
            body.output[at] = body.output[at if value.name else 0]
        function = ir.serde.deserialize_function(body)
        for inner in function.all_nodes():
            inner.name = f"{node.name}_{inner.op_type}"
        node.domain, node.op_type = function.domain, function.name = _DOMAIN, str(number)
        model.functions[function.identifier()] = function
    storage.inline_functions(model)
    passes.NameFixPass()(model)


def schema_of(node: ir.Node, opset: int) -> defs.OpSchema | None:
    with contextlib.suppress(defs.SchemaError):
        schema = defs.get_schema(node.op_type, opset, node.domain)
        return None if schema.deprecated or node.domain else schema
    return None


def definition(node: ir.Node, opset: int) -> onnx.FunctionProto | None:
    """The standard's own definition of the op by others, if it has one."""
    schema: Any = schema_of(node, opset)
    if not schema:
        return None
    # Some bodies are given only for an opset after the op's own.
    plain, typed = schema.function_opset_versions, schema.context_dependent_function_opset_versions
    version = min({*plain, *typed}, key=lambda each: (each > opset, abs(each - opset)), default=0)
    if version in plain:
        body = schema.get_function_with_opset_version(version)
    elif version and all(value.type for value in node.inputs if value):
        types = (ir.serde.serialize_value(v or ir.Value(name="")).type for v in node.inputs)
        call = ir.serde.serialize_node(node).SerializeToString()
        body = schema.get_context_dependent_function_with_opset_version(
            version, call, [each.SerializeToString() for each in types]
        )
    else:
        return None
    function = onnx.FunctionProto.FromString(body)
    return function if function.node else None


def infer_types(model: ir.Model) -> None:
    passes.ShapeInferencePass(check_type=False, strict_mode=False)(model)


def folded(model: ir.Model, most_elements: int = 1024) -> ir.Model:
    """Without the nodes whose result is fixed, and so without most sequences."""
    from onnxscript import optimizer

    storage.inline_functions(model)
    for _ in range(2):  # A folded shape lets more be inferred.
        infer_types(model)
        optimizer.fold_constants(
            model,
            onnx_shape_inference=True,
            input_size_limit=most_elements,
            output_size_limit=most_elements,
        )
        passes.RemoveUnusedNodesPass()(model)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.OutputFixPass()(model)
    passes.NameFixPass()(model)
    return model


def without_float64(model: ir.Model) -> bool:
    """Only the inputs and outputs keep it. Says whether there was any inside."""
    wide, narrow, graph = ir.DataType.DOUBLE, ir.DataType.FLOAT, model.graph
    had_any = False

    def narrowed(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        return ir.Tensor(tensor.numpy().astype("float32"), name=tensor.name)

    for node in graph.all_nodes():
        for name, each in list(node.attributes.items()):
            if name in ("to", "dtype", "stash_type") and each.value == wide:
                node.attributes[name], had_any = ir.AttrInt64(name, narrow), True
            elif each.type == ir.AttributeType.TENSOR and each.value.dtype == wide:
                node.attributes[name], had_any = ir.AttrTensor(name, narrowed(each.value)), True
    ends = {v for v in (*graph.inputs, *graph.outputs) if v.dtype == wide and not v.const_value}
    for value in (value for each in model.graphs() for value in own_values(each)):
        if value.const_value is not None and value.const_value.dtype == wide:
            value.const_value, had_any = narrowed(value.const_value), True
        if value.dtype == wide and value not in ends.intersection(graph.inputs):
            value.type = ir.TensorType(narrow)
    for value in ends.intersection(graph.inputs):
        uses, cast = value.uses(), ir.node("Cast", [value], {"to": narrow})
        graph.insert_before(graph[0], cast)
        for user, slot in uses:
            user.replace_input_with(slot, cast.outputs[0])
    for at, value in enumerate(graph.outputs):
        if value in ends and value.producer():
            end = ir.Value(name=value.name, type=ir.TensorType(wide), shape=value.shape)
            value.name = f"{value.name}_in_float32"
            graph.append(ir.node("Cast", [value], {"to": wide}, outputs=[end]))
            graph.outputs[at] = end
    passes.NameFixPass()(model)
    return had_any or bool(ends)


def lower_opset(model: ir.Model, opset: int, otherwise: OlderForm | None = None) -> None:
    """Node by node, since ONNX's converter gives up on a whole file for one op, and drops lines.

    With ``otherwise``, an op may become several: those that it gives, or the op's definition.
    """
    own = model.opset_imports[""]
    storage.inline_functions(model)
    settled: set[ir.Node] = set()
    for _ in range(_DEEPEST_DEFINITION):
        nodes = [n for n in model.graph.all_nodes() if not n.domain and n not in settled]
        if not (changed := [node for node in nodes if not _keep(node, own, opset)]):
            break
        settled.update(nodes)
        infer_types(model)
        found = ((n, _converted(n, own, opset) or (otherwise and otherwise(n))) for n in changed)
        older = {node: body for node, body in found if body}
        before = set(model.graph.all_nodes())
        expand(model, older)
        settled.update(set(model.graph.all_nodes()) - before)
        defined = {}
        for node in (node for node in changed if node not in older):
            if not (body := definition(node, own) if otherwise else None):
                raise NoOlderForm(f"{node.op_type} cannot be written like this in opset {opset}")
            defined[node] = body
        expand(model, defined)
    model.opset_imports[""] = opset
    passes.RemoveUnusedOpsetsPass()(model)


def _keep(node: ir.Node, own: int, opset: int) -> bool:
    """Most revisions only add dtypes, or attributes whose default is the old behaviour."""
    new, old = schema_of(node, own), schema_of(node, opset)
    if not new or (old and old.since_version == new.since_version):
        return True
    if not old or len(node.inputs) > old.max_input or len(node.outputs) > old.max_output:
        return False
    formals = new.attributes
    if any(
        name not in formals or formals[name].default_value != formal.default_value
        for name, formal in old.attributes.items()
    ):
        return False
    added = [name for name in node.attributes if name not in old.attributes and name in formals]
    for name in added:
        default = formals[name].default_value
        if not default.name or helper.get_attribute_value(default) != helper.get_attribute_value(
            ir.serde.serialize_attribute(node.attributes[name])
        ):
            return False
    for name in added:
        del node.attributes[name]
    return True


def _converted(node: ir.Node, own: int, opset: int) -> onnx.FunctionProto | None:
    read = list(dict.fromkeys(value for value in node.inputs if value))
    known = {value.name: ir.convenience.get_const_tensor(value) for value in read}
    small = {name: t for name, t in known.items() if t is not None and t.size <= _LARGEST_ARGUMENT}
    graph = helper.make_graph(
        [call := ir.serde.serialize_node(node)],
        "node",
        [ir.serde.serialize_value(value) for value in read if value.name not in small],
        [ir.serde.serialize_value(value) for value in node.outputs if value.name],
        [onnx.numpy_helper.from_array(tensor.numpy(), name) for name, tensor in small.items()],
    )
    try:
        alone = helper.make_model(graph, opset_imports=[helper.make_opsetid("", own)])
        graph = version_converter.convert_version(alone, opset).graph
    except (RuntimeError, ValueError, version_converter.ConvertError):
        return None
    added = [each for each in graph.initializer if each.name not in small]
    constants = [helper.make_node("Constant", [], [each.name], value=each) for each in added]
    # A function's inputs have distinct names, which a node's need not have.
    inputs = [n if n and n not in call.input[:at] else f"_{at}" for at, n in enumerate(call.input)]
    return helper.make_function("", "", inputs, call.output, [*constants, *graph.node], [])
