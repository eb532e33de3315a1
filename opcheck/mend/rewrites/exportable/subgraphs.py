"""Moves nodes of the running trace into a ``cond`` or a ``while_loop``.

``torch.cond`` compiles its branches, and so refuses most Python. Here the code is traced as any
other, and its nodes are cut out afterwards.
"""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental import symbolic_shapes

from .graph import (
    READS,
    Moment,
    Piece,
    Unmergeable,
    aten,
    choices,
    common_shape,
    erase,
    expression,
    fake_mode,
    is_arithmetic,
    piece_since,
    traced,
    tracer,
    untraced,
    value_of,
)

_DENSE: dict[str, Any] = {"memory_format": torch.contiguous_format}
_PLACE = ("stack_trace", "nn_module_stack", "torch_fn")


def choose(condition: Node, yes: Piece, no: Piece) -> Piece:
    """One ``cond`` in place of both pieces."""
    written = list(dict.fromkeys([*_written(yes), *_written(no)]))
    pairs = list(zip(yes.outputs, no.outputs, strict=True))
    differing = list(dict.fromkeys(pair for pair in pairs if pair[0] is not pair[1]))
    ends = [*differing, *zip(written, written, strict=True)]
    shapes = [common_shape([node.meta["val"].shape for node in pair]) for pair in ends]
    sides = [
        _flattened(piece, [pair[side] for pair in ends], shapes)
        for side, piece in enumerate((yes, no))
    ]
    start, results = Moment(), []
    if ends:
        operands = list(dict.fromkeys([*_operands(sides[0]), *_operands(sides[1])]))
        graphs = [_subgraph("branch", side, operands, written, condition) for side in sides]
        values = list(map(_either, sides[0].outputs, sides[1].outputs))
        arguments = condition, *graphs, _unaliased(operands)
        flat = map(value_of, _emit_all(torch.ops.higher_order.cond, arguments, values))
        results = [_reshaped(flat, *each) for each in zip(ends, shapes, strict=True)]
        _write_back(written, results[len(differing) :])
    chosen = dict(zip(differing, results, strict=False))
    kept = _constants([*sides[0].nodes, *sides[1].nodes])
    piece = Piece([*kept, *start.nodes_since()], [chosen.get(pair, pair[0]) for pair in pairs])
    erase(node for side in sides for node in side.nodes if node not in kept)
    start.resume()
    return piece


def repeat(carried: Sequence[Tensor], step: Callable[[list[Tensor]], list[Tensor]]) -> list[Tensor]:
    """A ``while_loop`` that goes on while the first carried tensor is true."""
    starts = [traced(tensor.clone(**_DENSE)) for tensor in carried]
    outside = Moment()
    stand_ins = [torch.empty_like(value_of(node)) for node in starts]
    inputs, inside = list(map(traced, stand_ins)), Moment()
    inside.resume()
    # A size that has been through a cond has a new name, and must get its old one back.
    ends = [
        new.expand_as(old) if symbolic_shapes.free_unbacked_symbols(old) else new
        for new, old in zip(step(stand_ins), stand_ins, strict=True)
    ]
    outputs = list(map(traced, ends))
    body = Piece(inside.nodes_since(), outputs)
    changed = _written(body)
    written = [node for node in changed if node not in inputs]
    body.outputs += written
    fixed = [node for node in _operands(body) if node not in (*inputs, *written)]
    operands, gone = [*inputs, *written, *fixed], outside.nodes_since()
    outside.resume()
    goes_on = _subgraph("goes_on", Piece([], inputs[:1]), operands, (), inputs[0])
    one_step = _subgraph("step", body, operands, changed, inputs[0])
    starts += map(_clone, written)
    with untraced():
        values = [torch.empty_like(node.meta["val"]) for node in starts]
    arguments = goes_on, one_step, tuple(starts), _unaliased(fixed)
    results = _emit_all(torch.ops.higher_order.while_loop, arguments, values)
    _write_back(written, results[len(carried) :])
    erase(node for node in gone if node not in _constants([node]))
    return list(map(value_of, results[: len(carried)]))


