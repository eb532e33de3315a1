"""The nodes inside a branch or a loop are lined up like any others."""

import copy

import pytest
import torch
from torch import nn

import opcheck
from opcheck.results import rules
from tests import files
from tests.files import compare, traced
from tests.support import Function, fails, randn

slow = pytest.mark.slow
X = (randn(4, 8, 16),)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.third, self.other = (nn.Linear(16, 16) for _ in range(4))
        self.act = nn.LeakyReLU(0.2)

    def forward(self, x):
        x = self.first(x)
        if x.abs().sum() > -1:
            y = self.third(self.act(self.second(self.act(self.first(x)))))
        else:
            y = self.other(x)
        return y.tanh()


class Turns(Branches):
    def forward(self, x):
        h = x[0]
        for i in range(x.shape[0]):
            h = self.third(self.act(self.second(h) + x[i]))
        return h


class Cond(Branches):
    def forward(self, x):
        def taken(x):
            return self.third(self.act(self.second(x)))

        return torch.cond(x.abs().sum() > -1, taken, lambda x: self.other(x), (self.first(x),))


def exported(model, name="model.onnx", factor=1.0):
    model = copy.deepcopy(model).eval()
    model.second.weight.data *= factor
    if isinstance(model, Cond):
        torch.onnx.export(model, X, name, verbose=False)
        return name
    return traced(torch.jit.script(model), X, name, input_names=["x"], dynamic_axes={"x": {0: "n"}})


def test_the_taken_branch_is_checked_and_the_other_is_not_called_covered():
    report = compare(Branches(), X, exported(Branches()), probes=["example"])
    passed = {result.module for result in report.results if result.verdict == "pass"}

    assert report.ok and {"second", "act", "third"} <= passed
    assert 0.5 < report.runs[0].coverage < 1
    listed = {node.name for node in report.runs[0].graph}
    assert all(listed.issuperset(result.onnx_nodes) for result in report.results)


@slow
@pytest.mark.parametrize("kind", [Branches, Turns, Cond])
def test_a_fault_inside_is_placed_at_its_own_layer(kind):
    [fail] = fails(compare(kind().eval(), X, exported(kind(), factor=1.1)))
    assert (fail.rule_id, fail.stage) == (rules.WRONG_WEIGHTS.id, "file")
    assert fail.op in ("onnx.MatMul", "onnx.Gemm") and "second.weight" in fail.message


@slow
@pytest.mark.parametrize("kind", [Branches, Turns])
def test_a_fault_inside_is_placed_and_mended_by_another_file(kind):
    right, wrong = exported(kind(), "right.onnx"), exported(kind(), factor=1.1)
    [fail] = fails(compare(right, X, wrong))
    assert fail.op in ("onnx.MatMul", "onnx.Gemm")
    assert opcheck.fix(right, X, "fixed.onnx", source=wrong).ok
    assert compare(kind(), X, "fixed.onnx").ok


@slow
@pytest.mark.parametrize("factor", [1.0, 1.15])
def test_an_int8_branch_is_judged_by_its_own_rounding(factor):
    settings = {"extra_options": {"EnableSubgraph": True}, "reduce_range": True}
    report = compare(
        Branches(), X, files.dynamic_int8(exported(Branches(), factor=factor), **settings)
    )

    assert [fail.module for fail in fails(report)] == ["second"] * (factor > 1)
    assert {"second", "third"} <= {layer.module for layer in report.runs[0].precision.layers}


class Gated(nn.Module):
    def __init__(self, slope):
        super().__init__()
        self.slope = slope

    def forward(self, x):
        if x.sum() > 0:
            return x.sin()
        return x.cos() * self.slope


@slow
def test_a_fault_in_the_files_other_branch_is_not_laid_on_the_models_code():
    args = (X[0].abs(),)
    path = traced(torch.jit.script(Gated(2.0)), args)
    report = compare(Gated(1.0), args, path, inputs=[(-args[0],)])

    assert report.status == 1
    assert {f.party for result in report.results for f in result.findings} == {"file"}


@slow
def test_a_fault_in_the_files_mask_is_not_laid_on_the_models_code():
    def pooled(x, mask):
        return x.sum(1) if mask.all() else (x * mask).sum(1)

    args, padded = (randn(2, 6), torch.ones(2, 6)), (randn(2, 6), torch.ones(2, 6).tril(3))
    wrong = traced(Function(lambda x, mask: (x * mask.flip(1)).sum(1)), args)
    baked = traced(Function(pooled), args, "baked.onnx")

    for path, party in ((wrong, "file"), (baked, "model")):
        whole = compare(Function(pooled), args, path, inputs=[padded]).runs[0].whole_model
        assert whole.findings[0].party == party
