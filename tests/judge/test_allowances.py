"""What one element, one part of an output or one of torch's switches may not excuse elsewhere."""

import ast
import inspect
import itertools

import pytest
import torch

from opcheck.judge import limits
from opcheck.judge.outcome import Differs, Inconclusive, Match
from tests.files import compare, traced
from tests.judge.test_excuses import model, node
from tests.support import Mlp, aten, check, randn


def test_each_limit_is_followed_by_its_reason():
    body = ast.parse(inspect.getsource(limits)).body[1:]

    for limit, text in itertools.zip_longest(body[::2], body[1::2]):
        assert isinstance(limit, ast.Assign)
        assert isinstance(text, ast.Expr), ast.unparse(limit)


@pytest.mark.parametrize("size", [1, 1e-2], ids=["alike", "scores beside boxes"])
@pytest.mark.parametrize(("is_a_run", "kind"), [(False, Inconclusive), (True, Match)])
def test_much_of_an_output_is_not_far_off_unless_pytorch_gives_the_same(size, is_a_run, kind):
    expected, part = randn(50, 20).abs() + 1, torch.arange(20) < 9
    expected[:, part] *= size
    runs = [expected * (1 + share * part) for share in (0.25, -0.25, 0.4 if is_a_run else 0.2)]

    assert isinstance(model(expected * (1 + 0.4 * part), expected, *runs), kind)


@pytest.mark.parametrize(("fault", "kind"), [(0, Match), (1e-3, Differs)])
def test_an_ill_conditioned_row_excuses_no_other(fault, kind):
    x = randn(32, 64)
    x[0] += 1e5
    actual = torch.nn.functional.layer_norm(x.double(), [64]).float()
    actual[1:] *= 1 + fault

    assert isinstance(node(aten.layer_norm.default, [x], [actual], [64]), kind)


@pytest.mark.parametrize(("fault", "kind"), [(0, Match), (1e-2, Differs)])
def test_a_huge_element_excuses_no_other(fault, kind):
    x = randn(64).abs() + 1
    x[0] = 1e-7
    actual = (1 / x).nextafter(x) + fault

    assert isinstance(node(aten.reciprocal.default, [x], [actual]), kind)


class Precision(torch.nn.Module):
    """Not every CPU has the fast kernels, so the module also reads the switches."""

    def forward(self, x):
        kernels = torch.backends.mkldnn
        is_fast = "bf16" in (kernels.matmul.fp32_precision, kernels.conv.fp32_precision)
        return x @ x + (is_fast and not torch.onnx.is_in_onnx_export())


def test_the_reference_does_not_inherit_a_lower_precision():
    torch.backends.mkldnn.conv.fp32_precision = "bf16"
    torch.set_float32_matmul_precision("medium")
    try:
        report = check(Precision(), randn(128, 128))
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.backends.mkldnn.conv.fp32_precision = "none"

    assert {result.verdict for result in report.results} == {"pass"}
    assert not report.runs[0].excuses


@pytest.mark.slow
def test_the_callers_autocast_does_not_blur_the_reference_of_a_float32_file():
    model, args = Mlp().eval(), (randn(4, 8),)
    path = traced(model, args)
    with torch.autocast("cpu"):
        right = compare(model, args, path)
        model.layers[1].weight.data *= 1.005
        wrong = compare(model, args, path)

    assert (right.status, wrong.status) == (0, 1)
