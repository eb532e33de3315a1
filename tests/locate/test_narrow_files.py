"""Float16 and quantized files: how much they lose, and where."""

import onnx
import pytest
import torch
from torch import nn

from opcheck.judge import snr
from opcheck.results import rules
from tests import files
from tests.checks.test_compare import with_weight
from tests.data import decibels
from tests.files import IMAGE, LARGE, TOKENS, Net, Outlier, Squares, compare, is_clean, traced
from tests.support import Function, fails, randn

slow = pytest.mark.slow


def test_the_layer_that_costs_is_ranked_first_and_its_name_cures_the_quantizer():
    path = traced(Outlier(), TOKENS)
    report = compare(Outlier(), TOKENS, files.dynamic_int8(path))
    [fail] = fails(report)
    assert (fail.module, fail.rule_id, fail.level) == ("layers.2", rules.COSTLY_LAYER.id, "error")
    loss = report.runs[0].precision
    assert loss.kind == "int8" and loss.layers[0].module == "layers.2"
    assert loss.layers[0].snr_db == pytest.approx(loss.outputs[0].snr_db, abs=1)
    assert "layers.2" in report.runs[0].whole_model.message

    better = files.dynamic_int8(path, nodes_to_exclude=list(loss.layers[0].onnx_nodes))
    after = compare(Outlier(), TOKENS, better, min_snr_db=10)
    assert is_clean(after) and after.runs[0].precision.outputs[0].snr_db > 10


def test_an_overflow_that_the_cpu_hides_is_an_error_at_its_line():
    report = compare(Squares(), LARGE, files.halved(traced(Squares(), LARGE)))
    [fail] = fails(report)
    assert (fail.rule_id, fail.level) == (rules.HALF_OVERFLOW.id, "error")
    assert fail.location.code == "square = h * h"
    assert report.runs[0].whole_model.verdict == "fail" and report.status == 1


def test_an_output_lost_to_an_overflow_gets_no_list_of_layers_that_would_not_help():
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16)).eval()
    model[1].weight.data *= 1e4
    report = compare(model, LARGE, files.halved(traced(model, LARGE), keep_io_types=False))

    assert report.runs[0].precision.outputs[0].snr_db == "-inf"
    assert [fail.rule_id for fail in fails(report)] == [rules.HALF_OVERFLOW.id]
    assert str(report).count("node_block_list") == 1 and "costliest" not in str(report)


@slow
def test_an_overflow_is_looked_for_on_the_users_inputs_and_its_block_list_ends_it():
    small, path = (randn(4, 16),), traced(Squares(), LARGE)
    assert is_clean(compare(Squares(), small, files.halved(path)))
    [fail] = fails(compare(Squares(), small, files.halved(path), inputs=[LARGE]))
    assert (fail.rule_id, fail.probe) == (rules.HALF_OVERFLOW.id, "user")
    assert str(list(fail.onnx_nodes)) in fail.findings[0].advice


@slow
def test_a_mask_that_becomes_infinite_is_no_overflow():
    class Masked(nn.Module):
        def forward(self, scores, mask):
            return (scores * 30 + (1 - mask) * -65000.0 - 600).softmax(-1)

    args = (randn(4, 8), torch.tensor([1.0] * 6 + [0.0] * 2))
    report = compare(Masked(), args, files.halved(traced(Masked(), args), max_finite_val=65504))
    assert not [fail for fail in fails(report) if fail.rule_id == rules.HALF_OVERFLOW.id]
    assert report.runs[0].node_counts["pass"]


@slow
def test_a_lost_channel_is_an_error_though_the_output_is_clear():
    class Detector(nn.Module):
        def forward(self, x):
            y = x.sigmoid()
            return torch.cat([y[:, :4] * 640, y[:, 4:]], 1)

    args = (randn(1, 6, 50),)
    report = compare(Detector(), args, files.static_int8(traced(Detector(), args), args[0]))
    [output], [fail] = report.runs[0].precision.outputs, fails(report)
    assert output.snr_db > 30 and output.worst_channel in ("[:, 4]", "[:, 5]")
    assert (fail.op, fail.level) == ("onnx.Concat", "error")


@slow
@pytest.mark.parametrize("form", ["QDQ", "QOperator", "half"])
def test_an_ordinary_narrow_file_passes_with_its_layers_ranked(form):
    from onnxruntime.quantization import QuantFormat, QuantType

    path = traced(Net(), IMAGE)
    unsigned = {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8}
    if form == "half":
        narrow = files.halved(path)
    else:
        narrow = files.static_int8(path, IMAGE[0], quant_format=QuantFormat[form], **unsigned)
    report = compare(Net(), IMAGE, narrow)
    assert is_clean(report)
    assert {"head", "stages.0.0"} <= {layer.module for layer in report.runs[0].precision.layers}
    assert compare(Net(), IMAGE, narrow, min_snr_db=100).status == 1


@slow
def test_int8_weights_of_another_checkpoint_are_not_taken_for_rounding():
    older = Outlier()
    older.layers[3].weight.data = older.layers[3].weight.data.flip(0)
    path = files.dynamic_int8(traced(older, TOKENS), nodes_to_exclude=["/layers.2/MatMul"])
    [fail] = fails(compare(Outlier(), TOKENS, path))
    assert (fail.module, fail.rule_id) == ("layers.3", rules.WRONG_WEIGHTS.id)


