import collections
import copy
import dataclasses
import io
import random
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import opcheck
from tests.support import WRONG_GELU, Function, Mlp, check, fails, python, randn


def test_the_flag_writes_a_log_named_after_the_file_and_prints_a_summary(capsys):
    program = opcheck.export(Mlp().eval(), (randn(2, 8),), "net.onnx", op_level_debug=True)

    assert isinstance(program, torch.onnx.ONNXProgram)
    assert program.diagnostics.ok
    assert opcheck.Report.load("reports/net.sarif") == program.diagnostics
    program.save_diagnostics("again.sarif")
    assert Path("again.sarif").read_bytes() == Path("reports/net.sarif").read_bytes()
    assert "4 pass, 0 bypass, 0 fail" in capsys.readouterr().err


def test_without_the_flag_nothing_is_checked_or_written():
    program = opcheck.export(Mlp().eval(), (randn(2, 8),))

    assert program.diagnostics is None
    assert not list(Path().iterdir())
    with pytest.raises(opcheck.InputError, match="op_level_debug=True"):
        program.save_diagnostics("x.sarif")


def test_the_flag_gives_the_same_onnx_model():
    def exported(flag):
        file = io.BytesIO()
        opcheck.export(Mlp().eval(), (randn(2, 8),), file, op_level_debug=flag, opset_version=21)
        return file.getvalue()

    assert exported(True) == exported(False)


class Stateful(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(4)
        self.table = torch.nn.Embedding(5, 4, max_norm=0.5)
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x, ids):
        self.total.add_(x.sum(0))
        x.mul_(2)
        return self.norm(x) + self.total + torch.rand_like(x), self.table(ids)


@pytest.mark.parametrize("edges", [(), pytest.param(("edge",), marks=pytest.mark.slow)])
def test_weights_buffers_inputs_and_random_state_are_untouched(edges):
    model, args = Stateful().train(), (randn(3, 4), torch.tensor([1, 2]))
    state, inputs = copy.deepcopy((model.state_dict(), args))
    generators = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].tolist()

    options = opcheck.Options(probes=("example", "materialized", *edges), reproductions=False)
    with warnings.catch_warnings(action="ignore"):  # Later releases of torch warn of the mode.
        program = opcheck.export(model, args, op_level_debug=options)

    assert program.diagnostics.runs[0].whole_model.compared_on
    torch.testing.assert_close((model.state_dict(), args), (state, inputs), rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generators[0])
    assert (random.getstate(), np.random.get_state()[1].tolist()) == generators[1:]


@dataclasses.dataclass
class Memory:
    seen: list
    steps: int = 0


class KeepsStateElsewhere(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(4))
        self.memory = Memory([])
        self.recent = collections.deque(maxlen=5)

    def forward(self, x):
        if not torch.onnx.is_in_onnx_export():
            self.memory.steps += 1
            self.memory.seen.append(x)
            self.recent.append(x)
            self.weight.data = self.weight.data.clone()
        return x * self.weight


def test_state_outside_buffers_is_untouched_too():
    model = KeepsStateElsewhere()
    address = model.weight.data_ptr()

    assert check(model, randn(4)).ok
    assert (model.memory, len(model.recent), model.weight.data_ptr()) == (Memory([]), 0, address)


@pytest.mark.slow
def test_numpy_numbers_in_the_options_reach_the_log():
    report = check(torch.sin, randn(4), rtol=np.float64(1e-3), atol=np.float64(1e-4))

    assert report.runs[0].options["rtol"] == 1e-3


def test_a_file_named_like_a_standard_module_does_not_stop_the_worker(monkeypatch):
    Path("queue.py").write_text("raise SystemExit('the wrong queue')")
    monkeypatch.syspath_prepend(Path.cwd())

    assert check(torch.sin, randn(4)).ok


def test_a_failed_export_writes_the_log_and_raises_torchs_exception():
    model = Function(lambda x: x.cumprod(0)).eval()
    options = opcheck.Options(log="out/failed.sarif", reproductions=False)

    with pytest.raises(torch.onnx.errors.OnnxExporterError) as raised:
        opcheck.export(model, (randn(3),), op_level_debug=options)

    assert raised.value.diagnostics.status == 1
    assert opcheck.Report.load("out/failed.sarif") == raised.value.diagnostics


def test_an_unwritable_log_does_not_break_the_export():
    Path("reports").write_text("a file where the folder should be")

    with pytest.warns(UserWarning, match="cannot write"):
        program = opcheck.export(Mlp().eval(), (randn(2, 8),), "net.onnx", op_level_debug=True)

    assert program.diagnostics.ok
    assert Path("net.onnx").exists()


def test_check_blames_exactly_the_planted_nodes_at_their_line_and_writes_nothing():
    report = check(Mlp(3), randn(2, 8), table=WRONG_GELU)

    assert [result.node for result in fails(report)] == ["gelu", "gelu_1", "gelu_2"]
    result = fails(report)[0]
    assert (result.op, result.stage, result.probe) == (
        "aten.gelu.default",
        "translation",
        "example",
    )
    assert result.location.code == "x = torch.nn.functional.gelu(layer(x))"
    assert (result.inputs, result.onnx_ops) == (("float32[2, 8]",), ("Gelu",))
    assert (report.ok, report.status) == (False, 1)
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_a_line_inside_torch_is_never_the_location():
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU())
    (result,) = fails(check(model, randn(2, 8), table=WRONG_GELU))

    assert result.module == "1"
    assert Path(result.location.path).name == "support.py"


