"""A model's random ops on the shared noise. Only copies that opcheck runs are changed."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from opcheck.onnx_graph import op_kinds, storage
from opcheck.support import noise

_LEAST_OPSET = 11
_FLOAT = ir.DataType.FLOAT
_LAWS: dict[str, noise.Law] = {"RandomNormal": "normal", "Multinomial": "gumbel"}


def random_nodes(model: ir.Model) -> list[ir.Node]:
    """Those in subgraphs and functions too."""
    owners: list[ir.Graph | ir.Function] = [model.graph, *model.functions.values()]
    return [node for each in owners for node in each.all_nodes() if op_kinds.draws(node)]


def laws_of(model: ir.Model) -> set[str]:
    """Those that it draws from, and the name of each op that has to draw its own numbers."""
    return {_law(node, model) or node.op_type for node in random_nodes(model)}


def with_same_noise(model: ir.Model) -> ir.Model:
    """A copy, which shares the weights."""
    model = model.clone()
    storage.inline_functions(model)
    writer = _NoiseWriter(model)
    for node in list(model.graph.all_nodes()):
        if op_kinds.draws(node) and (law := _law(node, model)):
            writer.replace(node, law)
    return model


def _law(node: ir.Node, model: ir.Model) -> noise.Law | None:
    if node.domain or model.opset_imports.get("", 0) < _LEAST_OPSET:
        return None
    return _LAWS.get(node.op_type.removesuffix("Like"), "uniform")


class _NoiseWriter:
    def __init__(self, model: ir.Model) -> None:
        self._graph, self._opset = model.graph, model.opset_imports.get("", 0)
        self._names: Iterator[str] = (f"opcheck_noise_{n}" for n in itertools.count())
        self._tables: dict[noise.Law, ir.Value] = {}
        self._nodes: list[ir.Node] = []

    def replace(self, node: ir.Node, law: noise.Law) -> None:
        if law not in self._tables:
            self._tables[law] = self._constant(noise.table(law))
            self._graph.insert_before(self._graph[0], self._nodes.pop())
        write = {"Dropout": self._dropout, "Multinomial": self._classes}.get(node.op_type)
        values = write(node) if write else [self._values(node, law)]
        old = [each for each in node.outputs if each.name]
        for made in self._nodes:
            made.metadata_props.update(node.metadata_props)
        assert node.graph is not None
        ir.convenience.replace_nodes_and_values(
            node.graph, node, [node], self._nodes, old, values[: len(old)]
        )
        self._nodes = []

    def _values(self, node: ir.Node, law: noise.Law) -> ir.Value:
        attributes, like = node.attributes, next(iter(node.inputs), None)
        sizes = np.array(attributes.get_ints("shape", ()), np.int64)
        values = self._noise(law, self._op("Shape", like) if like else self._constant(sizes))
        if node.op_type == "Bernoulli":
            values = self._op("Less", values, self._op("Cast", like, to=_FLOAT))
        else:
            start = attributes.get_float("mean" if law == "normal" else "low", 0.0)
            span = attributes.get_float("scale", attributes.get_float("high", 1.0))
            span -= start * (law == "uniform")
            values = self._op("Mul", values, self._constant(np.float32(span)))
            values = self._op("Add", values, self._constant(np.float32(start)))
        if like and "dtype" not in attributes:
            return self._cast_like(values, like)
        return self._op("Cast", values, to=attributes.get_int("dtype", _FLOAT))

    def _dropout(self, node: ir.Node) -> list[ir.Value]:
        data, ratio, training = node.inputs
        assert data is not None
        rate = self._op("Cast", ratio or self._constant(np.float32(0.5)), to=_FLOAT)
        rate = self._op("Mul", rate, self._op("Cast", training, to=_FLOAT))
        share = self._op("Sub", self._constant(np.float32(1)), rate)
        kept = self._op("Less", self._noise("uniform", self._op("Shape", data)), share)
        factors = self._op("Div", self._op("Cast", kept, to=_FLOAT), share)
        return [self._op("Mul", data, self._cast_like(factors, data)), kept]

    def _classes(self, node: ir.Node) -> list[ir.Value]:
        logits, attributes = self._op("Cast", node.inputs[0], to=_FLOAT), node.attributes
        sizes = self._op("Shape", logits)
        rows, classes = (self._op("Gather", sizes, self._integers([axis])) for axis in (0, 1))
        count = self._integers([attributes.get_int("sample_size", 1)])
        shape = self._op("Concat", rows, count, classes, axis=0)
        logits = self._op("Reshape", logits, self._integers([0, 1, -1]))
        scores = self._op("Add", logits, self._noise("gumbel", shape))
        chosen = self._op("ArgMax", scores, axis=2, keepdims=0)
        return [self._op("Cast", chosen, to=attributes.get_int("dtype", ir.DataType.INT32))]

    def _noise(self, law: noise.Law, shape: ir.Value) -> ir.Value:
        count = self._op("Size", self._op("Expand", self._constant(np.bool_(False)), shape))
        positions = self._op("Range", self._integers(0), count, self._integers(1))
        positions = self._op("Mod", positions, self._integers(noise.PERIOD))
        keeps_zeros = {"allowzero": 1} if self._opset >= 14 else {}
        values = self._op("Gather", self._tables[law], positions)
        return self._op("Reshape", values, shape, **keeps_zeros)

    def _cast_like(self, value: ir.Value, like: ir.Value) -> ir.Value:
        if like.dtype is None and self._opset >= 15:
            return self._op("CastLike", value, like)
        return self._op("Cast", value, to=like.dtype or _FLOAT)

    def _integers(self, values: int | list[int]) -> ir.Value:
        return self._constant(np.array(values, np.int64))

    def _constant(self, array: Any) -> ir.Value:
        return self._op("Constant", value=ir.tensor(np.asarray(array)))

    def _op(self, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        name = next(self._names)
        made = [ir.Value(name=name)]
        self._nodes.append(ir.node(op_type, inputs, attributes, outputs=made, name=name))
        return made[0]
