"""Other forms of ONNX nodes, and older opsets, against the nodes themselves in ONNX Runtime."""

import numpy as np
import onnx
import onnx.parser
import onnx_ir as ir
import onnxruntime
import pytest

from opcheck.mend.runtime import forms
from opcheck.onnx_graph import formats, rewriting, storage

X = np.linspace(-200, 200, 30, dtype=np.float32).reshape(2, 3, 5)
ODD = np.array([[[np.nan, np.inf, -np.inf, 1, 0]]], np.float32)
SCALAR = np.array(1.5, np.float32)


def model_of(text, x, opset=20, constants=""):
    outputs = ", ".join(f"float {name}" for name in text.partition(" =")[0].split(", "))
    dtype = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(x.dtype)).lower()
    shape = f"[{','.join('abcd'[: x.ndim])}]" * bool(x.ndim)
    head = f'<ir_version: 10, opset_import: ["": {opset}]> g ({dtype}{shape} x) => ({outputs})'
    proto = onnx.parser.parse_model(f"{head} {f'<{constants}>' * bool(constants)} {{ {text} }}")
    for output in proto.graph.output:
        output.ClearField("type")
    return ir.from_proto(onnx.shape_inference.infer_shapes(proto))


def run(model, x):
    return onnxruntime.InferenceSession(storage.serialized(model)).run(None, {"x": x})


def assert_same(actual, expected):
    for got, want in zip(actual, expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6, strict=True)


@pytest.mark.parametrize(
    ("done", "text", "x", "constants"),
    [
        ("as slices", "y, z = Split<axis=2, num_outputs=2>(x)", X, ""),
        ("as slices", "y, z = Split<axis=-1>(x, s)", X, "int64[2] s = {1, 4}"),
        ("as slices", 'y = Pad<mode="wrap">(x, p)', X, "int64[6] p = {0, 1, 2, 0, 0, 3}"),
        ("as a mask", "y = Trilu<upper=0>(x, k)", X, "int64 k = {1}"),
        ("as a mask", "y = Trilu(x)", X.astype(np.int64), ""),
        ("by its maximum", "y = ReduceLogSumExp<keepdims=0>(x, k)", X, "int64[1] k = {1}"),
        ("width 1", 'y = Resize<mode="linear">(x, "", s)', X, "float[3] s = {1, 1, 2}"),
        ("width 1", 'y = Resize(x, "", "", s)', X, "int64[3] s = {2, 3, 7}"),
        ("a comparison", "y = IsNaN(x)", ODD, ""),
        ("a comparison", "y = IsInf(x)", ODD, ""),
        ("a division", "y = Reciprocal(x)", X, ""),
        ("rank 1", "y = Mul(x, x)", SCALAR, ""),
        ("does nothing", "y = Expand(x, s)", SCALAR, "int64[0] s = {}"),
        ("definition", 'y = Gelu<approximate="tanh">(x)', X / 100, ""),
        ("definition", "y = LeakyRelu(x)", X, ""),
        ("in int32", "y = Equal(x, x)", X > 0, ""),
        ("exact up to 2**31", "y = ArgMax<axis=1>(x)", X.astype(np.int64), ""),
        ("definition of it, and computed in float32", "y = ReduceL1(x)", X.astype("f8"), ""),
    ],
)
def test_a_form_gives_what_the_node_does(done, text, x, constants):
    model = model_of(text, x, constants=constants)
    expected = run(model, x)
    body = next(body for how, body in forms.forms_of(model.graph[0], 20) if done in how)

    rewriting.expand(model, {model.graph[0]: body})

    onnx.checker.check_model(storage.serialized(model), full_check=True)
    assert_same(run(model, x), expected)


@pytest.mark.parametrize(
    ("text", "own", "older", "constants"),
    [
        ("y = Attention<is_causal=1>(x, x, x)", 23, 20, ""),
        ("y = RMSNormalization(x, s)", 23, 18, "float[2] s = {1, 2}"),
        ("y = GroupNormalization<num_groups=1>(x, s, s)", 21, 20, "float[2] s = {1, 2}"),
        ('y = GridSample<mode="cubic">(x, x)', 20, 16, ""),
        ("y = ReduceMean(x, k)", 21, 13, "int64[1] k = {1}"),
        ("y, z = Split<axis=2, num_outputs=2>(x)", 18, 17, ""),
        ("y = AveragePool<kernel_shape=[2, 2]>(x)", 22, 18, ""),
    ],
)
def test_an_older_opset_gives_the_same_and_keeps_the_line(text, own, older, constants):
    x = np.linspace(-1, 1, 24, dtype=np.float32).reshape(2, 2, 3, 2)
    model = model_of(text, x, own, constants)
    model.graph[0].metadata_props["line"] = "7"

    lowered = formats.converted(model, formats.Format(8, older), forms.in_older_opset)

    onnx.checker.check_model(storage.serialized(lowered), full_check=True)
    assert formats.Format.of(lowered) == formats.Format(8, older)
    assert {node.metadata_props["line"] for node in lowered.graph} == {"7"}
    assert_same(run(lowered, x), run(model, x))


def test_an_op_with_no_older_form_is_named():
    model = model_of("y = BitwiseNot(x)", np.ones(2, np.int32))

    with pytest.raises(rewriting.NoOlderForm, match=r"BitwiseNot .* opset 17"):
        formats.converted(model, formats.Format(8, 17), forms.in_older_opset)
