"""Exports that raise: every blocker in one run, its line, its meaning and its cure."""

import dataclasses
import functools

import numpy as np
import pytest
import sympy
import torch
import torch.nn.functional as F
from torch import nn

import opcheck
from opcheck.exporter.draft import LeftOut, capture_draft
from opcheck.fx import containers, source
from opcheck.locate import blockers
from opcheck.models.by_module import run_eagerly
from opcheck.results.base import Location
from tests.support import WRONG_GELU, Function, check, fails, randn

Dim = torch.export.Dim


def findings(report):
    return report.runs[0].whole_model.findings


def lines(report):
    return [finding.suspect_locations[0].code for finding in findings(report)]


def cures(report):
    return [cure.change for finding in findings(report) for cure in finding.cures]


def passes(report):
    return [r for r in report.runs[0].nodes if r.verdict == "pass"]


def gate(x):
    return x * 2 if x.sum() > 0 else x


def rescale(x):
    return x / float(x.detach().numpy().std())


def test_two_blockers_and_a_wrong_op_behind_them_show_in_one_run():
    model = nn.Sequential(Function(gate), nn.ReLU(), Function(rescale), nn.GELU())

    report = check(model, randn(2, 8).abs(), table=WRONG_GELU)

    branch, numpy = findings(report)
    assert lines(report) == [
        "return x * 2 if x.sum() > 0 else x",
        "return x / float(x.detach().numpy().std())",
    ]
    assert "depends on the data" in branch.detail and "torch.cond" in branch.advice
    assert "GuardOnDataDependent" in branch.quoted_error
    assert "NumPy" in numpy.detail
    assert [(r.op, r.module) for r in fails(report)] == [("aten.gelu.default", "3")]
    assert "(100%)" in report.runs[0].caveats[0]
    assert cures(report) == []
    blocks = str(report).split("\n\n")
    for block, finding in zip(blocks, findings(report), strict=False):
        assert finding.suspect_locations[0].code in block and finding.advice in block
    assert "aten.gelu" in blocks[2] and numpy.advice in report.runs[0].whole_model.message


@torch.library.custom_op("opcheck_tests::without_fake", mutates_args=())
def without_fake(x: torch.Tensor) -> torch.Tensor:
    return x + 1


def obstacle_course(x):
    turns = (x > 0).sum().item()
    for _ in range(turns):
        x = x + 1
    if x[x > 1].numel() > 0:
        x = x * 2
    x = x * float(x.max())
    x = without_fake(x)
    if torch.equal(x, x * 2):
        x = x - 1
    return x + np.asarray(x).sum()


def test_each_kind_of_blocker_in_one_function_gets_its_own_meaning():
    call = run_eagerly(Function(obstacle_course), ((randn(2, 3),), {})).root

    draft = capture_draft(call.module, call.inputs, call.layout, left_out=LeftOut())

    found = [blockers.from_obstacle(obstacle) for obstacle in draft.obstacles]
    expected = [
        ("for _ in range(turns):", "length of a loop"),
        ("if x[x > 1].numel() > 0:", "a size that depends on the data"),
        ("x = x * float(x.max())", "float()"),
        ("x = without_fake(x)", "custom op"),
        ("if torch.equal(x, x * 2):", "a branch"),
        ("return x + np.asarray(x).sum()", "NumPy"),
    ]
    assert [blocker.line.code for blocker in found] == [code for code, _ in expected]
    assert all(words in b.meaning for b, (_, words) in zip(found, expected, strict=True))
    assert found[0].lines[1].code == "turns = (x > 0).sum().item()"
    assert draft.program is not None


