"""What sort of work an ONNX node does."""

from collections.abc import Iterator

import onnx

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


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def nested(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    """The node, and all the nodes in its subgraphs."""
    yield node
    for graph in subgraphs(node):
        for inner in graph.node:
            yield from nested(inner)


def is_random(node: onnx.NodeProto) -> bool:
    return any(inner.op_type.startswith(_RANDOM) for inner in nested(node))


def is_product(op_type: str) -> bool:
    """A layer in the user's sense, whether it is fused, quantized or plain."""
    return any(name in op_type for name in _PRODUCTS)