@slow
def test_four_bit_weights():
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32))
    path = traced(model, TOKENS)
    quantizer = MatMulNBitsQuantizer(onnx.load(path), block_size=16)
    quantizer.process()
    quantizer.model.save_model_to_file("int4.onnx")
    report = compare(model, TOKENS, "int4.onnx")
    loss = report.runs[0].precision
    assert report.ok and loss.kind == "int4"
    names = {name for layer in loss.layers for name in layer.onnx_nodes}
    assert names == {node.name for node in files.nodes(onnx.load(path), "MatMul")}


@slow
def test_a_real_fault_in_a_float16_file_is_not_taken_for_rounding():
    path = files.halved(files.edited(traced(Net(), IMAGE), files.lose_a_slope))
    [fail] = fails(compare(Net(), IMAGE, path))
    assert (fail.module, fail.rule_id) == ("stages.1.2", rules.WRONG_VALUES.id)


@slow
def test_the_published_files_of_minilm():
    transformers = pytest.importorskip("transformers")
    from huggingface_hub import hf_hub_download

    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = transformers.AutoModel.from_pretrained(name).eval()
    texts = ["The quick brown fox jumps over the lazy dog near the river bank.", "A short one."]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = dict(tokenizer(texts, padding=True, return_tensors="pt"))
    plain, int8 = (
        compare(model, (), hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{each}.onnx"), tokens)
        for each in ("model", "model_quantized")
    )
    assert is_clean(plain) and int8.ok
    wanted = {
        name
        for name, module in model.named_modules()
        if name.endswith(
            ("query", "key", "value", "dense", "LayerNorm", "act_fn", "attention.self")
        )
    }
    assert wanted - {result.module for result in plain.results} == {"pooler.dense"}
    assert 12 < int8.runs[0].precision.outputs[0].snr_db < 20


@slow
def test_an_output_that_no_narrow_node_reaches_is_judged_as_float32():
    class TwoHeads(nn.Module):
        def __init__(self, slope):
            super().__init__()
            torch.manual_seed(0)
            self.layer, self.activation = nn.Linear(32, 32), nn.LeakyReLU(slope)

        def forward(self, x):
            return self.layer(x), self.activation(x)

    assert compare(TwoHeads(0.2), TOKENS, files.dynamic_int8(traced(TwoHeads(0.2), TOKENS))).ok
    report = compare(TwoHeads(0.2), TOKENS, files.dynamic_int8(traced(TwoHeads(0.21), TOKENS)))
    assert report.status == 1 and [
        fail.module for fail in fails(report) if fail.level == "error"
    ] == ["activation"]


def test_a_lone_label_that_differs_is_a_warning():
    class Label(nn.Module):
        def __init__(self, sign):
            super().__init__()
            torch.manual_seed(0)
            self.layer, self.sign = nn.Linear(32, 32), sign

        def forward(self, x):
            return (self.layer(x).sum((0, 1)) * self.sign).argmax(0, keepdim=True)

    report = compare(Label(1), TOKENS, files.dynamic_int8(traced(Label(-1), TOKENS)))
    assert "other labels" in report.runs[0].whole_model.message


def three_layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 8), nn.Softmax(-1))


@slow
def test_a_wrong_op_in_a_float16_file_is_an_error_though_the_output_is_only_noisy():
    def swap(model):
        files.nodes(model, "Tanh")[0].op_type = "Softsign"

    model = three_layers()
    report = compare(model, TOKENS, files.halved(files.edited(traced(model, TOKENS), swap)))

    assert 20 < report.runs[0].precision.outputs[0].snr_db < 30
    [fail] = fails(report)
    assert (fail.op, fail.level, len(fail.findings)) == ("onnx.Softsign", "error", 1)


@slow
def test_other_weights_in_an_int8_file_are_placed_at_their_own_layer():
    model, args = three_layers(), (randn(16, 32),)
    stale = with_weight(traced(model, args), "0.weight", lambda rows: rows.sort(0))

    [fail] = fails(compare(model, args, files.dynamic_int8(stale)))
    assert (fail.module, fail.rule_id) == ("0", rules.WRONG_WEIGHTS.id)


@slow
def test_a_norm_that_magnifies_rounding_is_costly_and_not_wrong():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(16, 16), Function(lambda x: x + 100), nn.LayerNorm(16), nn.Linear(16, 4)
    )
    args = (randn(8, 16),)
    report = compare(model, args, files.halved(traced(model, args)))

    assert is_clean(report) and 20 < report.runs[0].precision.layers[0].snr_db < 40


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.gate, self.head = nn.Linear(16, 4), nn.Linear(16, 64)
        self.experts = nn.ModuleList(nn.Linear(16, 16) for _ in range(4))
        self.eval()

    def forward(self, x):
        weights, chosen = self.gate(x).softmax(-1).topk(4)
        every = torch.stack([expert(x) for expert in self.experts], -2)
        picked = every.gather(-2, chosen[..., None].expand(every.shape))
        return self.head((picked * weights[..., None]).sum(-2))


def test_the_output_of_a_mixture_of_experts_is_no_ranking():
    model, args = Experts(), (randn(8, 16),)
    path = files.dynamic_int8(traced(model, args, input_names=["x"]), reduce_range=True)
    loss = compare(model, args, path, min_snr_db=80).runs[0].precision

    assert loss.outputs[0].snr_db == pytest.approx(decibels(model, path, [*args]), abs=0.1)
    assert all(loss.outputs[0].snr_db - 1 < layer.snr_db < 80 for layer in loss.layers)


def test_the_rows_of_a_ranking_may_change_places_but_not_its_columns():
    boxes = randn(2, 30, 6)

    def ratio(actual):
        return snr.ratios(["boxes"], [boxes], [actual], reordered=[0])[0].db

    assert ratio(boxes.flip(1)) > 60 and ratio(boxes.sort(1).values) < 6