class Picky(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(3, 4)

    def forward(self, x):
        assert type(x) is torch.Tensor
        return self.inner(x).tanh()


class AroundPicky(nn.Module):
    def __init__(self):
        super().__init__()
        self.picky = Picky()

    def forward(self, x):
        x = self.picky(x.sin()) + 1
        while x.abs().max() > 0.5:
            x = x / 2
        return x.cos()


@pytest.mark.slow
def test_a_module_that_cannot_be_captured_is_passed_by_and_its_children_are_checked():
    report = check(AroundPicky(), randn(2, 3))

    assert lines(report) == ["assert type(x) is torch.Tensor", "while x.abs().max() > 0.5:"]
    checked = {(r.op, r.module) for r in passes(report)}
    assert checked >= {("aten.linear.default", "picky.inner"), ("aten.cos.default", "")}
    (missed,) = [r for r in report.runs[0].nodes if r.reason == "not-captured"]
    assert missed.module == "picky"
    assert {r.node for r in passes(report)} <= {node.name for node in report.runs[0].graph}


class Block(nn.Module):
    def __init__(self, activation=torch.sin):
        super().__init__()
        self.linear, self.activation = nn.Linear(4, 4), activation

    def forward(self, x):
        return gate(self.activation(self.linear(x)).abs())


@pytest.mark.slow
def test_repeated_layers_are_tried_once_and_one_that_differs_is_tried_too():
    layers = [Block() for _ in range(31)]
    layers.insert(20, Block(F.gelu))

    report = check(nn.Sequential(*layers), randn(2, 4), table=WRONG_GELU)

    assert len(findings(report)) == 1
    assert {r.module for r in passes(report) if "linear" in r.op} <= {"0.linear", "20.linear"}
    assert [r.module for r in fails(report)] == ["20"]
    assert "repeat others" in report.runs[0].caveats[0]


class Attention(nn.Module):
    def __init__(self, clones=False):
        super().__init__()
        self.bias, self.clones = nn.Parameter(randn(1, 3, 5, 5)), clones
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        q = self.linear(x).sin().transpose(1, 2)
        mixed = F.scaled_dot_product_attention(q, q, q, attn_mask=self.bias * 2).transpose(1, 2)
        if self.clones:
            mixed = mixed.clone(memory_format=torch.contiguous_format)
        flat = mixed.reshape(2, 5, -1)
        return F.gelu(flat - 3)


@pytest.mark.slow
def test_nodes_on_both_sides_of_a_failed_decomposition_are_checked_and_the_advice_works():
    x = randn(2, 5, 3, 4)
    report = check(Attention(), x, table=WRONG_GELU)
    if report.runs[0].whole_model.rule_id != "OPC2003":
        pytest.skip("torch has mended the view after attention")

    (finding,) = findings(report)
    assert (finding.stage, lines(report)) == ("decomposition", ["flat = mixed.reshape(2, 5, -1)"])
    assert [r.op for r in fails(report)] == ["aten.gelu.default"]
    assert "aten.sin.default" in {r.op for r in passes(report)}
    assert "contiguous_format" in finding.advice and check(Attention(clones=True), x).ok


class Cache:
    def __init__(self, keys):
        self.layers, self.turns = [{"keys": keys}], 0

    def extend(self, keys):
        self.layers[0]["keys"] = torch.cat([self.layers[0]["keys"], keys])
        return self.layers[0]["keys"]


class Decoder(nn.Module):
    def forward(self, x, use_cache: bool = True):
        return (x.sin(), Cache(x.cos())) if use_cache else (x.sin(),)


@pytest.mark.slow
def test_flipping_a_switch_is_a_checked_cure():
    report = check(Decoder(), randn(2, 3))

    assert "the output has the type Cache" in findings(report)[0].detail
    assert lines(report) == ["return (x.sin(), Cache(x.cos())) if use_cache else (x.sin(),)"]
    assert cures(report) == ["use_cache=False"]


class Normalizing(nn.Module):
    def forward(self, x, normalize=True):
        return gate(x.abs()) if normalize else x + 0


@pytest.mark.slow
def test_a_switch_that_changes_the_outputs_is_no_cure():
    report = check(Normalizing(), randn(2, 3))

    assert (report.status, cures(report)) == (1, [])


def with_cache(x, cache):
    return x + cache.extend(x).sum(0), cache


@pytest.mark.slow
def test_registering_a_container_is_a_checked_cure_and_following_it_gives_a_right_export():
    cache = Cache(randn(4, 3))

    report = check(with_cache, randn(2, 3), cache)

    assert cures(report) == ["opcheck.register_container(Cache) before the export"]
    with containers.registered(cache):
        shapes = {"args": ({0: "length"}, [{0: Dim("past")}])}
        mended = check(with_cache, randn(2, 3), cache, export={"dynamic_shapes": shapes})
    assert mended.ok and "shapes" in mended.runs[0].whole_model.compared_on
    assert cache.layers[0]["keys"].shape == (4, 3)


@pytest.mark.slow
def test_a_cure_whose_export_is_wrong_is_not_offered():
    report = check(
        lambda cache: F.gelu(cache.extend(cache.layers[0]["keys"])),
        Cache(randn(4, 3)),
        table=WRONG_GELU,
    )

    assert fails(report) and cures(report) == []


@dataclasses.dataclass(frozen=True)
class Batch:
    x: torch.Tensor
    cache: Cache


def test_any_object_is_rebuilt_round_other_tensors_and_the_original_is_left_alone():
    batch = Batch(randn(2), Cache(randn(3)))

    found, layout = containers.flatten(batch)
    rebuilt = layout.rebuild([tensor + 1 for tensor in found])
    rebuilt.cache.extend(randn(1))

    assert torch.equal(rebuilt.x, batch.x + 1) and len(rebuilt.cache.layers[0]["keys"]) == 4
    assert len(batch.cache.layers[0]["keys"]) == 3
    assert containers.flatten(rebuilt)[1] == layout


def test_register_container_refuses_an_object():
    with pytest.raises(opcheck.InputError, match="takes a class, not a Cache"):
        opcheck.register_container(Cache(randn(1)))


@pytest.mark.slow
def test_a_dataclass_that_holds_a_cache_needs_both_registered():
    report = check(lambda b: b.cache.extend(b.x).sin(), Batch(randn(2), Cache(randn(3))))

    calls = "torch.export.register_dataclass(Batch) and opcheck.register_container(Cache)"
    assert cures(report) == [f"{calls} before the export"]


class Masked(nn.Module):
    def forward(self, x, mask):
        return x * mask


@pytest.mark.parametrize(
    ("shapes", "words"),
    [
        ({"input": {0: "batch"}}, "its keys are input, and the arguments are x, mask"),
        pytest.param(({0: "batch"},), "its length is 1", marks=pytest.mark.slow),
        pytest.param(({0: Dim("n")}, {1: Dim("n")}), "n is 2 in one", marks=pytest.mark.slow),
        pytest.param(({1: Dim("n", max=2)}, None), "n is 3 in the ex", marks=pytest.mark.slow),
    ],
)
def test_dynamic_shapes_that_do_not_fit_are_explained(shapes, words):
    report = check(Masked(), randn(2, 3), randn(2, 3) + 1, export={"dynamic_shapes": shapes})

    (finding,) = findings(report)
    assert words in finding.detail and "mask (a tensor of shape [2, 3])" in finding.advice


@pytest.mark.slow
def test_an_axis_that_the_input_lacks_is_named():
    shapes = ({2: "batch"}, None)

    report = check(Masked(), randn(2, 3), randn(2, 3) + 1, export={"dynamic_shapes": shapes})

    assert report.status == 2 and "names axis 2" in report.runs[0].input_error


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


class Decorated(nn.Module):
    @logged
    @torch.no_grad()
    def forward(self, cache):
        return cache.extend(cache.layers[0]["keys"])


@pytest.mark.slow
def test_a_blocker_is_never_placed_at_a_decorator():
    assert lines(check(Decorated(), Cache(randn(3)))) == ["def forward(self, cache):"]


def activate(x):
    return F.gelu(x)


def branch(x):
    return F.gelu(x - 1)


@pytest.mark.slow
def test_a_fault_is_placed_inside_helpers_and_the_file_stays_as_it_was():
    def helpers(x):
        return activate(x - 3)

    model, x = Function(helpers).eval(), randn(2, 8)
    settings = {"custom_translation_table": WRONG_GELU, "verbose": False}
    flags = (False, opcheck.Options(reproductions=False))

    plain, checked = [opcheck.export(model, (x,), op_level_debug=f, **settings) for f in flags]

    (node,), (whole,) = fails(checked.diagnostics), fails(checked.diagnostics, "model")
    assert node.location.code == whole.location.code == "return F.gelu(x)"
    assert [frame.function for frame in node.stack] == ["activate", "helpers", "forward"]
    assert plain.model_proto.SerializeToString() == checked.model_proto.SerializeToString()


@pytest.mark.slow
def test_faults_in_the_two_branches_of_cond_get_their_own_lines():
    report = check(
        lambda x: torch.cond(x.sum() > 0, activate, branch, (x,)), randn(2, 8), table=WRONG_GELU
    )

    assert [r.location.code for r in fails(report)] == ["return F.gelu(x)", "return F.gelu(x - 1)"]


@pytest.mark.skipif(not hasattr(torch.onnx, "ExportableModule"), reason="this torch lacks it")
@pytest.mark.slow
def test_an_exportable_module_supplies_its_own_arguments():
    class Exportable(torch.onnx.ExportableModule):
        def forward(self, x):
            return x.sin()

        def example_arguments(self):
            return (torch.randn(2, 3),), None

        def dynamic_shapes(self):
            return ({0: "batch"},)

    checked = opcheck.check(Exportable().eval())
    flagged = opcheck.export(Exportable().eval(), op_level_debug=True).diagnostics

    for report in (checked, flagged):
        assert report.ok and "shapes" in report.runs[0].whole_model.compared_on


@pytest.mark.slow
def test_an_export_to_a_text_file_is_right():
    program = opcheck.export(
        Function(torch.sin).eval(), (randn(3),), "x.textproto", op_level_debug=True
    )

    assert program.diagnostics.ok and program.diagnostics.runs[0].whole_model.verdict == "pass"


def test_a_line_is_never_in_a_librarys_wrapper_module_or_in_sympy():
    model = Location("/env/site-packages/models/ssm.py", 9, "forward", "return self.scan(x)")
    wrapper = Location("/env/site-packages/kernels/layer.py", 5, "forward", "func(*args, **kwargs)")
    sizes = Location(sympy.core.relational.__file__, 7, "__bool__", "raise TypeError")
    assert source.own_line([sizes, wrapper, model]) == model
    assert source.own_line([wrapper]) == wrapper


class Growing(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("positions", torch.arange(1500.0))

    def forward(self, x):
        length = x.shape[0]
        table = self.positions if length <= 1500 else torch.arange(float(length))
        return x + table.index_select(0, torch.arange(length))


@pytest.mark.slow
def test_a_cure_has_to_hold_at_the_sizes_that_failed():
    report = opcheck.check(Growing().eval(), (randn(4),), dynamic_shapes=({0: "length"},))

    assert "length <= 1500" in findings(report)[0].sizes.condition
    assert cures(report) == [] and not report.runs[0].errors
