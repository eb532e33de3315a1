"""Exports that work at some sizes only: the pattern, the line, bounds and declared shapes."""

import onnx_ir as ir
import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.functions import FloorDiv, Mod

import opcheck
from opcheck.checks.declared_shapes import contradiction
from opcheck.inputs.shapes import resized_along
from opcheck.inputs.symbols import Sizes
from opcheck.locate.size_patterns import find_pattern
from tests.support import check, fails, op, randn

Dim = torch.export.Dim


@pytest.mark.parametrize(
    ("example", "failing", "works", "condition"),
    [
        (8, 9, lambda n: n % 2 == 0, "when n is even"),
        (7, 8, lambda n: n % 2 == 1, "when n is odd"),
        (64, 65, lambda n: n % 32 == 0, "when n is a multiple of 32"),
        (14, 15, lambda n: n % 7 == 0, "when n is a multiple of 7"),
        (17, 19, lambda n: n % 8 == 1, "when n % 8 is 1"),
        (5, 8, lambda n: n % 4 != 0, "when n is not a multiple of 4"),
        (8, 4000, lambda n: n <= 1000, "for n <= 1000"),
        (40, 1, lambda n: n >= 13, "for n >= 13"),
        (20, 1, lambda n: 10 <= n <= 50, "for 10 <= n <= 50"),
        (8, 9, lambda n: n % 2 == 0 and n <= 30, "for n <= 30 and when n is even"),
        (5, 0, lambda n: n > 0, "for n >= 1"),
        (4, 5, lambda n: n == 4, "when n is 4"),
        (4, 3, lambda n: n != 3, "when n is not 3"),
        (8, 200, lambda n: None if n % 4 else n <= 100, "for n <= 100"),
        (8, 9, lambda n: n in (1, 2, 4, 8, 16, 32, 64), ""),
        (8, 9, lambda n: {8: True, 9: False}.get(n), ""),
    ],
)
def test_the_pattern_is_found_in_few_tries(example, failing, works, condition):
    tried = []

    pattern = find_pattern("n", example, failing, lambda n: tried.append(n) or works(n))

    assert pattern.condition == condition
    assert all(map(works, pattern.passing)) and not any(map(works, pattern.failing))
    assert len(tried) == len(set(tried)) <= 50


def findings_for(function, x, shape):
    report = check(function, x, export={"dynamic_shapes": {"args": (shape,)}})
    (result,) = fails(report, "model")
    return result.findings


def padded_to_even(x):
    if x.shape[1] % 2:
        x = F.pad(x, (0, 1))
    return x.reshape(2, -1, 2).sum(-1)


@pytest.mark.parametrize("width", ["width", pytest.param(Dim("width"), marks=pytest.mark.slow)])
def test_a_branch_on_a_size_is_named_with_its_pattern(width):
    (finding,) = findings_for(padded_to_even, randn(2, 8), {1: width})

    assert finding.sizes.condition == "when width is even"
    assert finding.trigger == "width=9"
    assert finding.suspect_locations[0].code == "if x.shape[1] % 2:"