def _constants(nodes: Iterable[Node]) -> list[Node]:
    """Only the outermost graph may hold a tensor."""
    return [n for n in nodes if n.op == "get_attr" and torch.is_tensor(_attribute(n))]


def _attribute(node: Node) -> Any:
    return operator.attrgetter(str(node.target))(tracer().root)


def _is_recomputed(node: Node) -> bool:
    """An operand is a tensor or an integer."""
    is_read = node.target in READS and not isinstance(node.meta["val"], torch.SymInt)
    return is_read or is_arithmetic(node)


def _storage(node: Node) -> int | None:
    value = node.meta.get("val")
    return value.untyped_storage()._cdata if isinstance(value, Tensor) else None


def _origin(node: Node) -> Node:
    """An in-place op gives a new node for the same tensor."""

    def layout(of: Node) -> Any:
        value = of.meta["val"]
        sizes = *value.shape, *value.stride(), value.storage_offset()
        return value.dtype, list(map(expression, sizes))

    while node.args and isinstance(source := node.args[0], Node) and _storage(node):
        if _storage(source) != _storage(node) or layout(source) != layout(node):
            break
        node = source
    return node


def _operands(piece: Piece) -> list[Node]:
    own = set(piece.nodes) - set(_constants(piece.nodes))
    found: dict[Node, None] = {}

    def visit(node: Node) -> None:
        if node not in own and _is_recomputed(node):
            own.add(node)
            for source in node.all_input_nodes:
                visit(source)
        elif node not in own:
            found[_origin(node)] = None

    for node in (*(n for each in piece.nodes for n in each.all_input_nodes), *piece.outputs):
        visit(node)
    for node in _constants(found):
        constant = _attribute(node)
        with untraced():
            node.meta.setdefault("val", fake_mode().from_tensor(constant, static_shapes=True))
    return list(found)


def _written(piece: Piece) -> list[Node]:
    """The tensors from outside that it changes in place."""
    own, changed = set(piece.nodes), set()
    seen: dict[int | None, set[Node]] = {}
    for node in piece.nodes:
        schema = getattr(node.target, "_schema", None)
        for slot, argument in enumerate(schema.arguments if schema else ()):
            given = node.args[slot] if slot < len(node.args) else node.kwargs.get(argument.name)
            if argument.alias_info and argument.alias_info.is_write and isinstance(given, Node):
                changed.add(_storage(given))
                while given in own and isinstance(base := next(iter(given.args), None), Node):
                    given = base
                if given not in own and _storage(given) in changed:
                    seen.setdefault(_storage(given), set()).add(_origin(given))
        for source in node.all_input_nodes:
            if source not in own and _storage(source) in seen:
                seen[_storage(source)].add(_origin(source))
    if any(len(views) > 1 for views in seen.values()):
        raise Unmergeable("a tensor is written through one view, and read through another")
    return [view for views in seen.values() for view in views]


def _subgraph(
    name: str, piece: Piece, operands: Sequence[Node], written: Sequence[Node], place: Node
) -> Node:
    """It may neither change nor return an operand, so those are copied."""
    graph, copies = Graph(), {}

    def cloned(node: Node) -> Node:
        clone = graph.call_function(aten.clone.default, (node,), _DENSE)
        clone.meta = {key: place.meta[key] for key in _PLACE if key in place.meta}
        with untraced():
            clone.meta["val"] = node.meta["val"].clone(**_DENSE)
        return clone

    def copy_of(node: Node) -> Node:
        if node not in copies and _is_recomputed(node):
            copies[node] = graph.node_copy(node, copy_of)
        return copies.get(node) or copies[_origin(node)]

    for number, node in enumerate(operands):
        copies[node] = graph.placeholder(f"operand_{number}")
        copies[node].meta["val"] = node.meta["val"]
    copies |= {node: cloned(copies[node]) for node in written}
    for node in piece.nodes:
        if not _constants([node]) and node.target is not torch._C._set_grad_enabled:
            copies[node] = graph.node_copy(node, copy_of)
    outputs = tuple(cloned(copy_of(node)) for node in piece.outputs)
    graph.output(outputs[0] if name == "goes_on" else outputs)
    name = tracer().get_fresh_qualname(f"{name}_")
    tracer().root.register_module(name, GraphModule(tracer().root, graph))
    reference: Node = tracer().create_node("get_attr", name, (), {})
    return reference


