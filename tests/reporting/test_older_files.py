"""A log, a baseline and settings of the first release keep working."""

import runpy

import torch

from opcheck import Report
from opcheck.baselines.diff import compared
from opcheck.baselines.known_failures import suppressed
from opcheck.config import project
from tests.support import PROJECT, check, command

STORED = PROJECT / "tests" / "stored" / "released"
SECRET = "secret_0451"


def runs_of(report):
    return {run.model: run for run in report.runs}


def test_its_sentences_become_fields():
    report = Report.load(STORED / "log.sarif")
    runs = runs_of(report)
    assert [run.status for run in report.runs] == [1, 1, 2, 0, 1]
    shape, rejected, _, whole = runs["Mixed"].results
    assert shape.findings[0].symptom == "gives a wrong shape"
    assert shape.findings[0].detail.startswith("output 0 is float32[1, 1, 1, 4, 4]")
    assert rejected.findings[0].quoted_error.startswith("This is an invalid model.")
    assert rejected.findings[0].attribution == "ONNX's checker rejects the translation:"
    assert whole.findings[0].explained_by_nodes
    assert runs["RaisesEagerly"].whole_model.quoted_error == f"ValueError: {SECRET}."
    assert "At fault: onnxscript, or your own translation" in str(report)
    report.save("again.sarif")
    assert Report.load("again.sarif") == report


def test_no_text_of_an_exception_survives_its_redaction():
    assert (STORED / "log.sarif").read_text().count(SECRET) == 2
    shown = command("show", STORED / "log.sarif", "--redact", "-o", "log", "--html", "page").stdout
    for name in ("log", "page"):
        with open(name, encoding="utf-8") as file:
            shown += file.read()
    assert [text for text in (SECRET, "invalid model", "ShapeInference") if text in shown] == []
    assert "the module raises ValueError (text left out)" in shown


def test_a_fresh_check_fits_the_old_baseline_and_settings():
    pooling = runpy.run_path(STORED / "models.py")["Pooling"]()
    fresh = check(pooling, torch.arange(16.0).reshape(1, 1, 4, 4))
    assert fresh.status == 1
    for name in ("log.sarif", "baseline.sarif"):
        [run] = compared(Report.load(STORED / name), fresh, partial=True).runs
        assert [result.change for result in run.results] == ["unchanged", "unchanged"]
    settings = project.read(STORED / "settings.toml")
    assert suppressed(fresh, settings).ok
    old = runs_of(suppressed(Report.load(STORED / "log.sarif"), settings))
    assert [old[name].status for name in ("Pooling", "Cumprod", "Mixed")] == [0, 0, 1]
