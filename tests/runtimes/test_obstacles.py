"""All that a runtime refuses, in one run; and a file that is right there."""

import inspect
import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch.nn import functional

import opcheck
from opcheck.runtimes.protocol import Description, MissingKernelError
from tests.runtimes.support import OLD_PYTHON, on
from tests.support import Function, check, command, fails, randn


class Picky:
    """ONNX Runtime behind the limits that old and small runtimes have."""

    def __init__(self, options):
        self.lacks = options.get("lacks", "").split(",")

    def describe(self):
        return Description({})

    def load(self, model, optimization):
        is_file = isinstance(model, str)
        proto = (
            onnx.load(model, load_external_data=False) if is_file else onnx.load_from_string(model)
        )
        if proto.ir_version > 8 or proto.opset_import[0].version > 20:
            raise ValueError("this file is too new")
        if any(tensor.external_data for tensor in proto.graph.initializer):
            raise ValueError("there is no external data here")
        graph = onnx.shape_inference.infer_shapes(proto).graph
        dtypes = {v.name: v.type.tensor_type.elem_type for v in (*graph.input, *graph.value_info)}
        for node in graph.node:
            read = {onnx.TensorProto.DataType.Name(dtypes.get(name, 0)) for name in node.input}
            if {node.op_type, *(f"{node.op_type}:{each}" for each in read)} & set(self.lacks):
                raise MissingKernelError(f"there is no {node.op_type}")
        session = onnxruntime.InferenceSession(model)
        return lambda feeds: session.run(None, dict(feeds))


@pytest.fixture
def picky(tmp_path, monkeypatch):
    (folder := tmp_path / "site" / "picky-1.dist-info").mkdir(parents=True)
    (folder / "METADATA").write_text("Name: picky\nVersion: 1\n")
    (folder / "entry_points.txt").write_text("[opcheck.runtimes]\npicky = picky:Picky\n")
    head = "import onnx, onnxruntime\nfrom opcheck.runtimes.protocol import *\n"
    (folder.parent / "picky.py").write_text(head + inspect.getsource(Picky))
    monkeypatch.syspath_prepend(folder.parent)
    return lambda lacks: opcheck.Options(
        runtime="picky", runtime_options={"lacks": lacks}, reproductions=False
    )


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear = torch.nn.Linear(32, 32)

    def forward(self, x, counts):
        x = functional.gelu(self.linear(x))
        x = x.triu().sin()
        return x, counts.abs() + 1


ARGS = randn(4, 32), torch.tensor([3, -4, 5])
LACKS = "Gelu,Trilu,Abs:INT64"
FIRST_LINE = Net.forward.__code__.co_firstlineno


def exported(model, args, name="model.onnx", **settings):
    torch.onnx.export(model.eval(), args, name, verbose=False, **settings)
    return name


def formats_of(report):
    findings = report.runs[0].whole_model.findings
    return [f.symptom for f in findings if f.rule_id == "OPC2030"]


@pytest.mark.parametrize("route", ["compare", pytest.param("check", marks=pytest.mark.slow)])
def test_one_run_lists_every_obstacle_and_compares_the_rest(picky, route):
    options = picky(LACKS)
    if route == "check":
        report = opcheck.check(Net().eval(), ARGS, options=options, opset_version=21)
    else:
        report = opcheck.compare(
            Net(), ARGS, exported(Net(), ARGS, opset_version=21), options=options
        )

    assert formats_of(report) == ["has IR version 10", "has opset 21", "has external data"]
    assert {(r.rule_id, r.location.line - FIRST_LINE) for r in fails(report)} == {
        ("OPC1006", line) for line in (1, 2, 3)
    }
    assert [r.verdict for r in report.runs[0].nodes if "sin" in r.op.lower()] == ["pass"]


def test_a_file_is_wrong_for_its_format_alone(picky):
    file = exported(Net(), ARGS, external_data=False)
    report = opcheck.compare(Net(), ARGS, file, options=picky(""))

    assert (report.status, formats_of(report), fails(report)) == (1, ["has IR version 10"], [])


@pytest.mark.parametrize(
    "source", ["alone", *(pytest.param(each, marks=pytest.mark.slow) for each in ("file", "model"))]
)
def test_fix_writes_a_file_that_the_runtime_takes(picky, source):
    options, file = picky(LACKS), exported(Net(), ARGS, opset_version=21)
    if source == "model":
        report = opcheck.fix(Net().eval(), ARGS, "fixed.onnx", options=options, opset_version=21)
    else:
        reference = file if source == "alone" else Net()
        report = opcheck.fix(reference, ARGS, "fixed.onnx", options=options, source=file)

    assert report.status == 0, report
    done = " ".join(change.done for change in report.runs[0].mending.changes)
    assert "IR version 8 and opset 20 and its weights inside" in done
    run = Picky({"lacks": LACKS}).load("fixed.onnx", "default")
    actual = run({"x": ARGS[0].numpy(), "counts": ARGS[1].numpy()})
    torch.testing.assert_close(list(map(torch.tensor, actual)), list(Net()(*ARGS)))


