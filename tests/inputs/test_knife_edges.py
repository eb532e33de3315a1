"""Resizes that are wrong only at scattered sizes."""

import onnxruntime
import pytest
import torch
from torch.nn import functional

import opcheck
from tests.support import check, fails, randn

HEIGHT = {"dynamic_shapes": ({2: torch.export.Dim.DYNAMIC},)}


class Resized(torch.nn.Module):
    def __init__(self, **how):
        super().__init__()
        self.how = how

    def forward(self, x):
        return functional.interpolate(x.tanh(), **self.how)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "wrong_at"),
    [
        ({"scale_factor": 0.7}, 90),
        ({"scale_factor": 0.7, "mode": "bilinear"}, 90),
        ({"scale_factor": 0.7, "mode": "nearest-exact"}, 23),
        ({"size": (14, 14)}, 26),
        ({"scale_factor": 2}, None),
        ({"size": (14, 14), "mode": "bilinear"}, None),
    ],
    ids=str,
)
def test_both_commands_find_the_sizes(how, wrong_at):
    model, x = Resized(**how).eval(), randn(1, 2, 16, 8)
    torch.onnx.export(model, (x,), "model.onnx", verbose=False, **HEIGHT)
    if wrong_at:
        witness = randn(1, 2, wrong_at, 8)
        [got] = onnxruntime.InferenceSession("model.onnx").run(None, {"x": witness.numpy()})
        if got.shape == (want := model(witness).numpy()).shape and abs(got - want).max() < 1e-3:
            pytest.skip("upstream has fixed it")

    for report in (check(model, x, export=HEIGHT), opcheck.compare(model, (x,), "model.onnx")):
        assert [result.probe for result in fails(report, "model")] == ["shapes"] * bool(wrong_at)