def _is_simple(shape: Sequence[Any]) -> bool:
    """torch can join the strides of two results only if their sizes are plain."""
    is_unknown = symbolic_shapes.free_unbacked_symbols
    return all(
        isinstance(size, int)
        or (size is not None and size.node.expr.is_Atom and not is_unknown(size))
        for size in shape
    )


def _flattened(piece: Piece, ends: Sequence[Node], shapes: Sequence[Sequence[Any]]) -> Piece:
    """A result with other sizes leaves its branch as a vector, with the sizes that differ."""
    start, outputs = Moment(), []
    for node, shape in zip(ends, shapes, strict=True):
        outputs.append(value := value_of(node))
        if not _is_simple(shape):
            sizes = (own for own, size in zip(value.shape, shape, strict=True) if size is None)
            outputs[-1:] = (
                value.flatten(),
                *(torch.scalar_tensor(n, dtype=torch.int64) for n in sizes),
            )
    more = piece_since(start, outputs)
    start.resume()
    return Piece([*piece.nodes, *more.nodes], more.outputs)


def _reshaped(flat: Iterator[Tensor], pair: tuple[Node, Node], shape: Sequence[Any]) -> Node:
    tensor, sizes = next(flat), list(shape)
    for axis in (axis for axis, size in enumerate(shape) if size is None):
        sizes[axis] = size = next(flat).item()
        torch._check(size >= 0)
        choices()[expression(size)] = [expression(node.meta["val"].shape[axis]) for node in pair]
    return traced(tensor if _is_simple(shape) else tensor.view(sizes))


def _either(one: Node, other: Node) -> Tensor:
    value: Tensor = one.meta["val"]
    if not _is_simple(shape := common_shape([value.shape, other.meta["val"].shape])):
        shape = [fake_mode().shape_env.create_unbacked_symint()]
        symbolic_shapes.constrain_range(shape[0], min=0)
    with untraced():
        return value.new_empty(shape)


def _emit(target: Any, arguments: tuple[Any, ...], value: Any, **keywords: Any) -> Node:
    node: Node = tracer().create_node("call_function", target, arguments, keywords)
    node.meta["val"] = value
    return node


def _emit_all(target: Any, arguments: tuple[Any, ...], values: list[Tensor]) -> list[Node]:
    node = _emit(target, arguments, tuple(values))
    if bindings := symbolic_shapes.compute_unbacked_bindings(fake_mode().shape_env, values):
        node.meta["unbacked_bindings"] = bindings
    return [_emit(operator.getitem, (node, index), value) for index, value in enumerate(values)]


def _clone(node: Node) -> Node:
    with untraced():
        value = node.meta["val"].clone(**_DENSE)
    return _emit(aten.clone.default, (node,), value, **_DENSE)


def _unaliased(operands: Sequence[Node]) -> tuple[Node, ...]:
    """torch refuses two views of one tensor."""
    stores = list(map(_storage, operands))
    return tuple(
        _clone(node) if store and stores.count(store) > 1 else node
        for node, store in zip(operands, stores, strict=True)
    )


def _write_back(written: Sequence[Node], results: Sequence[Node]) -> None:
    if len(set(map(_storage, written))) < len(written):
        raise Unmergeable("a tensor is written through two views")
    for node, result in zip(written, results, strict=True):
        _emit(aten.copy_.default, (node, result), node.meta["val"])
