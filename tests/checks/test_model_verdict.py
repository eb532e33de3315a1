"""The whole model's verdict, both ways. The faults here show in no single node."""

import random

import numpy as np
import pytest
import torch
from onnxscript import opset20 as op
from torch.nn import functional

import opcheck
from tests.support import Function, aten, check, fails, randn

slow = pytest.mark.slow


def either(right, wrong):
    return wrong if torch.onnx.is_in_onnx_export() else right


def one_row(x):
    scale = torch.ones(3000, 1)
    scale[1234] = 1e-4
    return x * scale * either(1.0, 1 + (scale < 1) * 0.1)


def flat_boxes_and_scores(x):
    return torch.cat([x[:400].sigmoid() * 1280, (x[400:] * either(1.0, 0.9)).sigmoid()])


def tied_then_shifted(x):
    return x.relu().topk(8).indices + either(0, 100) * (torch.arange(8) > 4)


def cancelling_then_wrong(x):
    return (x + 1e4) - 1e4 + either(0.0, 0.5)


WRONG = {
    "one row": (one_row, randn(3000, 8)),
    "flat scores": (flat_boxes_and_scores, randn(600)),
    "tiny": (lambda x: x * either(1e-9, 1.1e-9), randn(4, 8)),
    "one half cast": (lambda x: x.half().float().exp() * either(1.0, 1.02), randn(64)),
    "bfloat16": (lambda x: x.float().tanh().mul(either(1.0, 1.05)).bfloat16(), randn(64)),
    "tie": (tied_then_shifted, torch.tensor([5.0, 4, 3, 2, 1, *[-1] * 20])),
    "float64 moves": (cancelling_then_wrong, randn(32)),
    "noise": (lambda x: x + 0.01 * torch.randn_like(x) + either(0.0, 0.02), randn(64)),
    "noise scale": (lambda x: x + torch.randn_like(x) * either(1.0, 3.0), randn(64)),
    "ones": (lambda x: x ** either(2, 3), torch.ones(4, 8)),
    "all NaN": (lambda x: (x / x.std()).abs() * either(1.0, 2.0), torch.zeros(4, 8)),
}
QUICK = ("one row", "one half cast", "tie", "noise", "all NaN")


@pytest.mark.parametrize("name", [n if n in QUICK else pytest.param(n, marks=slow) for n in WRONG])
def test_a_wrong_model_fails(name):
    (result,) = fails(check(*WRONG[name]), "model")

    assert (result.level, result.stage) == ("error", "capture")


def resized_argmax(x):
    return functional.interpolate(x, scale_factor=7.5, mode="bilinear").argmax(1)


