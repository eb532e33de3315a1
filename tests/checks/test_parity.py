"""The same file, reference and inputs get the same whole-model verdict from every command."""

from pathlib import Path

import pytest
import torch

import opcheck
from opcheck.config.options import DEFAULT_PROBES, THOROUGH_PROBES
from opcheck.exporter.kernel_cache import forget_recurrent_kernels
from tests.checks.test_corpus import load
from tests.support import PROJECT

QUICK = {"model_input_names_swapped", "model_python_random_baked", "lenient_long_input"}


def cases(*folders, ships):
    paths = sorted(path for name in folders for path in (PROJECT / "tests" / name).glob("*.py"))
    return [
        pytest.param(path, id=path.stem, marks=[] if path.stem in QUICK else pytest.mark.slow)
        for path in paths
        if ("def ship(" in path.read_text()) == ships
    ]


def options_for(case):
    is_thorough = case.EXPECT.get("needs") == "edge" or case.EXPECT.get("thorough")
    probes = THOROUGH_PROBES if is_thorough else DEFAULT_PROBES
    return opcheck.Options(probes=probes, reproductions=False)


def verdict_of(report):
    [run] = report.runs
    assert not run.errors and not run.input_error
    return run.whole_model.verdict, run.whole_model.level


def assert_as_labelled(report, case):
    if level := case.EXPECT.get("level"):
        assert verdict_of(report) == ("pass" if level == "none" else "fail", level), str(report)


@pytest.mark.parametrize("path", cases("corpus", "field", ships=False))
def test_check_of_a_model_agrees_with_compare_of_its_file(path):
    case = load(path)
    model, args, settings = case.build()
    forget_recurrent_kernels()
    checked = opcheck.check(model, args, f="model.onnx", options=options_for(case), **settings)
    assert_as_labelled(checked, case)
    # ``compare`` puts a module in eval mode, which makes it another reference.
    if model.training or not Path("model.onnx").exists():
        assert checked.status == 1
        return

    compared = opcheck.compare(case.build()[0], args, "model.onnx", options=options_for(case))

    assert verdict_of(compared) == verdict_of(checked), f"{checked}\n{compared}"


@pytest.mark.parametrize("path", cases("field", ships=True))
def test_a_file_that_was_changed_after_its_export_gets_its_verdict(path):
    case = load(path)
    model, args, settings = case.build()
    torch.onnx.export(model, args, "exported.onnx", external_data=False, verbose=False, **settings)
    case.ship("exported.onnx", "shipped.onnx")

    assert_as_labelled(opcheck.compare(case.build()[0], args, "shipped.onnx"), case)
