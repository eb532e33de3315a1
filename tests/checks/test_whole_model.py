import pytest
import torch
from onnxscript import opset20 as op
from torch._higher_order_ops import scan

from tests.support import Function, aten, check, fails, randn

WRONG_SIN = {aten.sin.default: lambda x: op.Cos(x)}


def test_a_mismatch_that_a_node_explains_points_to_it():
    report = check(lambda x: x.exp().sin() + 1, randn(4), table=WRONG_SIN)

    assert [result.node for result in fails(report)] == ["sin"]
    (finding,) = fails(report, "model")[0].findings
    assert (finding.stage, finding.suspects) == ("translation", ("sin",))


def test_a_branch_taken_only_in_export_is_a_capture_fault_at_its_line():
    def two_faced(x):
        x = x.exp()
        x = x.sin() if torch.onnx.is_in_onnx_export() else x.cos()
        return x.abs().sqrt()

    report = check(two_faced, randn(4))

    (result,) = fails(report, "model")
    assert not fails(report)
    assert (result.stage, result.findings[0].suspects[0]) == ("capture", "sin")


def test_a_choice_among_nothing_but_rounding_errors_is_not_a_fault():
    def picks(x, weights):
        scores = x @ weights
        return (scores - scores.mean(0)).sum(0).argmax()

    report = check(picks, randn(300, 500), randn(500, 40))

    assert {result.verdict for result in report.runs[0].nodes} == {"pass"}
    assert (report.runs[0].whole_model.reason, report.status) in ((None, 0), ("ill-conditioned", 4))


def test_half_precision_rounding_between_nodes_is_not_a_fault():
    report = check(lambda x: (x + 1000) - 1000, randn(50).half())

    assert {result.verdict for result in report.runs[0].nodes} == {"pass"}
    assert report.runs[0].whole_model.reason in (None, "ill-conditioned")


@pytest.mark.slow
def test_a_wrong_output_dtype_from_type_promotion_is_a_decomposition_fault():
    x = randn(4).half()
    if torch.onnx.export(Function(torch.sum).eval(), (x,))(x)[0].dtype == torch.float16:
        pytest.skip("mended upstream")

    assert fails(check(torch.sum, x), "model")[0].stage == "decomposition"


@pytest.mark.slow
def test_a_kernels_absolute_error_on_tiny_outputs_is_no_error():
    report = check(torch.sigmoid, randn(16) - 20)

    assert not [result for result in report.results if result.level == "error"]
    assert report.runs[0].coverage == 1


@pytest.mark.slow
def test_a_random_output_does_not_hide_a_fault_in_another():
    report = check(lambda x: (torch.rand_like(x), x.sin()), randn(4), table=WRONG_SIN)

    assert fails(report, "model")[0].mismatch.output == 1


@pytest.mark.slow
def test_torchs_transformer_with_padding_is_right_but_its_fast_path_is_named():
    class Encoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
            self.encoder = torch.nn.TransformerEncoder(layer, 1)

        def forward(self, x, padding):
            return self.encoder(x, src_key_padding_mask=padding)

    padding = torch.tensor([[False, False, True], [False, False, False]])
    report = check(Encoder(), randn(2, 3, 8), padding)

    assert report.ok
    assert {result.verdict for result in report.runs[0].nodes} == {"pass"}
    assert [finding.rule_id for finding in report.runs[0].whole_model.findings] == ["OPC2008"]


def test_every_missing_translation_is_listed_and_the_rest_still_checked():
    class Several(torch.nn.Module):
        def forward(self, x):
            y = x.cumprod(0)
            z = torch.searchsorted(x, y)
            return y.sin(), z

    report = check(Several(), randn(4).sort().values, table=WRONG_SIN)

    missing = [result for result in fails(report) if result.rule_id == "OPC1004"]
    assert [result.location.code for result in missing] == [
        "y = x.cumprod(0)",
        "z = torch.searchsorted(x, y)",
    ]
    assert "cumprod" in missing[0].message
    assert "aten.sin.default" in {result.op for result in fails(report)}
    assert fails(report, "model")[0].stage == "translation"