def top_rows(x, weight, rows):
    return rows[(x @ weight * 1e-3 - 4.6).sigmoid().flatten().topk(300).indices // 40]


def fake_quantized(x, weight):
    for _ in range(3):
        x = torch.fake_quantize_per_tensor_affine((x @ weight).tanh(), 1 / 127, 0, -128, 127)
    return x


RIGHT = {
    "top-k": (top_rows, randn(900, 64), randn(64, 40), randn(900, 4)),
    "argmax": (resized_argmax, randn(1, 21, 96, 96) * 1e-2 + 10),
    "threshold": (
        lambda x, w: ((x @ w).tanh() * 300).round() > 7,
        randn(900, 200),
        randn(200, 99) / 9,
    ),
    "fake quantization": (fake_quantized, randn(2000, 128), randn(128, 128) / 9),
    "a little noise": (lambda x: x.exp() + 1e-3 * torch.randn_like(x), randn(64)),
    "dead channels": (lambda x, w: (x @ w - 9).relu(), randn(50, 30), randn(30, 200)),
    "sharp softmax": (lambda x, w: (x @ w * 9).softmax(-1), randn(50, 30), randn(30, 200)),
}


@pytest.mark.parametrize(
    "name", [n if n in ("top-k", "a little noise") else pytest.param(n, marks=slow) for n in RIGHT]
)
def test_a_right_model_passes_and_is_not_bypassed(name):
    (run,) = check(*RIGHT[name]).runs

    assert (run.status, run.whole_model.verdict) == (0, "pass")


@slow
def test_following_a_choice_does_not_hide_a_fault_after_it():
    def shifted(*args):
        return top_rows(*args) + either(0.0, 0.01)

    assert fails(check(shifted, *RIGHT["top-k"][1:]), "model")


@slow
def test_a_module_that_needs_gradients_is_its_own_reference():
    class Forces(torch.nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            assert torch.onnx.is_in_onnx_export() or y.requires_grad
            return y * either(1.0, 2.0)

    assert fails(check(Forces(4, 4), randn(2, 4)), "model")[0].stage == "capture"


@torch.library.custom_op("opcheck_tests::widths", mutates_args=())
def widths(spans: torch.Tensor) -> torch.Tensor:
    """Each span must start before it ends."""
    return spans[:, 1] - spans[:, 0]


widths.register_fake(lambda spans: spans.new_empty(spans.shape[0]))


@slow
def test_an_op_with_unknown_preconditions_gets_only_the_examples_own_rows():
    def translation(spans):
        return op.Abs(op.Sub(op.Gather(spans, 1, axis=1), op.Gather(spans, 0, axis=1)))

    table = {torch.ops.opcheck_tests.widths.default: translation}
    probes = ("example", "materialized", "edge")
    report = check(widths, randn(9, 2).sort().values, table=table, probes=probes)

    assert [result.verdict for result in report.results] == ["pass", "pass"]
    assert report.results[0].compared_on == ("example", "materialized")


class Remembers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.last = torch.zeros(4)
        self.step = 0
        self.generator = np.random.default_rng(0)
        self.table = None


class InAttribute(Remembers):
    def forward(self, x):
        y = x - self.last
        self.last = x * 2
        return y


class Counts(Remembers):
    def forward(self, x):
        self.step += 1
        return x * self.step


class Draws(Remembers):
    def forward(self, x):
        return x * float(self.generator.random())


class Caches(Remembers):
    def forward(self, x):
        self.step += 1
        return x if random.random() < 0 else x.sin()


class Rounds(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.sin()

    @staticmethod
    def symbolic(graph, x):
        return graph.op("mine::Sin", x)


@pytest.mark.parametrize(
    ("model", "settings", "rule", "words"),
    [
        (InAttribute(), {}, "OPC2004", "changes last"),
        (Counts(), {}, "OPC2005", "follows step"),
        pytest.param(Draws(), {}, "OPC2005", "follows generator", marks=slow),
        (lambda x: functional.dropout(x.sin(), training=True).exp(), {}, "OPC2007", "same output"),
        (lambda x: Rounds.apply(x), {}, "OPC2009", "Rounds.forward"),
        (functional.mish, {"opset_version": 17}, "OPC2010", "has opset 18"),
    ],
)
def test_what_one_call_cannot_show_is_named_with_its_cause(model, settings, rule, words):
    report = check(model, randn(4), export=settings)

    (result,) = fails(report, "model")
    is_harmless = rule in ("OPC2009", "OPC2010")
    assert (result.rule_id, report.status) == (rule, 0 if is_harmless else 1)
    assert words in result.message
    assert "eval()" not in str(report)


def test_state_that_changes_no_answer_is_no_warning():
    assert {result.verdict for result in check(Caches(), randn(4)).results} == {"pass"}


def test_training_mode_is_named_first_and_no_translation_is_blamed():
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.Tanh())

    report = opcheck.check(model, (randn(8, 4) + 3,))

    assert {result.rule_id for result in report.results if result.verdict == "fail"} == {"OPC2006"}
    assert "model.eval()" in report.runs[0].whole_model.message


@slow
def test_an_optimizers_fault_shows_behind_a_failing_node():
    def guarded_log(x):
        return (x.sin().relu() + 1e-9).log()

    x = randn(32)
    if torch.onnx.export(Function(guarded_log).eval(), (x,))(x)[0].isfinite().all():
        pytest.skip("mended upstream")

    report = check(guarded_log, x, table={aten.sin.default: lambda x: op.Cos(x)})

    assert [result.node for result in fails(report)] == ["sin"]
    own, explained = report.runs[0].whole_model.findings
    assert (own.stage, own.workaround, explained.suspects) == (
        "optimizer",
        "optimize=False",
        ("sin",),
    )
    assert "add" in own.suspects


def test_a_lost_guard_against_zero_is_an_error_by_default():
    term = 1e-5

    def unguarded_when_exported(x):
        total = x.abs().sum(-1, keepdim=True)
        return x / (total if torch.onnx.is_in_onnx_export() else total + term) + (total + term)

    report = check(unguarded_when_exported, randn(4, 8) + 1000)

    assert report.status == 1 and report.runs[0].whole_model.findings[0].trigger == "all zeros"
