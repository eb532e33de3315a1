"""Each general means, on a fault that the corpus does not have."""

from unittest import mock

import onnx
import pytest
import torch
from onnxscript import rewriter
from torch.nn import functional

from opcheck.mend import call_search
from opcheck.mend.means import empty_inputs, gathers, matrices, nans, special_values
from opcheck.mend.means.proposal import Proposal
from tests.mend.test_fix import assert_right, changes, fix, interface
from tests.support import Function, aten, op, randn

pytestmark = pytest.mark.slow
EDGE = {"probes": ["example", "edge"], "fail_on": "warning"}


def dynamic(*axes):
    return {"dynamic_shapes": ((dict.fromkeys(axes, torch.export.Dim.DYNAMIC),),)}


def only(means):
    return mock.patch.object(call_search, "TIERS", ((means.propose,),))


def stock(target, translation):
    """Plants a fault in the exporter's own translation, which fix cannot then fall back on."""
    from torch.onnx._internal.exporter._registration import OnnxDecompMeta, ONNXRegistry

    build = ONNXRegistry.from_torchlib

    def planted(opset_version=18):
        registry = build(opset_version)
        registry.functions[target.name()] = [OnnxDecompMeta(translation, target, None)]
        return registry

    return mock.patch.object(ONNXRegistry, "from_torchlib", staticmethod(planted))


def test_data_movement_becomes_a_gather_that_leaves_the_batch_dynamic():
    def model(x):
        return x.flip(2)

    with stock(aten.flip.default, lambda self, dims: op.Identity(self)), only(gathers):
        assert fix(model, randn(2, 3, 4), export=dynamic(0)).ok
    assert_right(model, randn(7, 3, 4))


def test_a_cure_for_fixed_sizes_is_none_for_a_dynamic_axis():
    with stock(aten.flip.default, lambda self, dims: op.Identity(self)), only(gathers):
        report = fix(lambda x: x.flip(1), randn(2, 3), export=dynamic(1))
    assert report.status == 1 and not report.runs[0].mending.written


@pytest.mark.parametrize(
    ("example", "narrowed"),
    [
        (4, lambda rows, size: rows.clamp(max=99) if size < 100 else rows),
        (40, lambda rows, size: rows * (rows.max() > 11) if size > 12 else rows),
    ],
)
def test_a_stand_in_is_tried_at_the_sizes_that_its_tracing_left_out(example, narrowed):
    def only_then(x, dims):
        return x.index_select(0, narrowed(torch.arange(x.shape[0] - 1, -1, -1), x.shape[0]))

    means = mock.Mock(propose=lambda fault: [Proposal("clamped", only_then)])
    with stock(aten.flip.default, lambda self, dims: op.Identity(self)), only(means):
        assert fix(lambda x: x.flip(0), randn(example), export=dynamic(0)).status == 1


def test_a_linear_op_becomes_a_matrix():
    def model(x):
        return x.cumsum(1)

    with stock(aten.cumsum.default, lambda self, dim: op.Identity(self)), only(matrices):
        assert fix(model, randn(2, 5), export=dynamic(0)).ok
    assert_right(model, randn(3, 5))


def test_an_elementwise_op_is_guarded_at_special_values():
    def via_division(self):
        return op.Div(self, op.Abs(self))

    with stock(aten.sign.default, via_division), only(special_values):
        assert fix(torch.sign, randn(200), **EDGE).ok
    assert_right(torch.sign, torch.tensor([0.0, -0.0, torch.inf, -2.0]).repeat(50))


def test_nan_is_carried_through_a_minimum():
    def model(x):
        return x.amin(1)

    with only(nans):
        assert fix(model, randn(50, 4), **EDGE).ok
    assert_right(model, torch.tensor([1.0, torch.nan, 0.5, 2.0]).repeat(50, 1))


def test_an_empty_input_is_guarded():
    def model(x):
        return x[x > 0].gt(1).any()

    with only(empty_inputs):
        assert fix(model, randn(200), **EDGE).ok
    assert_right(model, -torch.ones(200))


