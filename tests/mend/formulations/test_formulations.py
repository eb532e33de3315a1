"""Each formulation against its op: in eager mode, and exported with dynamic sizes."""

import functools

import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from opcheck.exporter.steps import Exporter
from opcheck.mend.formulations import formulations_for
from opcheck.mend.formulations.registry import ENTRIES
from tests.mend.formulations import calls, more_calls
from tests.mend.formulations.drawing import find_op

EVERY_CASE = [
    pytest.param(case, id=f"{family}-{case}-{number}")
    for family, cases in (calls.FAMILIES | more_calls.FAMILIES).items()
    for number, case in enumerate(cases)
]
TOLERANCES = {torch.float64: 1e-10, torch.complex128: 1e-10, torch.float16: 2e-3}


def serving(case):
    functions = []
    for formulation in formulations_for(case.op):
        try:
            case.call(formulation.function, case.draw(0))
        except NotImplementedError:
            continue
        functions.append(formulation.function)
    assert functions
    return functions


def assert_same(actual, expected, inputs):
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected, strict=True):
        inexact = theirs.is_floating_point() or theirs.is_complex()
        tolerance = TOLERANCES.get(theirs.dtype, 2e-5) if inexact else 0
        torch.testing.assert_close(
            ours,
            theirs,
            rtol=tolerance,
            atol=tolerance,
            equal_nan=True,
            msg=lambda said, a=ours, b=theirs: f"{said}\n{inputs}\ngave {a}\nnot {b}",
        )


class Forbidding(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, op, dtypes):
        super().__init__()
        self.op, self.dtypes = op, dtypes

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        dtypes = {x.dtype for x in args if torch.is_tensor(x)}
        assert op is not self.op or not dtypes >= self.dtypes, "the formulation calls its own op"
        return op(*args, **(kwargs or {}))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", EVERY_CASE)
@pytest.mark.parametrize("seeds", [6, pytest.param(100, marks=pytest.mark.slow)])
def test_it_gives_what_the_op_gives(case, seeds):
    for function in serving(case):
        inputs = case.draw(0)
        with Forbidding(case.op, {x.dtype for x in inputs}):
            case.call(function, inputs)
        for seed in range(seeds):
            inputs = case.draw(seed)
            assert_same(case.call(function, inputs), case.call(case.op, inputs), inputs)


class Calling(torch.nn.Module):
    def __init__(self, case, function):
        super().__init__()
        self.case, self.function = case, function

    def forward(self, inputs):
        return self.case.call(self.function, inputs)


def real(tensors):
    return [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in tensors]


@functools.cache
def stock_exporter():
    return Exporter({"opset_version": 18})


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", EVERY_CASE)
def test_its_export_gives_what_the_op_gives_at_every_size(case):
    dynamic = [
        {
            axis: torch.export.Dim.DYNAMIC
            for axis, size in enumerate(x.shape)
            if isinstance(size, str)
        }
        for x in case.tensors
    ]
    exporter = stock_exporter()
    for function in serving(case):
        with torch.fx.experimental._config.patch(backed_size_oblivious=True):
            program = torch.export.export(
                Calling(case, function),
                (case.draw(0),),
                dynamic_shapes=(dynamic,) if dynamic else None,
            )
        model = ir.to_proto(exporter.translate(exporter.decompose(program)))
        onnx.checker.check_model(model)
        session = onnxruntime.InferenceSession(model.SerializeToString())
        names = [value.name for value in session.get_inputs()]
        for seed in range(15):
            inputs = case.draw(seed)
            feeds = {name: x.numpy() for name, x in zip(names, real(inputs), strict=True)}
            outputs = [torch.from_numpy(x) for x in session.run(None, feeds)]
            assert_same(outputs, real(case.call(case.op, inputs)), inputs)


def test_every_name_is_an_op():
    missing = {name for name in ENTRIES if name.startswith(("aten", "prims")) and not find_op(name)}
    # Older releases of torch have no Lanczos filter, and newer ones only linalg's Cholesky.
    removed = {"aten::cholesky"} if torch.__version__ >= "2.14" else set()
    assert [name for name in missing - removed if "lanczos" not in name] == []


def test_every_formulation_is_tested():
    tested = {e.body.func for c in EVERY_CASE for e in ENTRIES[c.values[0].op.name()]}
    assert [
        name for name, found in ENTRIES.items() for e in found if e.body.func not in tested
    ] == []


def test_a_target_that_is_no_aten_op_has_none():
    assert not formulations_for(torch.ops.higher_order.cond)
