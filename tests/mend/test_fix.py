"""``fix``, judged on the file that it writes, in a default session of ONNX Runtime."""

import io
import shlex
from pathlib import Path

import onnx
import onnxruntime
import pytest
import torch
from torch.export import Dim
from torch.nn import functional

import opcheck
from opcheck.api.mending.install import free_name, install
from opcheck.mend.fewest import fewest
from tests.support import PROJECT, WRONG_GELU, Function, Mlp, command, fails, op, randn

slow = pytest.mark.slow
EXAMPLE = f"{PROJECT / 'examples' / 'pooling.py'}:build"


@torch.library.custom_op("opcheck_tests::in_numpy", mutates_args=())
def in_numpy(x: torch.Tensor) -> torch.Tensor:
    """No means can see into this."""
    return torch.from_numpy(x.numpy(force=True) ** 3)


in_numpy.register_fake(torch.empty_like)


def fix(model, *args, table=None, export=None, **options):
    module = (model if isinstance(model, torch.nn.Module) else Function(model)).eval()
    chosen = opcheck.Options(**{"reproductions": False, **options})
    settings = {"custom_translation_table": table} if table else {}
    report = opcheck.fix(module, args, "fixed.onnx", options=chosen, **settings, **(export or {}))
    assert not report.runs[0].errors
    return report


def assert_right(model, *args, file="fixed.onnx"):
    session = onnxruntime.InferenceSession(file)
    feeds = {each.name: x.numpy() for each, x in zip(session.get_inputs(), args, strict=False)}
    actual = [torch.as_tensor(output) for output in session.run(None, feeds)]
    expected = torch.utils._pytree.tree_leaves(model(*args))
    torch.testing.assert_close(actual, expected, equal_nan=True)


def changes(report):
    return report.runs[0].mending.changes


def ops(file):
    return [node.op_type for node in onnx.load(file).graph.node]


def interface(file):
    model = onnx.load(file)
    return [*model.graph.input, *model.graph.output], model.opset_import[0].version


def test_a_wrong_translation_of_the_users_gives_way_to_the_stock_one():
    model, x = Mlp().eval(), randn(2, 8)
    export = {"input_names": ["x"], "output_names": ["y"], "dynamic_shapes": ({0: "batch"},)}
    report = fix(model, x, table=WRONG_GELU, export=export)

    assert report.ok
    assert_right(model, randn(5, 8))
    torch.onnx.export(model, (x,), "plain.onnx", **export)
    assert ops("fixed.onnx") == ops("plain.onnx")
    assert interface("fixed.onnx") == interface("plain.onnx")
    [change], mending = changes(report), report.runs[0].mending
    assert (change.op, change.nodes, change.added_nodes) == (
        "aten.gelu.default",
        ("gelu", "gelu_1"),
        0,
    )
    assert "functional.gelu" in change.location.code
    assert [result.node for result in report.results if result.mended] == ["gelu", "gelu_1"]
    assert mending.written and mending.seconds_before > 0 and mending.seconds_after > 0
    assert sorted(path.name for path in Path().glob("*fixed*")) == ["fixed.onnx", "fixed.onnx.data"]
    assert not list(Path().glob(".*"))
    report.save("log.sarif")
    assert opcheck.Report.load("log.sarif").runs[0].mending == mending


def test_a_right_model_comes_out_as_a_plain_export():
    model, x = Mlp().eval(), randn(2, 8)
    report = fix(model, x)
    assert report.ok and not changes(report)
    torch.onnx.export(model, (x,), "plain.onnx")
    assert onnx.load("fixed.onnx") == onnx.load("plain.onnx")


