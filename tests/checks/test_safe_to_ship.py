"""Files that are right on the example, and wrong on what deployment brings."""

import random
import time

import onnx
import pytest
import torch
from torch import nn

import opcheck
from opcheck.results import rules
from tests.files import compare, edited, traced
from tests.support import Function, check, fails, randn

slow = pytest.mark.slow
LENGTH = {"input_names": ["x"], "dynamic_axes": {"x": {1: "length"}}}


def whole_model(reference, shipped, *args, **settings):
    path = traced(Function(shipped), args, **settings)
    return compare(Function(reference), args, path).runs[0].whole_model


def windowed(width):
    def summed(x):
        steps = torch.arange(x.shape[1])
        return x @ ((steps - steps[:, None]).abs() < width).float()

    return summed


def held_at(last):
    return lambda x: x + torch.arange(x.shape[1]).clamp(max=last).float().sin()


@pytest.mark.parametrize(
    ("reference", "shipped", "condition"),
    [
        (windowed(32), windowed(33), "for length <= 32"),
        pytest.param(held_at(10**9), held_at(20_000), "for length <= 20001", marks=slow),
        pytest.param(held_at(9_000), held_at(10**9), "for length <= 9001", marks=slow),
        pytest.param(lambda x: x.sin(), lambda x: x[:, :700].sin(), "length <= 700", marks=slow),
    ],
)
def test_sizes_go_past_every_integer_of_the_model_or_the_file(reference, shipped, condition):
    result = whole_model(reference, shipped, randn(1, 8), **LENGTH)

    assert result.level == "error" and condition in result.findings[0].sizes.condition


def test_the_sizes_that_were_tried_are_in_the_log():
    path = traced(nn.Tanh(), (randn(1, 8),), **LENGTH)

    [run] = compare(nn.Tanh(), (randn(1, 8),), path).runs

    assert {1, 8} < set(tried := run.sizes_tried["length"]) and tried[-1] > 4000
    assert f"length from 1 to {tried[-1]}" in run.whole_model.message


def first_of_the_largest(x):
    return (x == x.amax(1, keepdim=True)).float().cumsum(1).eq(0).sum(1)


def sum_of_the_largest(x):
    return ((x == x.amax(1, keepdim=True)) * torch.arange(x.shape[1])).sum(1)


@pytest.mark.parametrize(
    ("reference", "shipped", "trigger"),
    [
        (lambda x: x.logsumexp(1), lambda x: x.exp().sum(1).log(), "values up to 200"),
        (first_of_the_largest, sum_of_the_largest, "all zeros"),
        pytest.param(
            nn.functional.normalize, lambda x: x / x.norm(2, 1, True), "zeros", marks=slow
        ),
    ],
)
def test_ordinary_values_are_tried_by_default(reference, shipped, trigger):
    result = whole_model(reference, shipped, randn(4, 8))

    assert result.level == "error" and trigger in result.findings[0].trigger


@slow
def test_outputs_at_padding_that_opcheck_made_do_not_count():
    def attend(hidden_score):
        def attended(x, mask):
            seen = torch.ones(6, 6).tril().bool() & mask[:, None].bool()
            return (x @ x.transpose(1, 2)).masked_fill(~seen, hidden_score).softmax(-1).where(
                seen.any(-1, keepdim=True), torch.tensor(hidden_score / 1e9)
            ) @ x

        return attended

    args = randn(2, 6, 4), torch.ones(2, 6, dtype=torch.int64)

    assert whole_model(attend(-1e9), attend(-1e4), *args).verdict == "pass"


def test_a_mask_that_the_search_for_branches_drew_is_padding_too():
    def attend(at_padding):
        def attended(x, mask):
            seen = torch.ones(6, 6).tril().bool() & mask[:, None].bool()
            weights = (x @ x.transpose(1, 2)).masked_fill(~seen, -1e9).softmax(-1)
            out = weights.where(seen.any(-1, keepdim=True), at_padding) @ x
            return out + 0 if mask[:, 0].all() else out * 1

        return attended

    args = randn(2, 6, 4), torch.tensor([[1] * 6, [1] * 4 + [0] * 2])

    assert whole_model(attend(0.0), attend(1 / 6), *args).verdict == "pass"


