"""What a quantized file's noise is put down to, and ``fix`` to an agreement."""

import platform
import shutil
import sys
from pathlib import Path

import onnx
import pytest
import torch
from onnxruntime import quantization
from torch import nn

import opcheck
from tests import files
from tests.data import Classifier, decibels, exported, flips, samples
from tests.files import compare
from tests.support import fails

slow = pytest.mark.slow
X, UNSEEN = samples(400), samples(1000, seed=2).split(1)
EXAMPLE, ONES = (X[:2],), X.split(1)
IMAGES = samples(120, 3, 10, 10)


class Pictures(nn.Module):
    """One channel of convs.1 has huge weights, and the layer after it undoes that."""

    def __init__(self, outlier=1.0):
        super().__init__()
        torch.manual_seed(0)
        self.convs = nn.ModuleList(nn.Conv2d(n, 16, 3, padding=1) for n in (3, 16, 16, 16, 16, 16))
        self.norm, self.head = nn.BatchNorm2d(16), nn.Linear(400, 64)
        self.norm.running_var.uniform_(0.5, 2)
        for conv in self.convs:
            nn.init.kaiming_normal_(conv.weight)
        self.convs[1].weight.data[0] *= outlier
        self.convs[2].weight.data[:, 0] /= outlier
        self.eval()

    def forward(self, x):
        x = self.norm(self.convs[0](x)).relu()
        x = x + self.convs[2](self.convs[1](x).relu())
        for conv in self.convs[3:]:
            x = conv(x).relu()
        return self.head(nn.functional.max_pool2d(x, 2).flatten(1))


def qdq(model, seen=IMAGES, **settings):
    return files.static_int8(exported(model, IMAGES[:2]), seen, **settings)


def fixed(model, example, path, inputs, **options):
    options = opcheck.Options(inputs=inputs, **options)
    report = opcheck.fix(model, example, "fixed.onnx", options=options, source=path)
    assert not report.runs[0].errors
    return report


@pytest.mark.parametrize("form", ["qdq", pytest.param("dynamic", marks=slow)])
def test_the_ranking_and_the_list_are_what_the_quantizer_then_gives(form):
    model, data = (Pictures(60), IMAGES) if form == "qdq" else (Classifier(200), X)

    def quantized(**settings):
        if form == "qdq":
            return qdq(model, **settings)
        return files.dynamic_int8(exported(model, X[:2]), **settings)

    report = compare(model, (data[:2],), quantized(), inputs=data.split(1), min_agreement=0.99)
    loss, ones = report.runs[0].precision, data.split(1)
    assert report.status == 1 and str(report).count("nodes_to_exclude=") == 1 and loss.cpu

    # A Relu that the quantizer has folded into a layer counts as part of it.
    alone = quantized(nodes_to_quantize=[*loss.layers[0].onnx_nodes, "/Relu_1"])
    assert decibels(model, alone, ones) == pytest.approx(loss.layers[0].snr_db, abs=1)
    better = quantized(nodes_to_exclude=list(loss.exclusion.nodes))
    assert decibels(model, better, ones) == pytest.approx(loss.exclusion.snr_db, abs=1)
    assert loss.exclusion.snr_db > loss.outputs[0].snr_db + 10


@slow
def test_a_range_that_calibration_missed_is_told_from_a_coarse_scale_and_calibrated_again():
    model, ones = Pictures(), IMAGES.split(1)
    coarse = compare(Pictures(60), (IMAGES[:2],), qdq(Pictures(60)), inputs=ones)
    assert coarse.runs[0].precision.layers[0].cause == "coarse"
    clipped = compare(model, (IMAGES[:2],), path := qdq(model, IMAGES / 6), inputs=ones)
    assert clipped.runs[0].precision.layers[0].cause == "clipped"

    report = fixed(model, (IMAGES[:2],), path, ones, min_agreement=0.99)
    [change] = report.runs[0].mending.changes
    assert report.ok and "calibrated again" in change.done
    assert decibels(model, "fixed.onnx", samples(50, 3, 10, 10, seed=5).split(1)) > 20


def test_the_mended_file_keeps_its_size_and_reaches_its_budget_on_other_inputs():
    model = Classifier(300, width=128)
    path = files.dynamic_int8(exported(model, X[:2]))
    report = fixed(model, EXAMPLE, path, iter(ONES), min_agreement=0.95)

    run = report.runs[0]
    assert report.ok and run.agreement.is_unseen and run.agreement.count == 200
    assert len(flips(model, "fixed.onnx", UNSEEN)) < 50 < len(flips(model, path, UNSEEN))
    assert Path("fixed.onnx").stat().st_size < 1.2 * path.stat().st_size
    assert len(files.nodes(onnx.load("fixed.onnx"), "MatMulInteger")) == 3
    assert [point.is_chosen for point in run.mending.points].count(True) == 1
    report.save_html("page.html")
    assert "Agreement against size" in Path("page.html").read_text(encoding="utf-8")