@pytest.mark.slow
@pytest.mark.parametrize(("largest", "status"), [(1000, 0), (2**40, 1)])
def test_int32_stands_in_for_int64_only_where_the_values_fit(picky, largest, status):
    args, file = (torch.tensor([3, -largest]),), "model.onnx"
    exported(Function(torch.neg), args)
    options = picky("Neg:INT64,Neg:DOUBLE,Neg:FLOAT")
    report = opcheck.fix(file, args, "fixed.onnx", options=options, source=file)

    assert (report.status, Path("fixed.onnx").exists()) == (status, not status)
    assert status or "exact up to 2**31" in report.runs[0].mending.changes[-1].done


@pytest.mark.slow
def test_float32_stands_in_for_float64(picky):
    model, args = Function(lambda x: (x.double() * 0.5).exp().float()).eval(), (randn(5),)
    options = picky("Mul:DOUBLE,Exp:DOUBLE,Cast:DOUBLE")

    assert opcheck.fix(model, args, "fixed.onnx", options=options).status == 0
    Picky(options.runtime_options).load("fixed.onnx", "default")


@pytest.mark.slow
def test_a_formulation_does_without_float64(picky):
    model, args = Function(torch.erfc).eval(), (randn(50) * 3,)
    options = picky("Erf,Cast:DOUBLE")
    report = opcheck.fix(model, args, "fixed.onnx", options=options)

    assert report.status == 0, report
    assert "all in float32" in report.runs[0].mending.changes[0].done


SEVERAL = """
import torch
from torch.nn import functional

class Net(torch.nn.Module):
    def forward(self, x):
        x = functional.interpolate(x, scale_factor=2.0)
        return functional.gelu(x)

def build():
    return Net().eval(), (torch.linspace(-2, 2, 24).reshape(2, 3, 4),)
"""


@pytest.mark.slow
@pytest.mark.parametrize("source", [[], ["--from", "model.onnx"]])
def test_one_table_says_where_a_file_is_safe_and_fix_makes_it_so_everywhere(picky, source):
    on("opencv")
    Path("several.py").write_text(SEVERAL)
    exec(SEVERAL, names := {})
    exported(*names["build"]())
    runtimes = ["--runtime=onnxruntime", "--runtime=picky", "--runtime=opencv"]
    runtimes += ["--runtime-option", "picky:lacks=Gelu"]

    def row(finished, title):
        return next(x for x in finished.stdout.splitlines() if x.startswith(title)).split()[-3:]

    before = command("compare", "several.py:build", "model.onnx", *runtimes, "--html", "page.html")
    assert row(before, "IR version 10") == ["-", "refused", "-"]
    assert row(before, "safe to ship") == ["yes", "no", "no"]
    assert "safe to ship</th><td>yes</td><td>no</td><td>no</td>" in Path("page.html").read_text()

    after = command("fix", "several.py:build", *source, "-o", "fixed.onnx", *runtimes)
    assert (after.returncode, row(after, "safe to ship")) == (0, ["yes"] * 3), after.stdout


@pytest.mark.slow
@pytest.mark.parametrize("opset", [None, 23])
def test_an_export_is_mended_for_an_old_onnxruntime_and_runs_there_alone(opset):
    model = torch.nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True).eval()
    x, options = randn(2, 5, 16), opcheck.Options(**on("old"))
    np.save("x.npy", x.numpy())
    script = (
        "import sys, numpy, onnxruntime; session = onnxruntime.InferenceSession(sys.argv[1]);"
        "numpy.save('y.npy', session.run(None, {'src': numpy.load('x.npy')})[0])"
    )

    def runs_there(file):
        return not subprocess.run([OLD_PYTHON, "-E", "-c", script, file]).returncode

    assert not runs_there(exported(model, (x,), opset_version=opset))
    assert "has IR version 10" in formats_of(check(model, x, **on("old")))
    assert opcheck.fix(model, (x,), "fixed.onnx", options=options, opset_version=opset).status == 0
    assert runs_there("fixed.onnx")
    torch.testing.assert_close(torch.tensor(np.load("y.npy")), model(x))