@pytest.mark.slow
def test_a_size_far_from_the_example_is_tried_where_the_export_assumed_otherwise():
    def doubled_in_blocks(x):
        blocks = F.avg_pool1d(x, 32)
        return blocks * 2 if blocks.shape[-1] % 4 == 3 else blocks

    (finding,) = findings_for(doubled_in_blocks, randn(2, 176), {1: "length"})

    assert all(size // 32 % 4 == 3 for size in finding.sizes.failing)
    assert "% 4 == 3" in finding.suspect_locations[0].code


def halved(x):
    if x.shape[0] % 2 or x.shape[1] > 20:
        return x
    return x / 2


@pytest.mark.slow
def test_each_dimension_that_fails_gets_its_pattern():
    found = findings_for(halved, randn(4, 8), {0: "height", 1: "width"})

    assert [f.sizes.condition for f in found] == ["when height is even", "for width <= 20"]


def with_start(x):
    start = torch.ones(1, 3).expand(len(x), -1)
    return torch.cat([start, x], 1)


@pytest.mark.slow
def test_a_frozen_size_is_placed_at_the_line_that_froze_it():
    (finding,) = findings_for(with_start, randn(4, 3), {0: Dim("batch", max=64)})

    assert finding.sizes.condition == "when batch is 4"
    assert finding.suspect_locations[0].code == "start = torch.ones(1, 3).expand(len(x), -1)"
    assert "x.shape[0]" in finding.advice and "strict=True" in finding.cures[0].change


@pytest.mark.slow
def test_a_larger_example_is_the_checked_cure_for_one_of_size_1():
    def flattened(x):
        return x.transpose(0, 1).contiguous().view(-1, 3) + 1

    (finding,) = findings_for(flattened, randn(1, 4, 3), {0: Dim("batch")})

    assert "an example of size 1" in finding.advice
    assert [cure.change for cure in finding.cures] == ["an example of size 2 in batch"]


def prefill_differs(past):
    scale = 2 if past.shape[0] == 0 else 1
    return torch.cat([past, torch.ones(1, 3)]) * scale


@pytest.mark.slow
def test_a_declared_bound_of_0_is_tried_by_default():
    (finding,) = findings_for(prefill_differs, randn(4, 3), {0: Dim("past", min=0, max=9)})

    assert (finding.level, finding.trigger) == ("error", "past=0")
    assert finding.suspect_locations[0].code == "scale = 2 if past.shape[0] == 0 else 1"


@pytest.mark.slow
def test_an_empty_batch_is_tried_only_if_the_user_clearly_asked():
    def flat(x):
        return x.flatten(1) if x.shape[0] else x

    report = check(flat, randn(4, 3, 2), export={"dynamic_shapes": {"args": ({0: Dim("n")},)}})
    (finding,) = findings_for(flat, randn(4, 3, 2), {0: Dim.DYNAMIC(min=0)})

    assert report.ok and finding.trigger.endswith("=0")


@pytest.mark.slow
def test_the_declared_upper_bound_is_tried_or_said_to_be_too_costly():
    def counted(x):
        return torch.arange(x.shape[0]).to(torch.int8) if x.shape[0] != 300 else x.to(torch.int8)

    (finding,) = findings_for(counted, randn(4), {0: Dim.DYNAMIC(max=300)})
    huge = check(
        torch.sin, randn(4), export={"dynamic_shapes": {"args": ({0: Dim("n", max=10**10)},)}}
    )

    assert finding.trigger.endswith("=300")
    assert huge.ok and "n=10000000000, which costs too much" in huge.runs[0].caveats[0]


@pytest.mark.parametrize(
    ("declared", "actual", "is_true"),
    [
        (["batch", 3], [2, 3], True),
        (["2*batch + 1", None, "u0"], [5, 7, 9], True),
        (["any text, really"], [5], True),
        ([4, 3], [2, 3], False),
        (["batch", "batch"], [2, 3], False),
        (["2*batch"], [5], False),
        (["batch"], [2, 1], False),
    ],
)
def test_declared_shapes_are_held_against_real_ones(declared, actual, is_true):
    x, y = ir.val("x", ir.DataType.FLOAT, ["batch"]), ir.val("y", ir.DataType.FLOAT, declared)

    assert (contradiction({x: [2]}, {y: actual}) is None) == is_true


@pytest.mark.slow
def test_an_output_that_is_declared_fixed_is_a_warning():
    class Recurrent(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gru = torch.nn.GRU(3, 4)

        def forward(self, x):
            return self.gru(x)[0] + 1

    export = {"dynamic_shapes": ({0: "length"},), "optimize": False}

    (result,) = fails(check(Recurrent(), randn(4, 2, 3), export=export), "model")

    assert (result.level, result.rule_id) == ("warning", "OPC2011")
    assert "declared as [4, 2, 4]" in result.message


@pytest.mark.slow
def test_a_size_that_torch_assumed_even_gives_no_node_an_empty_tensor():
    def attends_to_pairs(x):
        pairs = padded_to_even(x)[None, :, :, None]
        return F.scaled_dot_product_attention(pairs, pairs, pairs).amax(2)

    shapes = {"dynamic_shapes": {"args": ({1: Dim("width")},)}}

    report = check(attends_to_pairs, randn(2, 8), export=shapes)

    assert fails(report, "model") and not fails(report, "node")


class Scaled(torch.nn.Module):
    def forward(self, x, shift, *, scale):
        return x * scale + shift


@pytest.mark.parametrize("keywords", [("scale",), ("scale", "shift"), ("shift", "scale")])
def test_dynamic_axes_stay_with_their_input_beside_keywords(keywords):
    given = {"shift": torch.ones(3), "scale": torch.ones(3)}
    args = (torch.ones(4, 3), *([] if "shift" in keywords else [given["shift"]]))
    shapes = {"x": {0: torch.export.Dim("batch")}, "shift": None, "scale": None}
    kwargs = {name: given[name] for name in keywords}

    report = opcheck.check(Scaled().eval(), args, kwargs=kwargs, dynamic_shapes=shapes)

    assert report.ok and "shapes" in report.runs[0].whole_model.compared_on


def in_tiles(x):
    if x.shape[1] % 16:
        raise ValueError("the width must be a multiple of 16")
    return x.unflatten(1, (-1, 16)).sum(2)


@pytest.mark.slow
def test_a_dimension_that_takes_only_multiples_is_tried_at_a_larger_one():
    def first_tile_only(x, dim, keepdim=False, dtype=None):
        return op.ReduceSum(op.Slice(x, [0], [1], [1]), dim, keepdims=0)

    report = check(
        in_tiles,
        randn(2, 16),
        table={torch.ops.aten.sum.dim_IntList: first_tile_only},
        export={"dynamic_shapes": {"args": ({0: "batch", 1: "width"},)}},
    )

    assert "width=32" in report.runs[0].whole_model.findings[0].trigger


@pytest.mark.parametrize("size", [3, 11, 20])
def test_a_resized_mask_keeps_its_padding_at_one_end(size):
    mask = torch.tensor([[1, 1, 1, 1, 1, 0, 0], [0, 0, 1, 1, 1, 1, 1]])

    right, left = resized_along(mask, 1, size).tolist()

    assert right == sorted(right, reverse=True) and left == sorted(left)
    assert len(left) == size and set(left) == {0, 1} and right[0] == 1


def test_a_size_at_which_a_recorded_shape_has_no_value_is_known_as_such():
    shapes = ShapeEnv()
    side = shapes.create_unbacked_symint().node.expr
    for expression in (FloorDiv(7, side - 1), Mod(side - 10, 3)):
        size = shapes.create_symintnode(expression, hint=None)

        assert Sizes({side: 20}).defines([size]) and not Sizes({side: 1}).defines([size])
