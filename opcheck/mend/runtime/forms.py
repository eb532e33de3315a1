"""Other ways to write one ONNX node. None need be right or run: each is tried in the runtime."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from opcheck.onnx_graph import rewriting

Form = tuple[str, onnx.FunctionProto]
"""What was done, and the nodes that take the place of the old one."""

_T = ir.DataType
_END = 2**62
_SMALL = (_T.BOOL, _T.INT8, _T.UINT8, _T.INT16, _T.UINT16)
_CASTS = (
    ((_T.FLOAT16, _T.BFLOAT16), _T.FLOAT, ""),
    (_SMALL, _T.INT32, ""),
    ((_T.INT32, _T.UINT32), _T.INT64, ""),
    (_SMALL, _T.FLOAT, ""),
    ((_T.INT32, _T.UINT32), _T.DOUBLE, ""),
    ((_T.INT64,), _T.DOUBLE, ", which is exact up to 2**53"),
    ((_T.INT64,), _T.INT32, ", which is exact up to 2**31"),
    ((_T.INT64, _T.INT32), _T.FLOAT, ", which is exact up to 2**24"),
    ((_T.DOUBLE,), _T.FLOAT, ", with that dtype's precision"),
)


class _Body:
    """``body.Add(x, 1.0)`` adds a node. A float has the node's dtype, and an int is an int64."""

    def __init__(self, node: ir.Node) -> None:
        self.node, self.nodes = node, list[onnx.NodeProto]()
        self.inputs = [f"in{at}" if value else "" for at, value in enumerate(node.inputs)]
        self.first: Any = next(iter(node.inputs), None)

    def __getattr__(self, op_type: str) -> Callable[..., str]:
        def add(*inputs: Any, **attributes: Any) -> str:
            read, name = list(map(self._name, inputs)), f"v{len(self.nodes)}"
            self.nodes.append(helper.make_node(op_type, read, [name], **attributes))
            return name

        return add

    def again(self, *inputs: Any, op_type: str = "", **changed: Any) -> str:
        """The node's own op or another, with its attributes."""
        own = ir.serde.serialize_node(self.node).attribute
        attributes = {each.name: helper.get_attribute_value(each) for each in own} | changed
        return str(getattr(self, op_type or self.node.op_type)(*inputs, **attributes))

    def fixed(self, slot: int) -> Any:
        value = self.node.inputs[slot] if slot < len(self.node.inputs) else None
        return value.const_value.numpy().tolist() if value and value.const_value else None

    def function(self, outputs: Sequence[str]) -> onnx.FunctionProto:
        inputs = [f"in{at}" for at in range(len(self.inputs))]
        return helper.make_function("", "", inputs, outputs, self.nodes, [])

    def _name(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        array = np.asarray(value, self.first.dtype.numpy() if isinstance(value, float) else None)
        return self.Constant(value=numpy_helper.from_array(array))


def forms_of(node: ir.Node, opset: int) -> Iterator[Form]:
    """The exact ones first. Each input has a dtype and a rank, and its value if that is fixed."""
    yield from _rewritten(node, opset)
    for sources, target, limit in _CASTS:
        if retyped := _retyped(node, opset, sources, target):
            done = f"computed in {target.numpy().name}{limit}"
            itself = ir.serde.serialize_node(retyped)
            plain = helper.make_function("", "", itself.input, itself.output, [itself], [])
            yield done, _between_casts(node, retyped, plain)
            for how, body in _rewritten(retyped, opset):
                yield f"{how}, and {done}", _between_casts(node, retyped, body)


def as_constants(node: ir.Node, values: Sequence[Any]) -> Form:
    body = _Body(node)
    outputs = [body.Constant(value=numpy_helper.from_array(value)) for value in values]
    return "replaced by its result, which is always the same", body.function(outputs)


def in_older_opset(node: ir.Node) -> onnx.FunctionProto | None:
    """For the revisions that ONNX's converter cannot undo."""
    body, mode = _Body(node), node.attributes.get_string("mode", "linear")
    if node.op_type == "GridSample":
        return body.function(
            [
                body.again(
                    *body.inputs,
                    mode=mode.replace("linear", "bilinear").replace("cubic", "bicubic"),
                )
            ]
        )
    return body.function(_slices(body, *body.inputs)) if node.op_type == "Split" else None


def element_by_element(node: ir.Node) -> onnx.FunctionProto:
    """A ScatterND as a ScatterElements, on a matrix with a row for each place that it can name."""
    op = _Body(node)
    data, indices, updates = op.inputs
    shape, depth = op.Shape(data), op.Shape(indices, start=-1)
    places = op.Slice(shape, [0], depth)
    rows, width = op.ReduceProd(places), op.ReduceProd(op.Slice(shape, depth, [_END]))
    numbers = op.Reshape(op.Range(0, op.Squeeze(rows), 1), places, allowzero=1)
    count = op.ReduceProd(op.Shape(indices, end=-1))
    at = op.Reshape(op.GatherND(numbers, indices), op.Concat(count, [1], axis=0), allowzero=1)
    given = op.Concat(count, width, axis=0)
    matrix = op.Reshape(data, op.Concat(rows, width, axis=0), allowzero=1)
    parts = matrix, op.Expand(at, given), op.Reshape(updates, given, allowzero=1)
    return op.function(
        [op.Reshape(op.again(*parts, op_type="ScatterElements"), shape, allowzero=1)]
    )


def _rewritten(node: ir.Node, opset: int) -> Iterator[Form]:
    written = [_FORMULATIONS[node.op_type]] if node.op_type in _FORMULATIONS else []
    for done, write in (*written, ("computed with rank 1 for rank 0", _with_an_axis)):
        body = _Body(node)
        if outputs := write(body, *body.inputs):
            yield done, body.function([outputs] if isinstance(outputs, str) else outputs)
    if definition := rewriting.definition(node, opset):
        yield "written as ONNX's own definition of it", definition


def _retyped(node: ir.Node, opset: int, sources: Sequence[_T], target: _T) -> ir.Node | None:
    """The node with another dtype, wherever the op's schema allows that one."""
    if not (schema := rewriting.schema_of(node, opset)):
        return None
    name = f"tensor({target.name.lower()})"
    free = {c.type_param_str for c in schema.type_constraints if name in c.allowed_type_strs}

    def typed(values: Any, formals: Any) -> Iterator[tuple[ir.Value | None, str]]:
        kinds = [each.type_str for each in formals]
        return zip(values, itertools.chain(kinds, itertools.cycle(kinds[-1:])), strict=False)

    inputs, outputs = list(typed(node.inputs, schema.inputs)), typed(node.outputs, schema.outputs)
    changed = {kind for value, kind in inputs if value and value.dtype in sources} & free

    names = (f"x{at}" for at in itertools.count())

    def copied(value: ir.Value | None, kind: str) -> Any:
        if value is None:
            return None
        own, fixed = (
            (ir.TensorType(target), None) if kind in changed else (value.type, value.const_value)
        )
        return ir.Value(name=next(names), type=own, shape=value.shape, const_value=fixed)

    read, made = (list(itertools.starmap(copied, each)) for each in (inputs, outputs))
    return ir.node(node.op_type, read, dict(node.attributes), outputs=made) if changed else None


def _between_casts(node: ir.Node, inner: ir.Node, body: onnx.FunctionProto) -> onnx.FunctionProto:
    inputs, outputs, nodes = list(body.input), list(body.output), list(body.node)
    for at, (own, new) in enumerate(zip(node.inputs, inner.inputs, strict=True)):
        if own and new and new.dtype and own.dtype != new.dtype:
            inputs[at] += "_given"
            nodes.insert(0, helper.make_node("Cast", [inputs[at]], [body.input[at]], to=new.dtype))
    for at, (own, new) in enumerate(zip(node.outputs, inner.outputs, strict=True)):
        if own.dtype and own.dtype != new.dtype:
            outputs[at] += "_returned"
            nodes.append(helper.make_node("Cast", [body.output[at]], [outputs[at]], to=own.dtype))
    return helper.make_function("", "", inputs, outputs, nodes, [])


def _with_an_axis(op: _Body, *inputs: str) -> str | None:
    values = [*op.node.inputs, *op.node.outputs]
    if len(op.node.outputs) > 1 or any(value and len(value.shape or ()) for value in values):
        return None
    return op.Squeeze(op.again(*(x and op.Reshape(x, [1]) for x in inputs)))


def _slices(op: _Body, x: str, sizes: str = "") -> list[str]:
    axis, count = [op.node.attributes.get_int("axis", 0)], len(op.node.outputs)
    ends: list[Any]
    if sizes:
        ends = list(itertools.accumulate((op.Gather(sizes, [at]) for at in range(count)), op.Add))
    else:
        step = op.Div(op.Add(op.Gather(op.Shape(x), axis), count - 1), count)
        ends = [op.Mul(step, at + 1) for at in range(count)]
    return [op.Slice(x, start, end, axis) for start, end in itertools.pairwise([[0], *ends])]


def _wrapped(op: _Body, x: str, *_: str) -> str | None:
    if op.node.attributes.get_string("mode") != "wrap" or not (pads := op.fixed(1)):
        return None
    axes = op.fixed(3) or range(len(pads) // 2)
    for axis, before, after in zip(axes, pads, pads[len(pads) // 2 :], strict=False):
        if before < 0 or after < 0:
            x = op.Slice(x, [max(0, -before)], [after if after < 0 else _END], [axis])
        head = [op.Slice(x, [-before], [_END], [axis])] if before > 0 else []
        tail = [op.Slice(x, [0], [after], [axis])] if after > 0 else []
        x = op.Concat(*head, x, *tail, axis=axis) if head or tail else x
    return op.Identity(x)


def _masked(op: _Body, x: str, diagonal: str = "") -> str:
    rows, columns = (op.Range(0, op.Gather(op.Shape(x), at), 1) for at in (-2, -1))
    above = op.Sub(op.Reshape(columns, [1, -1]), op.Reshape(rows, [-1, 1]))
    keeps = op.GreaterOrEqual if op.node.attributes.get_int("upper", 1) else op.LessOrEqual
    return op.Where(keeps(above, diagonal or 0), x, 0.0)


def _shifted(op: _Body, x: str, *axes: str) -> str:
    def top(**changed: int) -> str:
        largest = op.again(x, *axes, op_type="ReduceMax", **changed)
        return op.Where(op.Less(op.Abs(largest), math.inf), largest, 0.0)

    return op.Add(op.again(op.Sub(x, top(keepdims=1)), *axes), top())


def _as_image(op: _Body, x: str, region: str = "", scales: str = "", sizes: str = "") -> str | None:
    if len(op.first.shape) != 3 or "axes" in op.node.attributes:
        return None
    factors = op.Concat(scales, np.ones(1, np.float32), axis=0) if scales and not sizes else ""
    shape = [op.Concat(sizes, [1], axis=0)] if sizes else []
    return op.Squeeze(op.again(op.Unsqueeze(x, [3]), "", factors, *shape), [3])


def _unchanged(op: _Body, x: str, *_: str) -> str | None:
    return op.Identity(x) if op.fixed(1) == [] and not len(op.first.shape) else None


_FORMULATIONS: dict[str, tuple[str, Callable[..., Any]]] = {
    "Split": ("written as slices", _slices),
    "Pad": ("written as slices", _wrapped),
    "Trilu": ("written as a mask", _masked),
    "ReduceLogSumExp": ("shifted by its maximum", _shifted),
    "Resize": ("computed as an image of width 1", _as_image),
    "IsNaN": ("written as a comparison", lambda op, x: op.Not(op.Equal(x, x))),
    "IsInf": ("written as a comparison", lambda op, x: op.Equal(op.Abs(x), math.inf)),
    "Reciprocal": ("written as a division", lambda op, x: op.Div(1.0, x)),
    **dict.fromkeys(("Reshape", "Expand", "Tile"), ("left out, as it does nothing", _unchanged)),
}
