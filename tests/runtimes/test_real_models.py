"""Pretrained models on the runtimes that people deploy to. Run by ``nox -s runtimes``."""

import functools

import pytest

import opcheck
from opcheck.results import rules
from tests import files
from tests.runtimes.support import on
from tests.support import fails

pytestmark = pytest.mark.slow
RESNET = "hf:microsoft/resnet-50"
MINILM = "hf:sentence-transformers/all-MiniLM-L6-v2"
GENERATOR = "hf:distilbert/distilgpt2"


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @functools.cache
    def export(model):
        file = tmp_path_factory.mktemp("export") / "model.onnx"
        assert opcheck.fix(model, (), file).ok
        return file

    return export


def assert_clean(report):
    assert (report.status, fails(report)) == (0, []), report
    assert report.runs[0].coverage > 0.9


@pytest.mark.parametrize(
    ("model", "name"),
    [(RESNET, "web"), (MINILM, "web"), (GENERATOR, "web"), (RESNET, "opencv"), (MINILM, "opencv")],
)
def test_a_default_export_is_right(exported, model, name):
    options = opcheck.Options(**on(name))

    assert_clean(opcheck.compare(model, (), exported(model), options=options))


@pytest.mark.parametrize("model", [RESNET, MINILM])
def test_float16_is_right_on_webgpu(exported, model):
    # A software adapter is slow.
    options = opcheck.Options(**on("webgpu"), probes=["example"])

    assert_clean(opcheck.compare(model, (), files.halved(exported(model)), options=options))


def test_float16_gpt2_on_webgpu_has_only_its_known_overflows(exported):
    options = opcheck.Options(**on("webgpu"), probes=["example"], steps=4)
    report = opcheck.compare(GENERATOR, (), files.halved(exported(GENERATOR)), options=options)

    assert {fail.rule_id for fail in fails(report)} == {rules.HALF_OVERFLOW.id}
    assert report.runs[0].steps.top_token_agreement == 1


@pytest.mark.parametrize("model", [RESNET, MINILM, GENERATOR])
def test_an_old_onnxruntime_needs_only_another_ir_version(exported, model):
    options = opcheck.Options(**on("old"))
    report = opcheck.fix(model, (), "fixed.onnx", options=options, source=exported(model))

    assert_clean(report)
    assert [c.done for c in report.runs[0].mending.changes] == ["Written with IR version 9"]
