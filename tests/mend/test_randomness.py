"""A model that is meant to be random gives a file that is, with the same distribution."""

import random

import numpy as np
import onnxruntime
import pytest
import torch
from torch.nn import functional

import opcheck
from tests.mend.test_fix import fix
from tests.support import Function

pytestmark = pytest.mark.slow


def noisy(x):
    return x + torch.from_numpy(np.random.normal(1, 3, x.shape).astype(np.float32))


@pytest.mark.parametrize(
    ("model", "export"),
    [
        (lambda x: x * random.uniform(0.5, 2.0), {}),
        (lambda x: x + random.randint(1, 3), {"dynamo": False}),
        (noisy, {"dynamic_shapes": (({0: "batch"},),)}),
        (lambda x: functional.dropout(x * 2, 0.25, training=True) + 1, {}),
    ],
)
def test_each_run_draws_anew(model, export):
    x = torch.ones(4, 8)
    report = fix(model, x, export=export)
    assert report.ok, str(report)

    session = onnxruntime.InferenceSession("fixed.onnx")
    feeds = {session.get_inputs()[0].name: x.numpy()}
    actual = np.array([session.run(None, feeds)[0][1, 2] for _ in range(3000)])
    expected = np.array([model(x)[1, 2] for _ in range(3000)])
    assert abs(actual.mean() - expected.mean()) < 0.15 * expected.std()
    assert actual.std() == pytest.approx(expected.std(), rel=0.15)
    assert opcheck.compare(Function(model).eval(), (x,), "fixed.onnx").ok


def test_a_draw_that_has_no_random_op_is_left_as_an_error():
    assert fix(lambda x: x * random.betavariate(2, 2), torch.ones(4, 8)).status == 1
