"""Faults for a decoder's graph, merged or not. Each is a function that edits the graph."""

import numpy as np
import onnx_ir as ir


def _input(graph, name):
    return next(value for value in graph.inputs if value.name == name)


def _rerouted(name, build):
    """The readers of an input get what ``build(op, constant, value)`` makes of it."""

    def plant(graph):
        value = _input(graph, name)
        uses = [use for use in value.uses() if use.node.op_type != "Shape"]
        home, nodes = uses[0].node.graph, []

        def op(kind, *inputs, **attributes):
            label = f"planted_{name}_{len(nodes)}"
            nodes.append(node := ir.node(kind, inputs, attributes, name=label))
            node.outputs[0].name = f"{label}_output"
            return node.outputs[0]

        def constant(numbers, dtype=np.int64):
            return op("Constant", value=ir.tensor(np.array(numbers, dtype)))

        changed = build(op, constant, value)
        for use in uses:
            use.node.replace_input_with(use.idx, changed)
        home.insert_before(home[0], nodes)

    return plant


def wired(name, other):
    def plant(graph):
        for use in list(_input(graph, name).uses()):
            use.node.replace_input_with(use.idx, _input(graph, other))

    return plant


def scaled(name, factor):
    return _rerouted(name, lambda op, const, x: op("Mul", x, const(factor, x.dtype.numpy())))


def all_ones(name):
    return _rerouted(name, lambda op, const, x: op("Max", x, const(1)))


def from_zero(name):
    """Positions that ignore the past."""

    def build(op, const, x):
        return op("Sub", x, op("Slice", x, const([0]), const([1]), const([1])))

    return _rerouted(name, build)


def forgetting(name, kept):
    """All but the last rows of a cache read as zeros."""

    def build(op, const, x):
        cut, axis = const([-kept]), const([2])
        old, new = op("Slice", x, const([0]), cut, axis), op("Slice", x, cut, const([2**40]), axis)
        return op("Concat", op("Sub", old, old), new, axis=2)

    return _rerouted(name, build)


def _attention(graph, layer):
    return [node for node in graph if node.op_type == "GroupQueryAttention"][layer]


def windowed(layer, size):
    def plant(graph):
        _attention(graph, layer).attributes.add(ir.AttrInt64("local_window_size", size))

    return plant


def short_table(layer, rows):
    """The rotary table of one layer repeats its last row from there on."""

    def plant(graph):
        node = _attention(graph, layer)
        table = node.inputs[8].const_value.numpy().copy()
        table[rows:] = table[rows - 1]
        graph.register_initializer(own := ir.val("short_table", const_value=ir.tensor(table)))
        node.replace_input_with(8, own)

    return plant
