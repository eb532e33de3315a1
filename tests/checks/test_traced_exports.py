"""TorchScript exports, through every way in, and what a script leaves behind."""

import io
import textwrap
from pathlib import Path

import pytest
import torch
from torch import nn

import opcheck
from opcheck.results import rules
from tests.files import is_clean
from tests.support import PROJECT, Function, Mlp, command, fails, randn

slow = pytest.mark.slow
SCRIPT = f"""
import sys; sys.path.insert(0, {str(PROJECT)!r})
import subprocess, multiprocessing, torch
from tests import files
"""


def check(function, *args, **settings):
    report = opcheck.check(Function(function).eval(), args, dynamo=False, **settings)
    assert not report.runs[0].errors
    return report


def run(body):
    Path("script.py").write_text(SCRIPT + textwrap.dedent(body))
    done = command("run", "-o", "log.sarif", "script.py")
    return done, {each.model: each for each in opcheck.Report.load("log.sarif").runs}


def test_the_flag_compares_the_file_and_gives_diagnostics():
    result = opcheck.export(
        Mlp().eval(), (randn(2, 8),), "old.onnx", dynamo=False, op_level_debug=True
    )
    assert is_clean(result.diagnostics) and Path("reports/old.sarif").is_file()
    assert [node.module for node in result.diagnostics.runs[0].nodes][:3:2] == [
        "layers.0",
        "layers.1",
    ]


def test_a_baked_in_branch_is_shown_at_its_line():
    def branch(x):
        if x.sum() > 0:
            return x.sin()
        return x.cos()

    whole = check(branch, randn(3, 4).abs()).runs[0].whole_model
    assert (whole.rule_id, whole.level) == (rules.VALUE_BAKED_IN.id, "error")
    assert whole.location.code == "if x.sum() > 0:"


@slow
def test_a_baked_in_length_is_shown_at_its_line_with_the_sizes():
    def mean(x):
        count = len(x)
        return x.sum(0) / count

    axes = {"input_names": ["x"], "dynamic_axes": {"x": {0: "time"}}}
    whole = check(mean, randn(3, 4), **axes).runs[0].whole_model
    assert whole.location.code == "count = len(x)"
    assert whole.findings[0].sizes.passing == (3,)
    assert is_clean(check(mean, randn(3, 4)))


@slow
def test_a_branch_on_a_size_is_tried_on_its_other_side():
    def window(x):
        if x.shape[0] > 64:
            x = x[-64:]
        return x.mean(0)

    whole = check(window, randn(3, 4), input_names=["x"], dynamic_axes={"x": {0: "t"}}).results[-1]
    assert whole.location.code == "if x.shape[0] > 64:"
    assert "64" in whole.findings[0].sizes.condition


class Positions(nn.Module):
    """Like the sinusoidal tables of translation models, which grow when they are too short."""

    def __init__(self, rows):
        super().__init__()
        self.register_buffer("table", torch.arange(float(rows)))

    def forward(self, x):
        table = self.table
        if 2 + x.size(0) > table.size(0):
            table = torch.arange(x.size(0) + 2.0)
        return x + table[torch.arange(x.size(0)) + 2]


@slow
def test_a_far_branch_between_two_sizes_is_tried():
    settings = {"input_names": ["x"], "dynamic_axes": {"x": {0: "t"}}, "dynamo": False}
    near, far = (opcheck.check(Positions(n).eval(), (randn(9),), **settings) for n in (1026, 9002))

    assert near.runs[0].whole_model.findings[0].trigger == "t=1025"
    assert far.runs[0].whole_model.findings[0].trigger == "t=9001"


@slow
def test_state_that_the_file_forgets_is_named():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))

        def forward(self, x):
            self.total += x
            return self.total * 2

    whole = opcheck.check(Counting(), (randn(3),), dynamo=False).runs[0].whole_model
    assert rules.STATE_FORGOTTEN.id in [finding.rule_id for finding in whole.findings]


@slow
def test_a_tracer_warning_that_no_run_confirms_is_no_fault():
    def guarded(x):
        assert x.isfinite().all() and x.shape[0] > 0
        return x.sin()

    assert is_clean(check(guarded, randn(3, 4), input_names=["x"], dynamic_axes={"x": [0]}))


@slow
def test_a_lost_write_is_shown_at_its_line():
    def write(x, cache):
        new = cache.clone()
        layer = new[1]
        layer[:, -2:] = x[:, -2:]
        return x + cache[1], new

    [fail] = fails(check(write, randn(2, 4), randn(3, 2, 4)))
    assert fail.location.code == "layer[:, -2:] = x[:, -2:]"