@slow
def test_faults_that_hide_behind_each_other_are_all_mended_and_right_nodes_left_alone():
    def model(x):
        sums = functional.avg_pool2d(x, 2, divisor_override=1)
        return (sums.relu() + 1e-9).log(), functional.avg_pool2d(x, 2)

    x = randn(1, 2, 6, 6)
    report = fix(model, x)
    assert report.ok
    assert_right(model, x - 0.5)
    pooling, optimizer = changes(report)
    assert pooling.nodes == ("avg_pool2d",)
    assert optimizer.done.endswith("without onnxscript's rule Add (x, 0)")
    exec(pooling.snippet, names := {})
    expected = functional.avg_pool2d(x, 2, divisor_override=1)
    torch.testing.assert_close(names["avg_pool2d_for_onnx"](x), expected)


def test_what_cannot_be_mended_is_reported_and_costs_no_file():
    Path("fixed.onnx").write_text("precious")
    table = {**WRONG_GELU, torch.ops.opcheck_tests.in_numpy.default: lambda x: op.Mul(x, x)}
    report = fix(
        lambda x: in_numpy(functional.gelu(x)), randn(6), table=table, keep_partial_fix=True
    )

    assert report.status == 1
    assert [result.op for result in fails(report)] == ["opcheck_tests.in_numpy.default"]
    [attempt] = report.runs[0].mending.unmended
    assert attempt.op == "opcheck_tests.in_numpy.default" and attempt.tried
    assert Path("fixed.onnx").read_text() == "precious"
    assert report.runs[0].file == "fixed.partial.onnx"
    assert_right(lambda x: functional.gelu(x) ** 2, randn(6), file="fixed.partial.onnx")


@slow
def test_the_search_ends_at_its_time_limit_and_writes_nothing():
    report = fix(Mlp(), randn(2, 8), table=WRONG_GELU, fix_timeout=1e-9)
    assert report.status == 1 and report.runs[0].mending.timed_out
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"f": io.BytesIO()}, "f must be the path"),
        ({"f": "."}, "it is a folder"),
        ({"f": "model.py"}, "binary ONNX file"),
        ({"source": "fixed.onnx"}, "would overwrite the input"),
        ({"model": "reference.onnx"}, "Name the file to mend"),
        ({"model": Mlp().to("meta")}, "real weights"),
        ({"export_params": False}, "export_params=True"),
        ({"opset": 18}, "Unknown export argument"),
        ({"options": opcheck.Options(runtime="openvino-fx")}, "reads none"),
    ],
)
def test_bad_input_is_refused_before_any_work(change, complaint):
    with pytest.raises(opcheck.InputError, match=complaint):
        opcheck.fix(**{"model": Mlp(), "args": (randn(2, 8),), "f": "fixed.onnx", **change})
    assert not list(Path().iterdir())


@pytest.mark.parametrize("needed", [{0}, {19}, {3, 4}, {0, 7, 19}])
def test_fewest_finds_just_what_is_needed(needed):
    assert fewest(range(20), lambda chosen: needed <= set(chosen)) == sorted(needed)
    assert fewest(range(20), lambda chosen: False) is None


def test_a_failed_move_puts_the_old_data_back():
    Path("new").mkdir()
    for name in ("m.onnx", "m.onnx.data"):
        Path("new", name).write_text("new")
    Path("m.onnx.data").write_text("old")
    Path("m.onnx", "in the way").mkdir(parents=True)
    with pytest.raises(opcheck.InputError, match="Cannot write"):
        install(Path("new/m.onnx"), Path("m.onnx"))
    assert Path("m.onnx.data").read_text() == "old"
    assert free_name(Path("m.onnx")) == Path("m.partial.onnx")


@slow
def test_a_failed_check_ends_with_a_command_that_mends_it():
    checked = command("check", EXAMPLE, "--seed", 3, "--no-reproductions")
    assert checked.returncode == 1
    suggested = shlex.split(opcheck.Report.load("reports/DensityMap.sarif").runs[0].fix_command)
    assert shlex.join(suggested) in checked.stdout and "--seed" in suggested

    mended = command(*suggested[1:], "--log", "mended.sarif")
    assert mended.returncode == 0
    assert "pooling.py:18" in mended.stdout and "Wrote fixed.onnx" in mended.stdout
    assert ops("fixed.onnx") == ["Conv", "Sigmoid", "AveragePool", "Mul"]
    assert opcheck.Report.load("mended.sarif").ok


