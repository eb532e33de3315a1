"""A narrow file is judged by what its own rounding explains."""

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from onnxruntime.quantization import QuantFormat, QuantType
from torch import nn

import opcheck
from opcheck.judge.case import Case
from opcheck.judge.criteria.criterion import BothSides, Traits
from opcheck.judge.criteria.snr import Snr
from opcheck.results import rules
from tests import files
from tests.data import Classifier, samples
from tests.files import compare, traced
from tests.support import Function, fails, randn

slow = pytest.mark.slow
X = (randn(2, 8, 64),)


def mlp():
    torch.manual_seed(0)
    first, second, third, last = (nn.Linear(64, size) for size in (64, 64, 64, 8))
    layers = first, nn.ReLU(), second, nn.LeakyReLU(0.2), third, nn.LayerNorm(64), last
    return nn.Sequential(*layers).eval()


def four_bits(path, **settings):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(path), block_size=16, **settings)
    quantizer.process()
    quantizer.model.save_model_to_file("int4.onnx")
    return "int4.onnx"


def behind_casts(path, dtype, top):
    def store(model):
        for tensor in [each for each in model.graph.initializer if len(each.dims) == 2]:
            name, weight = tensor.name, numpy_helper.to_array(tensor)
            scale = np.abs(weight).max() / np.float32(top)
            steps = np.rint(weight / scale) if dtype == np.int8 else weight / scale
            tensor.CopyFrom(numpy_helper.from_array(steps.astype(dtype), f"{name}.q"))
            model.graph.initializer.append(numpy_helper.from_array(scale, f"{name}.scale"))
            cast = helper.make_node("Cast", [f"{name}.q"], [f"{name}.f"], to=onnx.TensorProto.FLOAT)
            model.graph.node.insert(0, cast)
            model.graph.node.insert(
                1, helper.make_node("Mul", [f"{name}.f", f"{name}.scale"], [name])
            )

    return files.edited(path, store)


UNSIGNED = {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8}
SHORT = {"activation_type": QuantType.QInt16, "weight_type": QuantType.QInt16}
FORMS = {
    "half": ("float16", files.halved),
    "dynamic": ("int8", lambda path: files.dynamic_int8(path, reduce_range=True)),
    "qdq": ("int8", lambda path: files.static_int8(path, X[0], **UNSIGNED)),
    "clipping": ("int8", lambda path: files.static_int8(path, X[0] * 0.6, **UNSIGNED)),
    "operators": (
        "int8",
        lambda path: files.static_int8(path, X[0], quant_format=QuantFormat.QOperator, **UNSIGNED),
    ),
    "int16": (
        "int16",
        lambda p: files.static_int8(p, X[0], extra_options={"UseQDQContribOps": True}, **SHORT),
    ),
    "int4": ("int4", lambda path: four_bits(path, is_symmetric=True, accuracy_level=4)),
    "cast int8": ("int8", lambda path: behind_casts(path, np.int8, 127)),
    "cast float8": ("float8", lambda path: behind_casts(path, ml_dtypes.float8_e4m3fn, 448)),
}


def shipped(form, change=lambda model: None):
    model = mlp()
    with torch.no_grad():
        change(model)
    return FORMS[form][1](traced(model, X, opset_version=20))


def errors(report):
    return [(fail.module, fail.rule_id) for fail in fails(report) if fail.level == "error"]


def quick(*names, among=FORMS):
    return [each if each in names else pytest.param(each, marks=slow) for each in among]


@pytest.mark.parametrize("form", quick("cast int8"))
def test_a_right_file_passes_as_the_kind_that_its_graph_shows(form):
    report = compare(mlp(), X, shipped(form))
    assert report.status == 0 and report.runs[0].precision.kind == FORMS[form][0]
    assert report.runs[0].coverage == 1


@pytest.mark.parametrize("form", quick("dynamic"))
def test_other_weights_are_an_error_at_any_ratio(form):
    factor = {"half": 1.03, "int16": 1.03, "int4": 1.45, "cast float8": 1.2, "clipping": 1.4}
    path = shipped(form, lambda model: model[2].weight.mul_(factor.get(form, 1.09)))
    report = compare(mlp(), X, path, min_snr_db=3)

    assert report.status == 1 and report.runs[0].whole_model.verdict == "fail"
    assert errors(report) == [("2", rules.WRONG_WEIGHTS.id)]
    assert "nodes_to_exclude" not in fails(report)[0].message


