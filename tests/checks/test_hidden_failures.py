"""Things that go wrong inside a check, and must not pass for a right export."""

import time
from pathlib import Path

import pytest
import torch
from onnxscript import opset20 as op

import opcheck
from opcheck.exporter import compat
from opcheck.fx.program import Program
from opcheck.inputs.materialized import Materializer
from opcheck.judge.outcome import MATCH, Differs, Inconclusive
from opcheck.locate.fx import bisect
from opcheck.locate.fx.first_wrong_stage import after_translation
from opcheck.models import module_runs
from opcheck.models.route import ExportStep
from opcheck.repro import replay
from opcheck.results import rules
from tests.support import Function, Mlp, check, command, fails, randn

QUICK = opcheck.Options(reproductions=False)


def unguarded(function, *args, options=QUICK, **settings):
    return opcheck.check(Function(function).eval(), args, options=options, **settings)


def test_broken_lowering_is_opchecks_own_error(monkeypatch):
    monkeypatch.setattr(compat, "translate_graph", lambda graph: None)

    report = unguarded(torch.sin, randn(4))

    assert report.status == 3
    assert "cannot lower single nodes" in report.runs[0].errors[0]


def test_the_debug_log_has_tracebacks_and_the_time_of_each_phase(monkeypatch):
    monkeypatch.delattr(Materializer, "_ordinary")
    Path("model.py").write_text(
        "import torch\ndef build():\n    return torch.nn.Tanh().eval(), (torch.rand(3),)"
    )

    finished = command("check", "model.py:build", "--debug")

    assert finished.returncode == 3
    (log,) = (path.read_text() for path in Path("reports").iterdir() if path.suffix != ".sarif")
    assert "Traceback" in log
    assert "_ordinary" in log
    assert "checking the whole model: 0." in log


def test_an_error_in_the_users_domain_is_bad_input():
    options = opcheck.Options(domains={"aten.sin": {"self": lambda values, arguments: 1 / 0}})

    report = unguarded(torch.sin, randn(4), options=options)

    assert report.status == 2
    assert "domain of self of aten.sin raises ZeroDivisionError" in report.runs[0].input_error


def test_only_the_modules_own_exception_rejects_a_size(monkeypatch):
    copy = module_runs._copy
    monkeypatch.setattr(module_runs, "_copy", lambda v, how: copy(v, how) if len(v) == 4 else 1 / 0)

    report = unguarded(torch.sin, randn(4), dynamic_shapes=(({0: "rows"},),))

    assert report.status == 3


def test_a_way_round_is_offered_only_if_it_matches():
    class Route:
        program = None

        def steps(self):
            yield ExportStep("optimizer", "", "doubtful", "wrong", {"a": "doubtful", "b": "right"})

    outcomes = {"doubtful": Inconclusive(rules.ILL_CONDITIONED), "right": MATCH}

    assert after_translation(Route(), outcomes.get, None).workaround == "b"


def test_a_reproduction_must_show_the_reported_failure():
    def rejected(text):
        return Differs(rules.RUNTIME_ERROR, "is rejected", quoted_error=text)

    reported = rejected("Input initial_c must have shape {1,2,3}. Actual:{1,2,8}")

    assert replay.shows(
        reported, rejected("Input initial_c must have shape {1,1,1}. Actual:{1,1,2}")
    )
    assert not replay.shows(reported, rejected("Type 'tensor(int64)' of Floor is invalid"))
    assert not replay.shows(reported, Differs(rules.WRONG_SHAPE, "gives a wrong shape"))


class TwoFaced(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4)

    def forward(self, x):
        y = self.layer(x)
        return y if y.sum() > 0 else -y


@pytest.mark.slow
def test_a_failed_capture_of_a_trainable_model_gets_a_reproduction():
    report = check(TwoFaced(), randn(2, 4), reproductions=True)

    assert report.runs[0].whole_model.findings[0].reproduction


@torch.library.custom_op("opcheck_tests::scale_shift", mutates_args=())
def scale_shift(x: torch.Tensor) -> torch.Tensor:
    return x * 2 + 1


scale_shift.register_fake(torch.empty_like)


@pytest.mark.slow
def test_a_custom_op_gets_no_trait_by_its_name():
    table = {torch.ops.opcheck_tests.scale_shift.default: lambda x: op.Add(x, x)}

    (result,) = fails(check(scale_shift, randn(4), table=table))

    assert result.rule_id == rules.WRONG_VALUES.id


@pytest.mark.slow
def test_nodes_are_lowered_with_the_translations_that_the_export_had(monkeypatch):
    assert check(Mlp(), randn(2, 8)).ok
    build = compat.ONNXRegistry.from_torchlib

    def with_a_library_imported(cls, opset_version=18):
        registry = build(opset_version)
        target = torch.ops.opcheck_tests.scale_shift.default
        registry.register_op(target, lambda x: op.Add(op.Add(x, x), 1.0))
        return registry

    monkeypatch.setattr(compat.ONNXRegistry, "from_torchlib", classmethod(with_a_library_imported))

    assert {result.verdict for result in check(scale_shift, randn(4)).results} == {"pass"}


@pytest.mark.slow
def test_placing_a_capture_fault_takes_about_linear_time():
    def seconds(length):
        def chain(x):
            for _ in range(length // 2):
                x = x.sin() + 0.5 * x.flip(0)
            return x

        inputs = [randn(64)]
        program = Program(torch.export.export(Function(chain), tuple(inputs)))
        start, trace = time.process_time(), bisect.RightValues(program, 0)
        program.run([-inputs[0]], trace.evaluate)
        assert bisect.in_graph(program, inputs, 0, trace)
        return time.process_time() - start

    assert seconds(800) < 8 * seconds(200)
