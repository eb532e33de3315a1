import pytest
import torch
from onnxscript import opset20 as op
from torch.export import Dim
from torch.nn import functional

import opcheck
from opcheck.fx.program import Program
from opcheck.inputs import narrowed
from opcheck.inputs.materialized import Materializer
from opcheck.inputs.symbols import Sizes
from tests.support import Function, aten, check, fails, randn

THOROUGH = ("example", "materialized", "shapes", "edge")
DTYPES = "bool uint8 int8 int16 int32 int64 uint16 uint32 uint64 float16 bfloat16 float32 float64"


def dynamic(*specs):
    return {"dynamic_shapes": (specs,)}


@pytest.mark.slow
def test_every_dtype_is_materialized():
    names = [*DTYPES.split(), "float8_e4m3fn", "float8_e5m2"]
    args = [torch.ones(2, 3).to(getattr(torch, name)) for name in names]
    args += [torch.ones(2, 3, dtype=dtype) for dtype in (torch.complex64, torch.complex128)]

    def widen(*values):
        return [torch.view_as_real(v) if v.is_complex() else v.to(torch.float64) for v in values]

    report = check(widen, *args, probes=["materialized"])

    assert {result.verdict for result in report.runs[0].nodes} == {"pass"}
    assert len(report.runs[0].nodes) >= len(args) - 1


def test_made_up_values_are_valid_for_each_op():
    def restricted(x, ids, mask):
        rows = functional.embedding(ids, x)
        return (
            rows.gather(1, ids[:, None]),
            x.scatter(1, ids[None], rows[:1, :2]),
            x.index_put((ids,), rows),
            functional.batch_norm(x, x[0], x[1].abs()),
            functional.nll_loss(rows, ids),
            ids // (ids + 1),
            x[mask].exp(),
            x.masked_scatter(mask, x),
            x.abs().log() + x.tanh().acos(),
        )

    args = (randn(3, 4), torch.tensor([2, 0]), randn(3, 4) > 0)
    report = check(restricted, *args, probes=["materialized"])

    assert {result.verdict for result in report.runs[0].nodes} == {"pass"}


def test_made_up_values_keep_strides_and_depend_only_on_seed_and_signature():
    def last_call(function):
        return Program(torch.export.export(Function(function), (randn(3, 4),))).sites[-1].call

    def draw(call, seed):
        torch.rand(3)
        return Materializer(seed, {}).draw(call, Sizes({}), 0)[0]

    one, other = last_call(lambda x: x.t().sin()), last_call(lambda x: x.cos().t().sin())

    assert draw(one, 0).stride() == (1, 4)
    assert torch.equal(draw(one, 0), draw(other, 0))
    assert not torch.equal(draw(one, 0), draw(one, 1))