@slow
@pytest.mark.parametrize("f", ["model.onnx", io.BytesIO(), None])
def test_the_flag_hands_back_the_mended_export(f):
    model, x = Mlp().eval(), randn(2, 8)
    flag = opcheck.Options(fix=True, reproductions=False)
    program = opcheck.export(
        model, (x,), f, op_level_debug=flag, custom_translation_table=WRONG_GELU
    )
    assert program.diagnostics.ok and changes(program.diagnostics)
    assert_right(model, x, file=program.model_proto.SerializeToString())
    if f:
        assert_right(model, x, file=f if isinstance(f, str) else f.getvalue())


@slow
def test_run_mends_an_export_that_raises_and_lets_the_script_go_on():
    Path("script.py").write_text(
        "import torch\nfrom tests.support import Function\n"
        "torch.onnx.export(Function(lambda x: x.cumprod(0)).eval(), (torch.rand(5),), 'm.onnx')\n"
        "print('went on')\n"
    )
    done = command("run", "--fix", "--no-reproductions", "script.py")
    assert done.returncode == 0 and "went on" in done.stdout
    assert_right(lambda x: x.cumprod(0), randn(5), file="m.onnx")


@slow
def test_the_flag_leaves_an_export_that_it_cannot_mend():
    model = Function(lambda x: in_numpy(x)).eval()
    with pytest.raises(torch.onnx.errors.OnnxExporterError) as raised:
        opcheck.export(model, (randn(3),), "m.onnx", op_level_debug=opcheck.Options(fix=True))
    assert raised.value.diagnostics.runs[0].mending.unmended
    assert not Path("m.onnx").exists()


@slow
def test_a_wrong_torchscript_export_keeps_its_inputs_and_outputs():
    def model(x, unread, cache):
        written = cache.clone()
        layer = written[1]
        layer[:, -2:] = x[:, -2:]
        return x + cache[1], written

    args, export = (randn(2, 4), randn(1), randn(3, 2, 4)), {"dynamo": False, "opset_version": 18}
    torch.onnx.export(Function(model).eval(), args, "traced.onnx", **export)
    report = fix(model, *args, export=export)
    assert report.ok and "dynamo=True" in changes(report)[0].done
    assert_right(lambda x, cache: model(x, None, cache), args[0], args[2])
    names = [[value.name for value in interface(f)[0]] for f in ("fixed.onnx", "traced.onnx")]
    assert names[0] == names[1] and interface("fixed.onnx")[1] == 18


@slow
def test_the_sweep_shows_what_can_be_mended():
    done = command("sweep", "--fix", "--op", "avg_pool2d", "--op", "cumprod", "-o", "sweep.sarif")
    mended = {result.op for result in opcheck.Report.load("sweep.sarif").results if result.mended}
    assert done.returncode == 0
    assert mended >= {"aten.avg_pool2d.default", "prims.prod.default"}


def test_fix_is_offered_for_a_branch_on_a_value():
    Path("gate.py").write_text(
        "import torch\n"
        "class Gate(torch.nn.Module):\n"
        "    def forward(self, x):\n"
        "        return x.sin() if x.sum() > 0 else x.cos()\n"
        "def build():\n"
        "    return Gate().eval(), (torch.ones(3),)\n"
    )
    checked = command("check", "gate.py:build", "--no-reproductions")
    assert checked.returncode == 1
    assert "torch.where" in checked.stdout and "opcheck fix gate.py" in checked.stdout


@slow
def test_a_size_that_len_freezes_is_kept_dynamic_by_strict_capture():
    class Prefixed(torch.nn.Module):
        def forward(self, x):
            return torch.cat([torch.ones(len(x), 1), x], 1)

    report = fix(Prefixed(), randn(3, 4), export={"dynamic_shapes": ({0: Dim("batch")},)})
    assert report.ok and "strict=True" in changes(report)[0].done
    assert_right(Prefixed(), randn(5, 4))