def test_keyword_arguments_constants_and_nested_outputs():
    class Nested(torch.nn.Module):
        def forward(self, pair, repeat, *, scale, shift=None):
            return {"sum": pair["a"] + pair["b"] * repeat, "more": (None, scale.exp())}

    args = ({"a": randn(2), "b": randn(1)}, 2)
    report = opcheck.check(Nested().eval(), args, kwargs={"shift": None, "scale": randn(3)})

    assert {result.verdict for result in report.results} == {"pass"}


def test_an_exported_program_is_its_own_reference_and_says_so():
    exported = torch.export.export(Mlp().eval(), (randn(2, 8),))
    result = opcheck.check(exported).runs[0].whole_model

    assert result.verdict == "pass"
    assert "exported program is the reference" in result.message


def test_an_onnx_program_needs_its_translations_again():
    program = torch.onnx.export(Mlp().eval(), (randn(2, 8),), custom_translation_table=WRONG_GELU)
    options = opcheck.Options(reproductions=False)

    report = opcheck.check(program, options=options, custom_translation_table=WRONG_GELU)

    assert [result.node for result in fails(report)] == ["gelu", "gelu_1"]


@pytest.mark.parametrize("mode", [lambda: torch.device("meta"), FakeTensorMode])
def test_a_model_without_weights_is_checked_on_made_up_inputs(mode):
    with mode():
        report = check(Mlp(), torch.empty(2, 8), table=WRONG_GELU)

    assert [(result.node, result.probe) for result in fails(report)] == [
        ("gelu", "materialized"),
        ("gelu_1", "materialized"),
    ]
    assert report.runs[0].coverage == 1
    assert report.runs[0].whole_model.reason == "no-weights"


def test_arguments_that_do_not_fit_are_bad_input_not_a_wrong_export():
    report = opcheck.check(Mlp().eval(), (randn(2, 5),))

    assert report.status == 2
    assert "do not fit" in report.runs[0].input_error


def test_nothing_checked_is_not_success():
    report = check(lambda x: torch.empty_like(x), randn(3))

    assert report.status == 4
    assert [node.verdict for node in report.runs[0].nodes] == ["bypass"]


@pytest.mark.slow
def test_min_coverage():
    def with_stale_memory(x):
        return torch.empty_like(x).copy_(x)

    assert check(with_stale_memory, randn(3), min_coverage=0.5).status == 0
    assert check(with_stale_memory, randn(3), min_coverage=0.9).status == 4


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"probes": ("exmaple",)}, "Did you mean 'example'"),
        ({"probes": "example"}, "list or tuple"),
        ({"probes": ()}, "empty"),
        ({"probes": ("user",)}, "needs input sets"),
        ({"rtol": 0.1}, "both rtol and atol"),
        ({"rtol": -1, "atol": 0}, "0 or more"),
        ({"op_tolerances": {"aten.gelu": 0.1}}, "two numbers"),
        ({"timeout": 0}, "above 0"),
        ({"min_coverage": 90}, "from 0 to 1"),
        ({"fail_on": "warn"}, "Did you mean 'warning'"),
    ],
)
def test_bad_options_name_their_cause(fields, cause):
    with pytest.raises(opcheck.InputError, match=cause):
        opcheck.Options(**fields)


def test_options_are_frozen_and_keyword_only():
    with pytest.raises(dataclasses.FrozenInstanceError):
        opcheck.Options().seed = 1
    with pytest.raises(TypeError):
        opcheck.Options(("example",))


def test_an_unknown_export_argument_is_refused():
    with pytest.raises(opcheck.InputError, match="Did you mean 'opset_version'"):
        opcheck.check(Mlp(), (randn(2, 8),), opset_verison=18)


def test_importing_opcheck_and_its_command_does_not_import_torch():
    code = (
        "import sys, opcheck.cli, opcheck.runtimes.worker.__main__; print('torch' in sys.modules)"
    )
    assert python("-c", code).stdout.strip() == "False"


@pytest.mark.slow
def test_a_torch_that_moved_a_private_name_still_exports():
    Path("export.py").write_text(
        "import torch, opcheck\n"
        "from torch.onnx._internal.exporter import _core\n"
        "export = torch.onnx.export\n"
        "def export_then_move(*args, **kwargs):\n"
        "    program = export(*args, **kwargs)\n"
        "    del _core._translate_fx_graph\n"
        "    return program\n"
        "torch.onnx.export = export_then_move\n"
        "program = opcheck.export(torch.nn.ReLU().eval(), (torch.ones(2),), 'm.onnx',"
        " op_level_debug=True)\n"
        "print('status', program.diagnostics.status)\n"
    )
    finished = python("export.py")

    assert "status 3" in finished.stdout
    assert finished.stderr.count("opcheck supports torch 2.9 to") == 1
    assert Path("m.onnx").exists()