@slow
def test_a_scale_for_each_channel_is_tried_before_any_layer_is_widened():
    model = Classifier()
    model.layers[3].weight.data[0] *= 100
    model.layers[3].bias.data[0] = -1e4
    path = files.dynamic_int8(exported(model, X[:2]), weight_type=quantization.QuantType.QUInt8)
    [change] = fixed(model, EXAMPLE, path, ONES, min_agreement=0.93).runs[0].mending.changes
    assert change.snippet == "per_channel=True"


@slow
def test_a_budget_that_takes_most_of_the_savings_is_refused_with_one_that_does_not():
    def exact(actual, expected):
        return float((actual - expected).abs().max() < 1e-4)

    model = Classifier(300, width=128)
    path = files.dynamic_int8(exported(model, X[:2]))
    report = fixed(model, EXAMPLE, path, ONES[:80], min_agreement=0.9, metric=exact)
    assert report.status == 1 and not Path("fixed.onnx").exists()
    assert "cannot be met" in str(report) and "--min-agreement" in str(report)


@slow
def test_a_qoperator_file_gets_the_fewest_layers_from_the_reference():
    model, unsigned = Pictures(60), quantization.QuantType.QUInt8
    form = {"quant_format": quantization.QuantFormat.QOperator, "activation_type": unsigned}
    report = fixed(model, (IMAGES[:2],), qdq(model, **form), IMAGES.split(1), min_agreement=0.98)
    assert report.ok and report.runs[0].agreement.is_unseen
    assert len(files.nodes(onnx.load("fixed.onnx"), "QLinearConv")) >= 3


@slow
@pytest.mark.parametrize("form", ["two bits", "four bits as QDQ", "unnamed"])
def test_the_names_are_those_that_the_quantizer_knows(form):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    model, args = nn.Sequential(Classifier(200)), (X[:8, None],)
    plain = onnx.load(files.traced(model, args))
    if form == "unnamed":
        for node in plain.graph.node:
            node.name = ""
        onnx.save(plain, "model.onnx")
        path, names = files.dynamic_int8("model.onnx"), {n.output[0] for n in plain.graph.node}
    else:
        names, path = {node.name for node in files.nodes(plain, "MatMul")}, "narrow.onnx"
        settings = {"bits": 2} if "two" in form else {"quant_format": quantization.QuantFormat.QDQ}
        quantizer = MatMulNBitsQuantizer(plain, block_size=16, **settings)
        quantizer.process()
        quantizer.model.save_model_to_file(path)
    found = compare(model, args, path, min_snr_db=40).runs[0].precision.exclusion
    assert set(found.nodes) <= names and found.needs_names == (form == "unnamed")


@slow
@pytest.mark.skipif(
    not shutil.which("valgrind") or platform.machine() != "x86_64",
    reason="valgrind stands in for an x86 CPU without VNNI",
)
def test_saturation_is_put_down_to_the_cpu_and_cured_by_a_reduced_range():
    wrapper = Path("python")
    wrapper.write_text(f'#!/bin/sh\nexec valgrind -q --tool=none "{sys.executable}" "$@"\n')
    wrapper.chmod(0o755)
    model = Classifier()
    for layer in model.layers:
        layer.weight.data = layer.weight.data.sign() / 6
    path, runtime = files.dynamic_int8(exported(model, X[:2])), {"python": str(wrapper.absolute())}

    report = compare(model, EXAMPLE, path, inputs=ONES, runtime_options=runtime)
    fail = report.runs[0].whole_model
    assert not fails(report)
    assert report.runs[0].precision.saturates and "reduce_range=True" in fail.findings[0].advice
    assert fail.findings[0].party == "runtime" and not report.runs[0].precision.exclusion
    report = fixed(model, EXAMPLE, path, ONES, min_agreement=0.9, runtime_options=runtime)
    assert report.ok and [c.snippet for c in report.runs[0].mending.changes] == [
        "reduce_range=True"
    ]


def test_a_lost_channel_is_not_put_down_to_saturation_on_any_cpu():
    class Detector(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.body, self.head = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 6, 1)
            self.body.weight.data = self.body.weight.data.sign() / 6

        def forward(self, x):
            found = self.head(self.body(x).relu()).sigmoid().flatten(2)
            return torch.cat([found[:, :4] * 640, found[:, 4:]], 1)

    model = Detector().eval()
    result = compare(model, (IMAGES[:2],), qdq(model)).runs[0].whole_model

    assert result.findings[0].party != "runtime" and "torch.cat" in result.location.code
