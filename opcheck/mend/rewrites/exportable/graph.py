"""The running trace: its nodes, its sizes, and ways back to an earlier point."""

import contextlib
import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Node, Proxy
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _pytree as pytree

__all__ = ["ShapeEnv", "pytree"]

aten = torch.ops.aten
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
READS = (aten.item.default, aten._local_scalar_dense.default)
_FAR = 1024


class Unmergeable(Exception):
    """The ways through some code end in values that no one graph can hold."""


@dataclass
class Piece:
    """Nodes that run together, and their results."""

    nodes: list[Node]
    outputs: list[Node]


def tracer() -> Any:
    """None outside an export."""
    mode = proxy_tensor.get_proxy_mode()
    return mode and mode.tracer


def node_of(value: Any) -> Node | None:
    proxy = tracer().unwrap_proxy(value)
    return proxy.node if isinstance(proxy, Proxy) else None


def value_of(node: Node) -> Any:
    with untraced():
        value = proxy_tensor.extract_val(node.meta["val"])
    return proxy_tensor.track_tensor_tree(
        value, Proxy(node, tracer()), constant=None, tracer=tracer()
    )


def expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, SYMBOLIC) else size


def on_the_example(number: Any) -> Any:
    """None if it depends on the data."""
    return number.node.hint


def fails_on_the_example(condition: Any) -> bool:
    shapes = vars(fake_mode().shape_env)
    sizes = shapes.get("backed_var_to_val", shapes.get("var_to_val"))
    return sympy.sympify(condition).xreplace(sizes) is sympy.false


def is_known(size: Any) -> bool:
    """Whether the trace can compute it at this point."""
    symbols = getattr(expression(size), "free_symbols", ())
    return all(symbol in tracer().sympy_expr_tracker for symbol in symbols)


def common_shape(shapes: Sequence[Sequence[Any]]) -> list[Any]:
    """None where they differ, or where a size cannot be computed here."""
    if len(set(map(len, shapes))) > 1:
        raise Unmergeable("tensors of different ranks")
    return [
        sizes[0] if len(set(map(expression, sizes))) == 1 and is_known(sizes[0]) else None
        for sizes in zip(*shapes, strict=True)
    ]


def alternatives(size: Any) -> list[Any]:
    """The expressions that a size may equal, if branches choose it."""
    whole, known = expression(size), choices()
    for symbol in getattr(whole, "free_symbols", set()) & known.keys():
        return [each for one in known[symbol] for each in alternatives(whole.subs(symbol, one))]
    return [whole]


def upper_bound(expression: Any) -> int | None:
    upper = fake_mode().shape_env.bound_sympy(expression).upper
    return int(upper) if upper.is_Integer and upper < _FAR else None


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    with torch._C.DisableTorchFunction(), proxy_tensor.disable_proxy_modes_tracing():
        yield


def forget_value(tensor: Tensor) -> None:
    """torch computes with a small constant at once, whichever way has written to it."""
    if isinstance(tensor, FakeTensor) and (slot := tracer().tensor_tracker.get(tensor)):
        tensor.constant = slot.constant = None


def keep_constant(value: Any) -> None:
    """The trace names a constant by its attribute, which is about to get another value."""
    if isinstance(value, Tensor) and value in tracer().tensor_attrs:
        old, new = tracer().tensor_attrs[value], tracer().get_fresh_qualname("_tensor_constant")
        setattr(tracer().root, new, value)
        tracer().tensor_attrs[value] = new
        for node in tracer().graph.find_nodes(op="get_attr", target=old):
            node.target = new


class Moment:
    """A point in the trace: its last node, and which node stands for each value."""

    def __init__(self) -> None:
        self._last = next(iter(reversed(tracer().graph.nodes)))
        self._trackers = _copied(vars(tracer()))
        self._modules = tracer().module_stack.copy()

    def resume(self) -> None:
        vars(tracer()).update(_copied(self._trackers))
        # torch would take the result of an item() or nonzero() from another way's call.
        fake_mode().epoch += 1
        fake_mode().shape_env.pending_fresh_unbacked_symbols.clear()

    def node_of(self, tensor: Tensor) -> Node | None:
        slot = self._trackers["tensor_tracker"].get(tensor)
        return slot.proxy.node if slot else None

    def nodes_since(self) -> list[Node]:
        """Arithmetic on sizes is left out: torch adds it late, wherever it is first needed."""
        nodes = []
        for node in reversed(tracer().graph.nodes):
            if node is self._last:
                break
            nodes += [] if is_arithmetic(node) else [node]
        return nodes[::-1]

    def rewind(self) -> None:
        erase(self.nodes_since())
        tracer().module_stack = self._modules.copy()  # An error leaves its modules on it.
        self.resume()


def identify(again: Node, first: Node) -> None:
    """The same call, traced twice, gives the same unknown sizes."""
    bindings = (node.meta.get("unbacked_bindings", ()) for node in (again, first))
    shapes = fake_mode().shape_env
    for new, old in zip(*bindings, strict=False):
        if new not in shapes.replacements:
            shapes._set_replacement(new, shapes.replace(old), "traced again")


def erase(nodes: Iterable[Node]) -> None:
    """With all that reads them."""
    for node in reversed(list(nodes)):
        if not node._erased:
            erase(list(node.users))
            node.graph.erase_node(node)


def piece_since(start: Moment, tensors: Iterable[Tensor]) -> Piece:
    outputs = list(map(traced, tensors))
    return Piece(start.nodes_since(), outputs)


def traced(tensor: Tensor) -> Node:
    node = node_of(tensor) or node_of(tensor.clone())
    assert node is not None
    return node


def _copied(fields: dict[str, Any]) -> dict[str, Any]:
    names = ("tensor_tracker", "sympy_expr_tracker")
    numbers = copy.copy(fields["symnode_tracker"])
    numbers.sym_node_dict = dict(numbers.sym_node_dict)
    return {"symnode_tracker": numbers, **{name: fields[name].copy() for name in names}}


def fake_mode() -> Any:
    return torch._guards.detect_fake_mode()


def choices() -> dict[Any, Any]:
    known: dict[Any, Any] = vars(fake_mode().shape_env).setdefault("sizes_of_branches", {})
    return known


def is_arithmetic(node: Node) -> bool:
    is_number = isinstance(node.meta.get("val"), (*SYMBOLIC, int, float))
    return is_number and node.op == "call_function" and node.target not in READS