class Exits(nn.Module):
    """Sure of itself only far from the example, and not along any axis."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.gate = nn.Linear(64, 1)

    def forward(self, x):
        return x.sin() if self.gate(x.tanh()).min() > 2.5 else x.cos()


def by_mode(x, mode):
    return x * 2 if mode == 17 else x + 1


def by_token(ids):
    return ids * 2 if (ids == 99).any() else ids + 1


def by_two(x, flag):
    return x.sin() if flag and x.sum() > 100 else x.cos()


@pytest.mark.parametrize(
    ("model", "args", "line"),
    [
        (Exits(), (randn(2, 64),), "self.gate"),
        (Function(by_mode), (randn(8), torch.tensor(0)), "mode == 17"),
        pytest.param(Function(by_token), (torch.arange(8)[None],), "== 99", marks=slow),
        pytest.param(Function(by_two), (randn(8), torch.tensor(False)), "flag and", marks=slow),
    ],
)
def test_a_branch_that_the_tracer_left_out_is_an_error_at_its_line(model, args, line):
    result = compare(model, args, traced(model, args)).runs[0].whole_model

    assert (result.rule_id, result.level) == (rules.VALUE_BAKED_IN.id, "error")
    assert line in result.location.code


@slow
def test_a_branch_that_no_input_takes_is_no_fault():
    def guarded(x):
        return x * 0 if x.sigmoid().max() > 1.5 else x.cos()

    report = compare(Function(guarded), (randn(8),), traced(Function(guarded), (randn(8),)))

    assert report.ok and "no input that takes the other side" in report.runs[0].caveats[0]


def scripted(gain):
    @torch.jit.script
    def choose(x: torch.Tensor, mode: torch.Tensor, gain: float):
        return x * gain if bool(mode > 1) else x.cos()

    return lambda x, mode: choose(x, mode, gain)


@slow
def test_both_branches_of_an_if_are_taken_with_only_files_to_go_by():
    args = randn(8), torch.tensor(0)
    right, wrong = (traced(Function(scripted(gain)), args, f"{gain}.onnx") for gain in (2.0, 3.0))

    assert compare(right, args, right).ok
    assert compare(right, args, wrong).status == 1


class InParameter(nn.Module):
    def __init__(self):
        super().__init__()
        self.total = nn.Parameter(torch.zeros(8), requires_grad=False)

    def forward(self, x):
        y = x + self.total
        self.total.data.add_(x)
        return y


class KeepsTheFirst(nn.Module):
    first = None

    def forward(self, x):
        self.first = x.clone() if self.first is None else self.first
        return x + self.first


def rarely(x):
    gain = 2 if random.random() < 0.25 else 1
    return x * gain


@pytest.mark.parametrize(
    ("make", "rule", "line"),
    [
        (InParameter, rules.STATE_FORGOTTEN, "self.total.data.add_(x)"),
        pytest.param(KeepsTheFirst, rules.STATE_FORGOTTEN, "self.first = x", marks=slow),
        (lambda: Function(rarely), rules.VALUE_BAKED_IN, "random.random()"),
    ],
)
def test_what_a_module_remembers_is_an_error_at_its_line(make, rule, line):
    report = compare(make(), (randn(8),), traced(make(), (randn(8),)))

    [result] = [each for each in report.results if each.verdict == "fail"]
    assert (result.rule_id, report.status) == (rule.id, 1) and line in result.location.code


def test_nan_on_both_sides_is_status_4_from_both_commands():
    def undefined(x):
        return x.sin(), (-1 - x.abs()).sqrt()

    args = (randn(4),)
    reports = (
        check(undefined, *args),
        compare(Function(undefined), args, traced(Function(undefined), args)),
    )

    assert [report.status for report in reports] == [4, 4]
    assert all("output 1 is all NaN" in str(report) for report in reports)


class Masked(nn.Module):
    def forward(self, x, attention_mask, token_type_ids):
        return {"sum": x * attention_mask + token_type_ids, "top": x.amax(1)}


ONES = torch.ones(2, 6, dtype=torch.int64)


@pytest.mark.parametrize("types", [ONES * 0, pytest.param(ONES.clone(), marks=slow)])
def test_crossed_input_names_are_named_even_where_the_example_hides_them(types):
    args = randn(2, 6), ONES, types
    path = traced(Masked(), args, input_names=["x", "token_type_ids", "attention_mask"])

    result = compare(Masked(), args, path).runs[0].whole_model

    assert result.rule_id == rules.CROSSED_NAMES.id
    assert "attention_mask holds token_type_ids" in result.message


def test_a_missing_output_is_an_error_unless_names_show_that_it_is_meant():
    def without_the_last(model):
        del model.graph.output[1]

    args = randn(2, 6), ONES, ONES * 0
    nameless = edited(traced(Masked(), args), without_the_last, "nameless.onnx")
    named = edited(traced(Masked(), args, output_names=["sum", "top"]), without_the_last)

    assert "lacks outputs of the model: top" in str(report := compare(Masked(), args, nameless))
    assert report.status == 1 and compare(Masked(), args, named).ok


@slow
def test_an_input_with_a_default_in_the_file_is_fed():
    def with_default(model):
        model.graph.initializer.append(onnx.numpy_helper.from_array(args[1].numpy(), "scale"))

    args = randn(8), torch.ones(8) * 0.5
    names = {"input_names": ["x", "scale"]}
    right = edited(traced(Function(torch.mul), args, **names), with_default, "right.onnx")
    wrong = edited(traced(Function(lambda x, s: x * (1 - s)), args, **names), with_default)

    assert compare(Function(torch.mul), args, right).ok
    assert [each.op for each in fails(compare(Function(torch.mul), args, wrong))]
    assert opcheck.compare(Function(torch.mul), args, wrong).status == 1


@slow
def test_the_search_for_branches_gives_up_a_setting_that_keeps_a_file_busy():
    text = """<ir_version: 8, opset_import: ["": 18]> g (float[1] rate) => (float[1] y) {
        go = Constant<value = bool {1}>()  most = Constant<value = float[1] {100}>()
        slow = GreaterOrEqual(rate, most)
        y = If(slow) <
            then_branch = a () => (float[1] u) { u = Loop("", go, rate) <body = b (
                int64 i, bool c, float[1] v) => (bool d, float[1] w) {
                d = Identity(c)  w = Neg(v) }> },
            else_branch = e () => (float[1] t) { t = Neg(rate) }> }"""
    onnx.save(onnx.parser.parse_model(text), "model.onnx")
    start = time.monotonic()

    assert compare("model.onnx", (torch.tensor([0.5]),), "model.onnx").ok
    assert time.monotonic() - start < 120