@slow
def test_an_export_that_raises_is_a_result_and_the_flag_raises_it():
    def running_top(x):
        return x.cummax(0)[0]

    whole = check(running_top, randn(3, 4)).runs[0].whole_model
    assert whole.rule_id == rules.EXPORT_FAILED.id and "cummax" in whole.location.code
    with pytest.raises(Exception, match="cummax") as raised:
        opcheck.export(
            Function(running_top), (randn(3),), "m.onnx", dynamo=False, op_level_debug=True
        )
    assert raised.value.diagnostics.status == 1


@slow
@pytest.mark.parametrize("settings", [{}, {"export_params": False}])
def test_watch_leaves_the_result_and_the_training_mode_alone(settings):
    model, buffer = nn.Sequential(nn.Linear(4, 4), nn.Dropout()), io.BytesIO()
    with opcheck.watch() as watched:
        assert torch.onnx.export(model, (randn(2, 4),), buffer, dynamo=False, **settings) is None
    assert is_clean(watched.report) and model.training and buffer.getvalue()


@slow
def test_the_fixture_takes_a_script_module(assert_exports):
    scripted = torch.jit.script(Mlp().eval())
    assert is_clean(assert_exports(scripted, (randn(2, 8),), dynamo=False))


@slow
def test_run_answers_for_a_derived_file_with_the_model_as_it_was():
    done, runs = run("""
        model = files.Outlier()
        path = files.traced(model, files.TOKENS)
        model.layers[0].weight.data *= 2
        __import__("os").mkdir("out")
        files.dynamic_int8(path, "out/small.onnx")
        files.edited(path, lambda model: setattr(model, "doc_string", "tagged"), path)
    """)
    assert done.returncode == 1
    assert {name: run.status for name, run in runs.items()} == {
        "model": 0,
        "model.onnx": 0,
        "small.onnx": 1,
    }
    assert [node.module for node in runs["small.onnx"].nodes if node.verdict == "fail"] == [
        "layers.2"
    ]


@slow
def test_run_gives_each_derived_file_to_its_own_checkpoint():
    done, runs = run("""
        paths = [files.traced(files.Net(seed), files.IMAGE, f"m{seed}.onnx") for seed in (0, 1)]
        for path, name in zip(paths, ["a.onnx", "b.onnx"]):
            files.halved(path, name)
    """)
    assert done.returncode == 0 and list(runs) == ["m0", "m1", "a.onnx", "b.onnx"]


@slow
def test_run_sees_the_exports_of_child_processes():
    done, runs = run("""
        if sys.argv[1:]:
            files.traced(files.Outlier(), files.TOKENS, "started.onnx")
        else:
            subprocess.run([sys.executable, __file__, "child"], check=True)
            files.dynamic_int8("started.onnx")
            torch.set_num_threads(1)
            work = files.Net(), files.IMAGE, "forked.onnx"
            child = multiprocessing.get_context("fork").Process(target=files.traced, args=work)
            child.start()
            child.join()
    """)
    assert done.returncode == 1
    assert {name: run.status for name, run in runs.items()} == {
        "started": 0,
        "forked": 0,
        "int8.onnx": 1,
    }


@slow
def test_run_answers_for_a_file_derived_from_a_program_that_was_saved_later():
    done, runs = run("""
        torch.onnx.export(files.Net(), files.IMAGE).save("saved.onnx")
        files.edited("saved.onnx", files.lose_a_slope)
    """)
    assert done.returncode == 1
    assert {name: run.status for name, run in runs.items()} == {"Net": 0, "shipped.onnx": 1}


def at_most_ten(x):
    kept = x[x[:, 0] > 0]
    if kept.shape[0] > 10:
        kept = kept[:10]
    return kept * 2


def test_a_branch_on_the_number_of_detections_is_tried_on_its_other_side():
    whole = check(at_most_ten, randn(12, 4)).runs[0].whole_model

    assert (whole.level, whole.location.code) == ("error", "if kept.shape[0] > 10:")


@slow
def test_tracing_is_no_cure_for_such_a_branch():
    report = opcheck.fix(Function(at_most_ten).eval(), (randn(12, 4),), "fixed.onnx")

    assert "dynamo=False" not in str(report)
    assert report.ok and "exportable.branches" in str(report)


@slow
def test_a_branch_that_no_input_flips_is_named():
    def guarded(x):
        return x.nan_to_num() if x.isnan().any() else x + 1

    report = check(guarded, randn(4))

    assert report.ok and "the other side of the branch at" in report.runs[0].caveats[0]


def in_steps(x):
    return torch.cat([x[:, at : at + 128].softmax(1) for at in range(0, x.shape[1], 128)], 1)


def by_area(x):
    return x / 2 if x.shape[0] * x.shape[1] > 4096 else x + 0


@slow
@pytest.mark.parametrize("function", [in_steps, by_area])
def test_a_step_or_an_area_far_from_the_example_is_tried(function):
    axes = {"x": {0: "height", 1: "width"}}
    report = check(function, randn(12, 16), input_names=["x"], dynamic_axes=axes)

    assert report.runs[0].whole_model.rule_id == rules.VALUE_BAKED_IN.id
