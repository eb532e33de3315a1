"""What sort of work an ONNX node does."""

from collections.abc import Iterable, Iterator

import onnx_ir as ir

SIZE_QUERIES = frozenset({"Shape", "Size"})
RESHAPES = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"})
MOVES = RESHAPES | {"Transpose", "Expand", "Slice", "Split"}
"""They compute no new number."""
ROUNDINGS = frozenset({"Cast", "CastLike", "QuantizeLinear", "DequantizeLinear"})
ARITHMETIC = frozenset({"Add", "Sub", "Mul", "Div", "QLinearAdd", "QLinearMul"})
CHOICES = frozenset({"ArgMax", "ArgMin", "TopK", "NonMaxSuppression", "NonZero", "Compress"})
"""The smallest change of an input may change all of the output."""
SIZED_BY_DATA = frozenset({"NonZero", "NonMaxSuppression", "Compress", "Unique"})

_RANDOM = ("Random", "Bernoulli", "Multinomial")
_PRODUCTS = ("Conv", "MatMul", "Gemm", "Attention", "Einsum", "LSTM", "GRU", "RNN")


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            yield attribute.as_graph()


def nested(node: ir.Node) -> Iterator[ir.Node]:
    """The node, and all the nodes in its subgraphs."""
    yield node
    for graph in subgraphs(node):
        yield from graph.all_nodes()


def is_random(node: ir.Node) -> bool:
    return any(map(draws, nested(node)))


def may_draw(op_types: Iterable[str]) -> bool:
    return any(each.startswith((*_RANDOM, "Dropout")) for each in op_types)


def draws(node: ir.Node) -> bool:
    """Whether the node itself may draw random numbers."""
    if node.op_type != "Dropout" or len(node.inputs) < 3 or node.inputs[2] is None:
        return node.op_type.startswith(_RANDOM)
    switches = (ir.convenience.get_const_tensor(each) if each else None for each in node.inputs[1:])
    return all(each is None or each.numpy().any() for each in switches)


def is_product(op_type: str) -> bool:
    """A layer in the user's sense, whether it is fused, quantized or plain."""
    return any(name in op_type for name in _PRODUCTS)
