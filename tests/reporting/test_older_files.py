"""A log, a baseline and settings of each earlier release keep working."""

import json
import runpy
from pathlib import Path

import pytest
import torch

from opcheck import Report
from opcheck.baselines.diff import compared
from opcheck.baselines.known_failures import suppressed
from opcheck.config import project
from tests.support import PROJECT, check, command

STORED = PROJECT / "tests" / "stored" / "released"
STRUCTURED = STORED.with_name("structured")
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


@pytest.mark.parametrize("name", ["log.sarif", "baseline.sarif"])
def test_runs_of_the_second_release_keep_their_status_also_when_saved_again(name):
    report = Report.load(STRUCTURED / name)
    # Today, forgotten state and a model that was not compared would not get 0.
    statuses = dict.fromkeys(["Counter", "Noisy", "int8", "fixed", "grafted"], 0)
    statuses |= {"Pooling": 1, "wrong": 1}
    assert {run.model: run.status for run in report.runs} == statuses
    report.save("again.sarif")
    assert Report.load("again.sarif") == report


def test_what_compare_and_fix_logged_in_the_second_release_opens_whole():
    report = Report.load(STRUCTURED / "log.sarif")
    runs = runs_of(report)
    assert [layer.module for layer in runs["int8"].precision.layers] == ["first", "last"]
    assert runs["fixed"].mending.written and "mul" in runs["fixed"].mending.changes[0].snippet
    assert runs["grafted"].mending.changes[0].nodes == ("/Relu",)
    assert runs["wrong"].nodes[1].mismatch.count == 54
    known = runs_of(suppressed(report, project.read(STRUCTURED / "settings.toml")))
    assert known["wrong"].status == 0 and known["Counter"].whole_model.suppression
    assert compared(Report.load(STRUCTURED / "baseline.sarif"), report).ok


def test_keys_and_rules_of_a_later_release_are_ignored_by_every_command():
    Report.load(STRUCTURED / "log.sarif").save("now.sarif")
    text = Path("now.sarif").read_text()
    for known in ("OPC1001", "OPC2001", "OPC3001", "OPC0001"):
        text = text.replace(known, f"{known[:4]}999")
    log = json.loads(text, object_hook=with_a_new_key)
    Path("later.sarif").write_text(json.dumps(log))

    statuses = [[run.status for run in Report.load(f"{n}.sarif").runs] for n in ("now", "later")]
    assert statuses[0] == statuses[1]
    shown = command("show", "later.sarif", "--redact", "-o", "out.sarif", "--html", "page.html")
    assert shown.returncode == 0 and "OPC1999" in shown.stdout
    files = ["--junit", "j", "--markdown", "m", "--github", "g", "--save-baseline", "b"]
    assert command("diff", "later.sarif", "later.sarif", *files).returncode == 0


def with_a_new_key(part):
    is_record = part.keys() & {"formatVersion", "verdict", "ruleId", "snrDb", "written", "dtype"}
    return {**part, "novelty": [1]} if is_record else part