@slow
@pytest.mark.parametrize("form", ["half", "dynamic", "qdq", "operators", "int4"])
def test_a_wrong_op_between_narrow_layers_is_blamed_and_not_the_layers(form):
    path = shipped(form, lambda model: setattr(model[3], "negative_slope", 0.01))
    assert errors(compare(mlp(), X, path)) == [("3", rules.WRONG_VALUES.id)]


@slow
@pytest.mark.parametrize("form", ["dynamic", "qdq", "operators"])
def test_a_wrong_bias_is_blamed_on_its_own_layer_alone(form):
    report = compare(mlp(), X, shipped(form, lambda model: model[2].bias.mul_(-2)))
    assert [module for module, _ in errors(report)] == ["2"]


@slow
def test_an_int16_scale_that_is_off_by_eight_percent_is_an_error():
    def spoil(model):
        [reader] = [
            n for n in model.graph.node if n.output[0] == files.nodes(model, "MatMul")[1].input[0]
        ]
        [scale] = [each for each in model.graph.initializer if each.name == reader.input[1]]
        other = numpy_helper.to_array(scale) * np.float32(1.08)
        model.graph.initializer.append(numpy_helper.from_array(other, "other"))
        reader.input[1] = "other"

    report = compare(mlp(), X, files.edited(shipped("int16"), spoil))
    assert report.status == 1 and len(errors(report)) == 1


def smooth(model):
    scales = torch.empty(64).uniform_(0.9, 1.1)
    model[5].weight.div_(scales)
    model[6].weight.mul_(scales)


def equalize(model):
    first, second = (torch.empty(64).uniform_(0.85, 1.2) for _ in range(2))
    model[0].weight.div_(first[:, None])
    model[0].bias.div_(first)
    model[2].weight.mul_(first / second[:, None])
    model[2].bias.div_(second)
    model[4].weight.mul_(second)


def tune(model):
    """As GPTQ does: far from the weights, but only where the inputs never go."""
    unseen = torch.linalg.svd(X[0].flatten(0, 1)).Vh[16:]
    model[0].weight.add_(0.03 * randn(64, 48) @ unseen)


def correct_the_bias(model):
    model[2].bias.add_(0.002 * randn(64))


@slow
@pytest.mark.parametrize("form", ["dynamic", "qdq", "operators"])
@pytest.mark.parametrize("tuning", [smooth, equalize, tune, correct_the_bias])
def test_weights_that_a_quantizer_tuned_pass(tuning, form):
    assert not errors(compare(mlp(), X, shipped(form, tuning), probes=["example"]))


@slow
def test_values_that_a_masks_scale_rounds_to_nothing_are_costly_and_not_wrong():
    mask = torch.zeros(64).index_fill(0, torch.arange(48, 64), -1e30)
    model = Function(lambda x: (x.sin() + mask).softmax(-1))
    found = fails(compare(model, X, files.static_int8(traced(model, X), X[0])))
    assert {fail.rule_id for fail in found} == {rules.COSTLY_LAYER.id}


@pytest.mark.parametrize(
    ("dtype", "off", "level"),
    [(torch.int64, 0.3, "none"), (torch.int64, 0.6, "error"), (torch.float32, 0.3, "error")],
)
def test_the_limit_holds_at_other_sizes_but_is_lower_for_a_repeated_text(dtype, off, level):
    criterion, expected = Snr(Traits(["y"], "int8", lossy=[0]), opcheck.Options()), randn(8, 8)

    def judged(length, origin, error):
        case = Case("shapes", [[torch.ones(2, length, dtype=dtype)]], origin)
        sides = BothSides(case, [expected * (1 + error)], [expected], list, list, list)
        return criterion.judge(sides, [0])

    criterion.observe(judged(4, "real", 0.08))
    assert judged(9, "derived", off).level == level


@slow
def test_a_layer_that_leaves_nothing_of_its_signal_is_costly_and_no_later_one_is_wrong():
    model, args = Classifier(2000), (samples(8, 1, 16),)
    [fail] = fails(compare(model, args, files.dynamic_int8(traced(model, args))))
    assert (fail.module, fail.rule_id) == ("layers.1", rules.COSTLY_LAYER.id)


@slow
def test_a_long_int8_chain_blames_nothing():
    torch.manual_seed(0)
    pairs = ((nn.Linear(8, 8), nn.LeakyReLU(0.9)) for _ in range(100))
    model, args = nn.Sequential(*(each for pair in pairs for each in pair)), (randn(2, 8),)
    for layer in model[::2]:
        nn.init.orthogonal_(layer.weight, 1.05)
    path = files.dynamic_int8(traced(model, args), weight_type=QuantType.QUInt8)
    assert not fails(compare(model, args, path))