def test_an_op_on_weights_alone_becomes_its_result():
    class Rotation(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(randn(4, 4))

        def forward(self, x):
            return x @ torch.linalg.eigh(self.weight + self.weight.T)[1].abs()

    model = Rotation()
    assert "beforehand" in changes(fix(model, randn(2, 4)))[0].done
    assert_right(model, randn(2, 4) + 1)


def test_a_custom_op_is_replaced_with_its_python_code_inside_a_branch():
    @torch.library.custom_op("opcheck_tests::swish", mutates_args=())
    def swish(x: torch.Tensor, beta: float) -> torch.Tensor:
        return x * (beta * x).sigmoid()

    swish.register_fake(lambda x, beta: torch.empty_like(x))

    def model(x):
        return torch.cond(x.sum() > 0, lambda t: swish(t, 1.5), lambda t: t.cumprod(0), (x,))

    assert fix(model, randn(4).abs(), export=dynamic(0)).ok
    assert_right(model, randn(6).abs())
    assert_right(model, -randn(7).abs())


def test_a_size_that_a_decomposition_fixes_stays_dynamic():
    def model(x):
        return functional.adaptive_avg_pool1d(x, 3)

    assert fix(model, randn(1, 2, 7), export=dynamic(2)).ok
    assert_right(model, randn(1, 2, 12))


def test_half_precision_is_mended_for_its_float32_twin_too():
    def model(x):
        return functional.avg_pool2d(x, 2, divisor_override=2)

    x = randn(1, 2, 4, 4, dtype=torch.float16)
    assert fix(model, x).ok
    assert_right(model, x)


def test_the_output_keeps_the_name_that_a_plain_export_gives_it():
    def model(x):
        return x.flip(1)

    with stock(aten.flip.default, lambda self, dims: op.Neg(self)):
        torch.onnx.export(Function(model).eval(), (randn(3, 4),), "plain.onnx")
        assert changes(fix(model, randn(3, 4)))
    assert interface("fixed.onnx") == interface("plain.onnx")
    assert_right(model, randn(3, 4))


def test_the_snippet_for_a_rule_mends_a_plain_export(monkeypatch):
    def model(x):
        return (x.relu() - 1e-9).abs().log()

    [change] = changes(fix(model, randn(8)))
    monkeypatch.setattr(rewriter, "_DEFAULT_REWRITE_RULES", rewriter._DEFAULT_REWRITE_RULES)
    exec(change.snippet, {})
    torch.onnx.export(Function(model).eval(), (randn(8),), "plain.onnx")
    assert_right(model, randn(8), file="plain.onnx")


def test_a_wrong_fusion_is_stopped_by_one_node():
    def model(x, v):
        return (x.t() @ v).tanh()

    report = fix(model, randn(3, 3), randn(3))
    assert [change.added_nodes for change in changes(report)] == [1]
    assert_right(model, randn(3, 3), randn(3))


def test_an_untrue_declared_size_is_opened():
    class Recurrent(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = torch.nn.GRU(3, 4), torch.nn.GRU(4, 4)

        def forward(self, x):
            return self.second(self.first(x)[0])[0]

    model = Recurrent()
    report = fix(
        model, randn(4, 2, 3), export={"dynamic_shapes": ({0: "time"},)}, fail_on="warning"
    )
    assert report.ok
    assert onnx.load("fixed.onnx").graph.output[0].type.tensor_type.shape.dim[0].dim_param
    assert_right(model, randn(6, 2, 3))


def test_an_in_place_op_is_kept_from_a_wrong_type_promotion():
    def model(x):
        y = x * 2
        y /= 100000.0
        return y

    x = randn(4, dtype=torch.float16) * 8000
    assert changes(fix(model, x))
    assert_right(model, x)


def test_an_opset_that_conversion_misses_is_reached_by_the_other_exporter():
    def model(x):
        return functional.pad(x, (1, 2), mode="reflect").mean(1)

    export = {"opset_version": 13, "output_names": ["y"], **dynamic(0)}
    assert fix(model, randn(2, 3, 5), export=export, fail_on="warning").ok
    values, opset = interface("fixed.onnx")
    assert (values[-1].name, opset) == ("y", 13)
    assert_right(model, randn(4, 3, 5))


def test_an_overflow_is_not_just_moved_into_float64():
    def model(x):
        return x.cumsum(1).logcumsumexp(1)

    report = fix(model, randn(2, 80).abs() * 3, export={"dynamic_shapes": (({1: "length"},),)})

    assert report.ok
    assert_right(model, torch.full((2, 500), 2.0))
