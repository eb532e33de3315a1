"""A clamp inside a file that no input reaches, because a norm comes before it."""

import pytest
import torch
from torch import nn

import opcheck
from tests.files import compare, edited, is_clean, nodes, traced
from tests.support import fails, randn

pytestmark = pytest.mark.slow
X = (randn(8, 16),)


def normed():
    torch.manual_seed(0)
    return nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 32), nn.ReLU6(), nn.Linear(32, 4)).eval()


def lose_the_top(model):
    del nodes(model, "Clip")[0].input[2:]


@pytest.mark.parametrize("against_a_file", [False, True])
def test_a_lost_top_is_found_and_mended(against_a_file):
    right = traced(normed(), X)
    reference, wrong = right if against_a_file else normed(), edited(right, lose_the_top)

    [fail] = fails(report := compare(reference, X, wrong))
    assert report.status == 1
    assert (fail.op, fail.module, fail.probe) == ("onnx.Clip", "2", "materialized")
    assert opcheck.fix(reference, X, "fixed.onnx", source=wrong).ok


def test_right_clamps_behind_folded_norms_pass():
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), activation)
        for activation in (nn.ReLU6(True), nn.Hardswish(True), nn.Softplus(), nn.Hardsigmoid())
    ]
    model, args = nn.Sequential(*blocks).eval(), (randn(2, 4, 8, 8),)
    assert is_clean(compare(model, args, traced(model, args)))