@torch.library.custom_op("opcheck_tests::lookup", mutates_args=())
def lookup(table: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    return table[index - 100]


@lookup.register_fake
def _(table, index):
    return table.new_empty(index.shape)


@pytest.mark.parametrize(
    ("offset", "verdict"), [pytest.param(100, "pass", marks=pytest.mark.slow), (101, "fail")]
)
def test_a_custom_op_is_checked_within_the_users_domain(offset, verdict):
    table = {
        torch.ops.opcheck_tests.lookup.default: lambda t, i: op.Gather(t, op.Sub(i, offset)),
    }
    args = (randn(5), torch.tensor([100, 104]))
    domains = {"opcheck_tests.lookup": {"index": (100, 104)}}

    without = check(lookup, *args, table=table, probes=["materialized"]).results[0]
    within = check(lookup, *args, table=table, probes=["materialized"], domains=domains).results[0]

    assert (without.verdict, without.reason) == ("bypass", "no-valid-inputs")
    assert within.verdict == verdict


def test_made_up_inputs_find_what_the_example_hides():
    no_ceiling = {aten.hardtanh.default: lambda x, low, high: op.Relu(x)}
    (result,) = fails(check(lambda x: functional.hardtanh(x, 0, 6), randn(99), table=no_ceiling))

    assert (result.probe, result.level) == ("materialized", "error")


@pytest.mark.slow
def test_a_huge_weight_is_made_up_at_a_part_of_its_width_and_the_pass_says_so(monkeypatch):
    monkeypatch.setattr(narrowed.limits, "MADE_UP_WEIGHT_BYTES", 2000)
    with torch.device("meta"):
        model = torch.nn.Sequential(torch.nn.Embedding(90, 8), torch.nn.Linear(8, 90))
        args = (torch.zeros(3, dtype=torch.int64),)
    no_bias = {aten.linear.default: lambda x, w, b: op.Gemm(x, w, transB=1)}

    embedding, linear, _ = check(model, *args, table=no_bias).results

    assert "had 45 of its 90 slices" in embedding.message
    assert linear.mismatch.total == 3 * 30


def branches_on_size(x):
    return x.sin() if x.shape[0] > 2 else x.cos()


@pytest.mark.slow
def test_a_branch_on_size_is_found_and_the_size_named():
    report = check(branches_on_size, randn(5, 2), export=dynamic({0: Dim.DYNAMIC}))

    (result,) = fails(report, "model")
    assert (result.stage, result.probe) == ("capture", "shapes")
    assert "shape[0]=1" in result.message


@pytest.mark.slow
def test_a_branch_above_the_example_size_is_found():
    def large_is_different(x):
        return x.sin() if x.shape[0] < 40 else x.cos()

    report = check(large_is_different, randn(5), export=dynamic({0: "length"}))

    assert fails(report, "model")[0].findings[0].trigger == "length=40"


def test_sizes_outside_the_declared_bounds_are_not_tried():
    report = check(branches_on_size, randn(5, 2), export=dynamic({0: Dim("rows", min=3, max=6)}))

    assert report.ok
    assert report.runs[0].whole_model.compared_on == ("example", "shapes")


@pytest.mark.slow
def test_a_declared_dimension_that_torch_fixed_is_found():
    def fixes_length(x):
        return sum(x[i] for i in range(x.shape[0]))

    report = check(fixes_length, randn(3, 2), export=dynamic({0: Dim("length")}))

    assert "fixed the input" in fails(report, "model")[0].message


def test_related_and_derived_dimensions_stay_related():
    half = Dim("half", max=50)
    report = check(
        lambda x, y, z: torch.cat([x, y]) + z,
        randn(3),
        randn(3),
        randn(6),
        export=dynamic({0: half}, {0: half}, {0: 2 * half}),
    )

    assert report.ok
    assert "shapes" in report.runs[0].whole_model.compared_on


def test_a_mask_stays_as_long_as_the_past_and_the_new_tokens_together():
    def pads_a_short_mask(new, past, mask):
        tokens = torch.cat([past, new])
        if mask.shape[0] < tokens.shape[0]:
            return tokens
        return tokens * mask[: tokens.shape[0]]

    axes = dynamic({0: "new"}, {0: "past"}, {0: "total"})
    report = check(pads_a_short_mask, randn(3), randn(6), randn(9), export=axes)

    assert report.ok
    assert "shapes" in report.runs[0].whole_model.compared_on


def test_dynamic_axes_and_integer_inputs():
    class Repeats(torch.nn.Module):
        def forward(self, x, count):
            return x.repeat(count, 1)

    by_axes = {"input_names": ["x"], "dynamic_axes": {"x": {0: "rows"}}}
    by_shapes = {"dynamic_shapes": {"count": Dim.DYNAMIC, "x": {1: Dim.DYNAMIC}}}
    with pytest.warns(UserWarning, match="dynamic_axes"):
        program = opcheck.export(
            torch.nn.Tanh().eval(), randn(3, 2), op_level_debug=True, **by_axes
        )

    for report in (program.diagnostics, check(Repeats(), randn(3, 2), 4, export=by_shapes)):
        assert report.ok
        assert "shapes" in report.runs[0].whole_model.compared_on


@pytest.mark.slow
def test_edge_findings_are_warnings_that_name_their_class():
    drops_nan = {aten.relu.default: lambda x: op.Where(op.Greater(x, 0.0), x, 0.0)}

    lenient = check(torch.relu, randn(8), table=drops_nan, probes=THOROUGH)
    strict = check(torch.relu, randn(8), table=drops_nan, probes=THOROUGH, fail_on="warning")

    (result,) = fails(lenient)
    assert (result.level, result.probe, result.findings[0].trigger) == ("warning", "edge", "NaN")
    assert (lenient.status, strict.status) == (0, 1)


@pytest.mark.slow
def test_edge_values_that_kill_eager_pytorch_do_not_kill_the_check():
    def truncates(x, y):
        return torch.div(x, y, rounding_mode="trunc")

    report = check(truncates, torch.tensor([7, -9]), torch.tensor([3, 4]), probes=THOROUGH)

    assert "edge" in report.results[0].compared_on


def test_the_users_input_sets_are_checked_node_by_node():
    capped = {aten.abs.default: lambda x: op.Min(op.Abs(x), 1000.0)}
    report = check(torch.abs, randn(2), table=capped, inputs=[(randn(2),), torch.tensor([1, 2e3])])

    for result in report.results:
        assert (result.probe, result.level) == ("user", "error")
        assert "input set 1" in result.message


def test_an_input_set_that_does_not_fit_is_bad_input():
    report = check(torch.abs, randn(2), inputs=[(randn(2), randn(2))])

    assert report.status == 2
    assert "Input set 0 does not fit" in report.runs[0].input_error