class UpToTheBest(torch.nn.Module):
    def forward(self, scores):
        best = scores.argmax()
        return scores.narrow(0, best, 1) + scores[torch.arange(best + 1)].sum()


@slow
def test_a_model_that_only_the_tracer_can_follow_is_traced():
    export = {"dynamic_shapes": ({0: "count"},), "output_names": ["total"]}
    report = fix(UpToTheBest(), randn(6), export=export)
    assert report.ok and "dynamo=False" in changes(report)[0].done
    assert [value.name for value in interface("fixed.onnx")[0]] == ["scores", "total"]
    assert_right(UpToTheBest(), randn(11))


@slow
def test_a_rare_branch_keeps_both_of_its_sides():
    def model(x):
        return -x if x.sum() > 1e6 else x.cos()

    assert fix(model, randn(6)).ok
    assert_right(model, randn(6))
    assert_right(model, randn(6) + 1e6)


@slow
def test_the_sizes_that_the_search_adds_are_not_reported_as_an_agreement():
    def model(x):
        return x.sin() if x.shape[0] < 6 else x.cos()

    report = fix(model, randn(4), export={"dynamic_shapes": (({0: "length"},),)})

    assert report.ok and report.runs[0].agreement is None
    assert_right(model, randn(9))


@slow
def test_a_wrong_op_inside_a_loop_is_mended():
    def loop(x):
        def body(turn, t):
            return turn + 1, functional.gelu(t - 2)

        return torch.while_loop(lambda turn, t: turn < 2, body, (torch.tensor(0), x))[1]

    report = fix(loop, randn(4, 8), table=WRONG_GELU)
    assert report.ok and [change.op for change in changes(report)] == ["aten.gelu.default"]
    assert_right(loop, randn(4, 8) + 3)


@slow
def test_an_op_that_never_ends_on_extreme_values_does_not_hold_the_search_up():
    report = fix(torch.special.laguerre_polynomial_l, randn(6), randn(6).abs() + 2, fix_timeout=90)
    assert not report.runs[0].mending.timed_out


@slow
def test_a_size_that_gives_fewer_chunks_is_no_error_of_opchecks():
    def model(x):
        return [each.sum(1) for each in x.chunk(3, 1)]

    report = fix(model, randn(2, 12), export={"dynamic_shapes": (({1: Dim.AUTO},),)})

    assert report.status == 1 and not fails(report)


@slow
def test_an_op_with_no_translation_for_complex_numbers_is_applied_to_their_parts():
    def model(x):
        return torch.view_as_real(torch.fft.rfft(x).cumsum(0).unsqueeze(1))

    report = fix(model, randn(3, 8))

    assert report.ok and "imaginary part" in changes(report)[0].done
    assert_right(model, randn(3, 8) + 1)


@slow
def test_a_module_that_forward_converts_is_captured_as_it_is():
    class Converts(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 4)

        def forward(self, x):
            self.layer = self.layer.to(x.dtype)
            return self.layer(x) if x.sum() > 0 else x

    model, x = Converts().eval(), randn(2, 4).abs()

    assert fix(model, x).ok
    assert_right(model, x)
    assert_right(model, -x)


@slow
def test_a_node_that_fails_on_an_everyday_edge_is_mended_by_default():
    def attend(x, mask):
        seen = torch.ones(6, 6).tril().bool() & mask[:, None, None].bool()
        heads = x[:, None]
        return functional.scaled_dot_product_attention(heads, heads, heads, seen).sum((1, 2))

    x, mask = randn(2, 6, 4), torch.ones(2, 6, dtype=torch.int64)

    assert fix(attend, x, mask).ok
    assert_right(attend, x, torch.arange(12).reshape(2, 6).remainder(6).ge(2).long())
