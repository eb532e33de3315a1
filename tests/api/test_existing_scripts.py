"""``watch``, ``opcheck run`` and ``dynamo_export``: checking without rewriting the export."""

import io
import sys
import types
from pathlib import Path

import onnx
import pytest
import torch

import opcheck
from opcheck import Options, Report
from tests.support import WRONG_GELU, Mlp, command, fails, randn

QUICK = Options(probes=["example"], reproductions=False)
SCRIPT = """
import os, sys, torch
from neighbour import DIVISOR

assert __name__ == "__main__" and sys.argv[1:] == ["-o", "model.onnx"]
os.mkdir("out")
os.chdir("out")
model = torch.nn.AvgPool2d(2, divisor_override=DIVISOR)
torch.onnx.export(model, (torch.rand(1, 1, 4, 4),), sys.argv[2], op_level_debug=True)
sys.exit(0)
"""


@pytest.fixture
def library(monkeypatch):
    """A module that took its own name for the function before the block."""
    module = types.ModuleType("library")
    module.export = torch.onnx.export
    monkeypatch.setitem(sys.modules, "library", module)
    return module


def test_watch_checks_each_export_once_and_leaves_nothing_patched(library):
    original, model, args = torch.onnx.export, Mlp(1).eval(), (randn(2, 8),)
    with opcheck.watch(Options(probes=["example"])) as watched:
        program = library.export(model, args, custom_translation_table=WRONG_GELU)
        with opcheck.watch(QUICK) as inner:
            assert opcheck.export(model, args).diagnostics.ok
        kept = torch.onnx.export
    assert torch.onnx.export is library.export is original
    assert [(r.model, r.status) for r in watched.report.runs] == [("Mlp", 1), ("Mlp-2", 0)]
    assert len(inner.report.runs) == 1
    assert [result.op for result in fails(program.diagnostics)] == ["aten.gelu.default"]
    assert [Report.load(f"reports/{name}.sarif").status for name in ("Mlp", "Mlp-2")] == [1, 0]
    with pytest.raises(TypeError, match="op_level_debug"):
        kept(model, args, op_level_debug=True)


def test_an_export_that_raises_still_does_and_is_logged():
    class Cumprod(torch.nn.Module):
        def forward(self, x):
            return x.cumprod(0)

    original = torch.onnx.export
    with (
        pytest.raises(torch.onnx.OnnxExporterError),
        opcheck.watch(Options(reproductions=False, log="one.sarif")),
    ):
        torch.onnx.export(Cumprod().eval(), (randn(3),))
    assert torch.onnx.export is original
    assert fails(Report.load("one.sarif"))[0].called == "cumprod"


def test_run_checks_a_script_as_python_would_run_it():
    Path("tools").mkdir()
    Path("tools/export.py").write_text(SCRIPT)
    Path("tools/neighbour.py").write_text("DIVISOR = 3")
    done = command("run", "--no-reproductions", "tools/export.py", "-o", "model.onnx")
    assert done.returncode == 1
    assert "FAIL aten.avg_pool2d.default" in done.stdout
    assert Path("out/model.onnx").is_file()
    [node] = fails(Report.load("reports/model.sarif"))
    assert Path(node.location.path).name == "export.py"


@pytest.mark.parametrize(
    ("text", "status", "message"),
    [
        ("print('hello')", 4, "made no torch.onnx.export"),
        ("raise SystemExit(7)", 2, "exits with 7"),
        ("{}['weights']", 2, "raises KeyError: 'weights'"),
        ("def broken(", 2, "SyntaxError"),
    ],
)
def test_a_script_that_exports_nothing_is_no_success(text, status, message):
    Path("idle_script.py").write_text(text)
    for arguments in (["idle_script.py"], ["-m", "idle_script"]):
        done = command("run", *arguments)
        assert done.returncode == status
        assert message in done.stderr
        assert "runpy" not in done.stderr


def test_code_for_the_old_flag():
    class Scaled(torch.nn.Module):
        def forward(self, x, *, scale, bias=None):
            return torch.nn.functional.avg_pool2d(x, 2, divisor_override=3) * scale + bias

    options = opcheck.ExportOptions(op_level_debug=QUICK, dynamic_shapes=True)
    program = opcheck.dynamo_export(
        Scaled().eval(), randn(2, 3, 4, 4), scale=2, bias=randn(), export_options=options
    )
    program.save("model.onnx")
    program.save_diagnostics("model.sarif")
    assert onnx.load("model.onnx").graph.input[0].type.tensor_type.shape.dim[0].dim_param
    assert [result.op for result in fails(Report.load("model.sarif"))] == [
        "aten.avg_pool2d.default"
    ]


@pytest.mark.slow
def test_old_code_may_export_a_function_and_save_to_a_stream():
    def total(*parts):
        return parts[0] + parts[1]["b"]

    options = opcheck.ExportOptions(op_level_debug=True, dynamic_shapes=True)
    program = opcheck.dynamo_export(total, randn(3), {"b": randn(3)}, export_options=options)
    assert program.diagnostics.ok
    assert "shapes" in program.diagnostics.runs[0].whole_model.compared_on
    program.save(stream := io.BytesIO())
    assert len(onnx.load_from_string(stream.getvalue()).graph.input) == 2
    with pytest.raises(opcheck.InputError, match="apply_weights"):
        program.save("model.onnx", model_state="weights.pt")


def test_old_code_saves_diagnostics_without_the_flag():
    opcheck.dynamo_export(torch.nn.ReLU().eval(), randn(3)).save_diagnostics("empty.sarif")
    assert Report.load("empty.sarif").runs == ()


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("onnx_registry", "custom_translation_table"),
        ("fake_context", "meta"),
        ("diagnostic_options", "fail_on"),
        ("dynamic_shapes", "True or False"),
        ("op_level_debugg", "Did you mean 'op_level_debug'"),
    ],
)
def test_an_old_option_is_refused_with_what_to_use(name, advice):
    with pytest.raises(opcheck.InputError, match=advice):
        opcheck.ExportOptions(**{name: object()})
    with pytest.raises(opcheck.InputError, match=advice):
        setattr(opcheck.ExportOptions(fake_context=None), name, object())