def test_a_failed_capture_is_a_result_at_the_users_line():
    def branches_on_data(x):
        if x.sum() > 0:
            return x
        return -x

    (result,) = fails(check(branches_on_data, randn(3)), "model")

    assert (result.verdict, result.stage, result.probe) == ("fail", "capture", "example")
    assert result.location.code == "if x.sum() > 0:"


def nested_cond(x):
    def inner(y):
        return torch.cond(y.mean() > 100, lambda t: t.sin(), lambda t: t.abs(), (y,))

    return torch.cond(x.sum() > 0, inner, lambda t: -t, (x,))


def loop(x):
    return torch.while_loop(lambda i, t: i < 3, lambda i, t: (i + 1, t.sin()), (torch.tensor(0), x))


def scanned(x):
    return scan(lambda carry, row: (carry + row, (carry * row).sin()), torch.ones(2), x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "culprit"),
    [
        (nested_cond, "true_graph_0/true_graph_0/sin"),
        pytest.param(loop, "while_loop_body_graph_0/sin", marks=pytest.mark.slow),
        pytest.param(scanned, "scan_combine_graph_0/sin", marks=pytest.mark.slow),
    ],
)
def test_control_flow_passes_and_a_fault_inside_is_blamed_once(function, culprit):
    right = check(function, randn(3, 2).abs())
    wrong = check(function, randn(3, 2).abs(), table=WRONG_SIN)

    assert {result.verdict for result in right.results} == {"pass"}
    assert [result.node for result in fails(wrong)] == [culprit]
    assert ".sin()" in fails(wrong)[0].location.code
    outer = [result for result in wrong.runs[0].nodes if result.op.startswith("higher_order")]
    assert {result.reason for result in outer} == {"subgraph-fails"}


@pytest.mark.slow
def test_a_wrong_translation_of_the_control_flow_itself_is_found():
    from torch.onnx._internal.exporter._torchlib.ops.hop import higher_order_cond

    def swapped(predicate, if_true, if_false, inputs):
        return higher_order_cond(predicate, if_false, if_true, inputs)

    def choose(x):
        return torch.cond(x.sum() > 0, lambda t: t.sin(), lambda t: t.cos(), (x,))

    report = check(choose, randn(4), table={torch.ops.higher_order.cond: swapped})

    assert [result.op for result in fails(report)] == ["higher_order.cond"]


@pytest.mark.slow
def test_native_onnx_ops_are_compared_and_symbolic_ones_bypassed():
    def native(x):
        attended = torch.onnx.ops.attention(x, x, x)[0]
        return attended, torch.onnx.ops.symbolic(
            "Relu", (x,), dtype=x.dtype, shape=x.shape, version=23
        )

    report = check(native, randn(1, 2, 3, 4), export={"opset_version": 23})

    verdicts = {result.op: result.reason or result.verdict for result in report.results}
    assert verdicts == {
        "onnx.Attention.opset23": "pass",
        "onnx_symbolic._symbolic.default": "no-pytorch-meaning",
        None: "no-pytorch-meaning",
    }
    assert report.status == 4


def test_an_invalid_translation_is_the_translations_fault():
    report = check(torch.abs, torch.tensor([1, -2]), table={aten.abs.default: lambda x: op.Ceil(x)})

    (finding, *_) = fails(report)[0].findings
    assert (finding.rule_id, finding.stage) == ("OPC1005", "translation")
    assert "checker rejects" in finding.attribution


def test_a_node_that_the_optimizer_folds_away_is_no_fault():
    def constant_only(x):
        return x + torch.arange(3).abs()

    unrunnable = {aten.abs.default: lambda x: op.CastLike(op.Abs(op.Cast(x, to=16)), x)}
    report = check(constant_only, randn(3), table=unrunnable)

    assert report.ok
    assert [result.reason for result in report.results if result.reason] == ["not-in-model"]


@pytest.mark.slow
def test_a_model_over_two_gigabytes():
    model = torch.nn.Sequential(*(torch.nn.Linear(12_000, 12_000, bias=False) for _ in range(4)))
    report = check(torch.nn.Sequential(model, torch.nn.GELU()), randn(1, 12_000))

    assert {result.verdict for result in report.results} == {"pass"}
