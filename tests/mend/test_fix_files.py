"""Mending a file that somebody else made. Each result is judged without opcheck."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx.reference import ReferenceEvaluator

import opcheck
from tests import files
from tests.files import IMAGE, LARGE, TOKENS, Net, Outlier, Squares, traced
from tests.support import Function, randn

slow = pytest.mark.slow
OLD = {"opset_version": 17}


def mended(reference, args, source, **options):
    before = Path(source).read_bytes()
    report = opcheck.fix(
        reference, args, "fixed.onnx", source=source, options=opcheck.Options(**options)
    )
    assert report.ok, report
    assert Path(source).read_bytes() == before
    return report.runs[0].mending


def decibels(model, args, session=None):
    session = session or onnxruntime.InferenceSession("fixed.onnx")
    names = [value.name for value in onnx.load("fixed.onnx").graph.input]
    [actual] = session.run(None, {name: x.numpy() for name, x in zip(names, args, strict=True)})
    expected = model(*args).detach().numpy()
    return 20 * np.log10(np.linalg.norm(expected) / (np.linalg.norm(actual - expected) + 1e-30))


def ops(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def test_the_wrong_node_alone_is_put_back_and_the_axes_stay_dynamic():
    right = traced(Net(), IMAGE, input_names=["x"], dynamic_axes={"x": {0: "batch"}}, **OLD)
    mending = mended(Net(), IMAGE, files.edited(right, files.lose_a_slope))
    [change] = mending.changes
    assert mending.bytes_after == Path("fixed.onnx").stat().st_size
    assert (change.op, change.module, change.added_nodes) == ("onnx.LeakyRelu", "stages.1.2", 0)
    assert ops("fixed.onnx") == ops(right)
    assert decibels(Net(), (randn(5, 4, 8, 8),)) > 100


@slow
def test_a_right_file_comes_out_as_it_is():
    right = traced(Net(), IMAGE)
    assert not mended(Net(), IMAGE, right).changes
    assert Path("fixed.onnx").read_bytes() == right.read_bytes()


@slow
def test_another_file_of_another_opset_is_the_donor_and_external_data_stays_external():
    wrong = onnx.load(files.edited(traced(Net(), IMAGE, **OLD), files.lose_a_slope))
    onnx.save(wrong, "shipped.onnx", save_as_external_data=True, location="w", size_threshold=0)
    mended(traced(Net(), IMAGE, "right.onnx", opset_version=16), (), "shipped.onnx")
    Path("w").unlink()
    assert decibels(Net(), IMAGE) > 100


@slow
@pytest.mark.parametrize(
    ("aim", "wide"), [(None, ["layers.2"]), (40, ["layers.2", "layers.0", "layers.3"])]
)
def test_the_fewest_layers_leave_int8(aim, wide):
    # Weights of the full range saturate on a CPU without VNNI, which would cost further layers.
    source = files.dynamic_int8(traced(Outlier(), TOKENS, **OLD), reduce_range=True)
    changes = mended(Outlier(), TOKENS, source, min_snr_db=aim).changes
    assert [change.module for change in changes] == wide
    assert ops("fixed.onnx").count("MatMulInteger") == 4 - len(wide)
    assert decibels(Outlier(), TOKENS) >= (aim or 20)


@slow
@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_an_outlier_under_static_quantization(form):
    from onnxruntime.quantization import QuantFormat, QuantType

    path = traced(Outlier(), TOKENS, **OLD)
    unsigned = {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8}
    mended(
        Outlier(),
        TOKENS,
        files.static_int8(path, TOKENS[0], quant_format=QuantFormat[form], **unsigned),
    )
    assert decibels(Outlier(), TOKENS) >= 20
    assert "DequantizeLinear" in ops("fixed.onnx")


@slow
def test_a_hidden_overflow_is_gone_where_float16_is_really_computed():
    mended(Squares(), LARGE, files.halved(traced(Squares(), LARGE, **OLD)))
    model = onnx.load("fixed.onnx")
    assert decibels(Squares(), LARGE, ReferenceEvaluator(model)) > 50
    weights = [each for each in model.graph.initializer if len(each.dims) == 2]
    assert [each.data_type for each in weights] == [onnx.TensorProto.FLOAT16] * 2


@slow
def test_a_file_with_a_false_declaration_loads_again():
    def declare(model):
        name = files.nodes(model, "Conv")[0].output[0]
        model.graph.value_info.append(onnx.helper.make_tensor_value_info(name, 10, None))

    mended(Net(), IMAGE, files.edited(traced(Net(), IMAGE), declare))
    assert decibels(Net(), IMAGE) > 100


@slow
def test_a_file_is_made_proof_against_a_wrong_fusion():
    def norm(x):
        centred = x - x.mean(-1, keepdim=True)
        return centred / (centred.pow(4).mean(-1, keepdim=True) + 1e-5).sqrt() * scale + scale

    scale, args = randn(8) + 3, (randn(3, 8),)
    if not mended(Function(norm), args, traced(Function(norm), args)).changes:
        pytest.skip("ONNX Runtime no longer takes this for a layer norm")
    assert decibels(norm, args) > 100


@slow
def test_what_cannot_be_mended_is_not_written():
    args = (randn(3, 4),)
    source = traced(Function(torch.sin), args)
    model = Function(lambda x: torch.tensor(json.loads(json.dumps(x.cos().tolist()))))
    report = opcheck.fix(model, args, "fixed.onnx", source=source)
    assert report.status == 1 and report.runs[0].mending.unmended[0].tried
    assert not Path("fixed.onnx").exists()


@slow
def test_a_file_is_mended_whose_input_the_reference_does_not_use():
    args = (randn(3, 4), randn(3, 4) + 2)
    source = traced(Function(lambda x, y: x.sin() * y), args, opset_version=17)
    report = opcheck.fix(Function(lambda x, y: x.sin()), args, "fixed.onnx", source=source)
    assert report.ok and len(onnx.load("fixed.onnx").graph.input) == 2


def test_the_reference_file_is_never_the_destination():
    right = traced(Net(), IMAGE)
    with pytest.raises(opcheck.InputError, match="overwrite the input"):
        opcheck.fix(right, IMAGE, right, source=files.edited(right, files.lose_a_slope))


@slow
def test_a_batch_size_that_was_only_relabelled_becomes_dynamic():
    def relabel(model):
        for value in (*model.graph.input, *model.graph.output):
            value.type.tensor_type.shape.dim[0].dim_param = "batch"

    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(256, 4)).eval()
    torch.onnx.export(model, IMAGE, "static.onnx", external_data=False)
    mended(model, IMAGE, files.edited("static.onnx", relabel))
    assert decibels(model, (randn(5, 4, 8, 8),)) > 100
