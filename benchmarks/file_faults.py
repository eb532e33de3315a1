"""Faults planted in ONNX files, and stripping a file of all that says where it came from."""

import random

import numpy as np
import onnx
from onnx import helper, numpy_helper

OTHER_OP = {
    "Add": "Sub",
    "Sub": "Add",
    "Mul": "Add",
    "Div": "Mul",
    "Relu": "Abs",
    "Erf": "Tanh",
    "Tanh": "Sigmoid",
    "Sigmoid": "Tanh",
    "Sqrt": "Identity",
    "Gelu": "Relu",
    "Softmax": "Sigmoid",
    "GlobalAveragePool": "GlobalMaxPool",
    "ReduceMean": "ReduceMax",
    "MaxPool": "AveragePool",
}
KEEP_ATTRIBUTES = ("ReduceMean", "MaxPool")


def anonymised(model):
    """No metadata, no declared inner shapes, and a number for every name."""
    names, graph = {"": ""}, model.graph

    def renamed(name):
        return names.setdefault(name, f"v{len(names)}")

    for number, node in enumerate(graph.node):
        del node.metadata_props[:]
        node.name, node.doc_string = f"n{number}", ""
        node.input[:] = [renamed(name) for name in node.input]
        node.output[:] = [renamed(name) for name in node.output]
    for value in (*graph.input, *graph.output, *graph.initializer):
        value.name = renamed(value.name)
        del value.metadata_props[:]
    del graph.value_info[:]
    return model


def plant(model, rng: random.Random):
    """Spoils one random node in place. Gives its name and what was done, or None."""
    graph = model.graph
    stored = {tensor.name: tensor for tensor in graph.initializer}
    stored |= {n.output[0]: n.attribute[0].t for n in graph.node if n.op_type == "Constant"}
    node = rng.choice([node for node in graph.node if node.op_type != "Constant"])
    floats = [
        position
        for position, name in enumerate(node.input)
        if name in stored and stored[name].data_type == onnx.TensorProto.FLOAT
    ]
    ways = ["operator"] * (node.op_type in OTHER_OP) + ["constant"] * bool(floats)
    ways += ["axes"] * (node.op_type == "Transpose") + ["operands"] * (node.op_type == "Concat")
    if not ways:
        return None
    was, way = node.op_type, rng.choice(ways)
    if way == "operator":
        node.op_type = OTHER_OP[was]
        kept = [a for a in node.attribute if was in KEEP_ATTRIBUTES and a.name != "storage_order"]
        node.ClearField("attribute")
        node.attribute.extend(kept)
    elif way == "constant":
        position = rng.choice(floats)
        values = numpy_helper.to_array(stored[node.input[position]])
        noise = np.random.default_rng(rng.randrange(2**32)).normal(size=values.shape)
        spoiled = values * 1.5 if values.size == 1 else values + 0.3 * noise * (values.std() or 1)
        node.input[position] = "planted"
        graph.initializer.append(numpy_helper.from_array(np.float32(spoiled), "planted"))
    elif way == "operands":
        node.input[:] = node.input[::-1]
    else:
        [permutation] = node.attribute
        order = list(permutation.ints)
        permutation.CopyFrom(helper.make_attribute("perm", [*order[:-2], order[-1], order[-2]]))
    return node.name, f"{was}: other {way}"
