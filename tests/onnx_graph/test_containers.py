"""Outputs that are text, sequences or maps, and inputs that are too large to make up."""

from pathlib import Path

import onnx
import pytest
from onnx import TensorProto, helper, parser

import opcheck
from opcheck.onnx_graph.editing import Edit
from opcheck.onnx_graph.file import OnnxFile
from tests.files import compare
from tests.support import Function, fails, randn

slow = pytest.mark.slow
X = (randn(20, 3),)
HEAD = '<ir_version: 10, opset_import: ["": 18, "ai.onnx.ml": 2]> g (float[n, 3] x) => '


def saved(model, name):
    onnx.save(model, name)
    return Path(name)


def classifier(name="model.onnx", labels=("a", "b", "c"), axis=1):
    """As scikit-learn's converter writes one: a text for each row, and a map of scores."""
    model = parser.parse_model(
        HEAD + "(string[n] label) { i = ArgMax<axis = 1, keepdims = 0>(x)"
        f"  p = Softmax<axis = {axis}>(x)  label = Gather(texts, i)"
        '  scores = ai.onnx.ml.ZipMap<classlabels_strings = ["a", "b", "c"]>(p) }'
    )
    model.graph.initializer.append(helper.make_tensor("texts", TensorProto.STRING, [3], labels))
    floats = helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    maps = helper.make_sequence_type_proto(helper.make_map_type_proto(TensorProto.STRING, floats))
    model.graph.output.append(helper.make_value_info("scores", maps))
    return saved(model, name)


def test_text_and_maps_are_compared_with_those_of_another_file():
    right = classifier("right.onnx")
    assert compare(right, X, classifier()).status == 0
    assert compare(right, X, classifier(labels=("a", "c", "b"))).status == 1


@slow
def test_a_map_is_held_against_a_modules_tensor_and_is_still_a_map_in_a_copy():
    model = Function(lambda x: x.softmax(1))
    report = compare(model, X, classifier())
    assert report.status == 0 and "nothing to compare with: label" in str(report)
    assert compare(model, X, classifier(axis=0)).status == 1

    Edit(OnnxFile(classifier())).save(Path("copy.onnx"))
    assert onnx.load("copy.onnx").graph.output == onnx.load("model.onnx").graph.output


@slow
@pytest.mark.parametrize(("op", "wrong"), [("Sin", []), ("Cos", ["onnx.Cos"])])
def test_a_sequence_is_held_against_a_list_of_any_length(op, wrong):
    model = parser.parse_model(
        HEAD + "(seq(float[3]) rows, float[n, 3] y)"
        f" {{ h = {op}(x)  s = Exp(h)  rows = SplitToSequence<keepdims = 0>(s)  y = Abs(x) }}"
    )
    module = Function(lambda x: (list(x.sin().exp().unbind()), x.abs()))
    report = compare(module, X, saved(model, "model.onnx"))
    assert report.status == len(wrong) and [fail.op for fail in fails(report)] == wrong


@slow
def test_an_input_that_is_too_large_to_make_up_is_refused_at_once():
    text = HEAD.replace("n, 3", "20000, 20000") + "(float[20000, 20000] y) { y = Abs(x) }"
    path = saved(parser.parse_model(text), "model.onnx")
    report = opcheck.check(path)
    assert report.status == 2 and "400,000,000 elements, and opcheck makes up 50,000,000" in str(
        report
    )
