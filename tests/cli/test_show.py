from pathlib import Path

import pytest
from msgspec.structs import replace

from opcheck import Report
from opcheck.results import rules
from opcheck.results.cures import Cure
from opcheck.results.mending import Change, Mending
from opcheck.results.records import Baseline
from tests import logs
from tests.drawn import MARKUP, decoder, full_of_markup, svg_texts
from tests.support import command, python

SECRET = "secret_0451"


@pytest.fixture
def log():
    run = decoder(1, 2, failing=["mlp_0_1"])
    Report((run,), {"repros/gelu-1/repro.py": b"print('the script')"}).save("log.sarif")
    return "log.sarif"


def test_the_summary_page_and_picture_need_no_torch(log):
    arguments = ("show", log, "--html", "page.html", "--graph", "graph.svg")
    shown = python("-X", "importtime", "-m", "opcheck", *arguments)
    assert shown.returncode == 0
    imported = {line.rpartition("|")[2].strip() for line in shown.stderr.splitlines()}
    assert "jinja2" in imported
    assert "torch" not in imported
    assert "the export is wrong" in shown.stdout
    assert shown.stdout.endswith("Page: page.html\nPicture: graph.svg\n")
    assert "FAIL mlp_0_1" in svg_texts("graph.svg")
    assert "the script" in Path("page.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (("--graph", "graph.gif"), "ends in .svg"),
        (("--html", "."), "it is a folder"),
        (("--html", "same.svg", "--graph", "same.svg"), "two outputs"),
        (("--graph-depth", 2), "--graph PICTURE"),
        (("--graph", "graph.svg", "--graph-depth", -1), "whole number"),
    ],
)
def test_bad_outputs_are_refused_before_the_target_is_loaded(flags, complaint):
    refused = command("check", "missing.py:build", *flags)
    assert refused.returncode == 2
    assert complaint in refused.stderr


def test_the_log_is_never_overwritten_by_its_page(log):
    assert command("show", log, "--html", log).returncode == 2
    assert Report.load(log).status == 1


def test_each_model_of_a_suite_gets_a_picture():
    log = logs.saved("log.sarif", decoder(1, 2, model="a/b"), decoder(2, 2, model="C"))
    command("show", log, "--graph", "all.dot")
    command("show", log, "--graph", "part.dot", "--graph-module", "layers.1")
    assert {path.name for path in Path().glob("*.dot")} == {
        "all.a_b.dot",
        "all.C.dot",
        "part.C.dot",
    }


def test_a_log_without_a_graph_gets_a_picture_that_says_so():
    log = logs.saved("log.sarif", logs.run(logs.model_fail(rule=rules.EXPORT_FAILED)))
    assert command("show", log, "--graph", "graph.svg").returncode == 0
    assert "There is no graph to draw." in svg_texts("graph.svg")


def test_a_log_cannot_pull_other_files_into_the_page():
    Path("private").mkdir()
    Path("private/repro.py").write_text(f"{SECRET} = 1")
    found = logs.finding(reproduction="repros/../private")
    failed = logs.fail(findings=[found], location=logs.at("other", 1, "private/repro.py"))
    command("show", logs.saved("log.sarif", logs.run(failed)), "--html", "page.html")
    assert SECRET not in Path("page.html").read_text("utf-8")


def test_the_users_text_stays_text_in_the_terminal():
    shown = command("show", logs.saved("log.sarif", full_of_markup())).stdout
    assert f"It is rejected on the example inputs ({MARKUP})" in shown
    assert "\x1b" not in shown


def test_redacting_leaves_values_and_source_out_of_every_output(log):
    flags = ("-o", "out/log.sarif", "--html", "out/page.html", "--graph", "out/graph.dot")

    def written(*more):
        shown = command("show", log, *flags, *more).stdout
        return shown + "".join(path.read_text("utf-8") for path in Path("out").rglob("*.*"))

    private = ("1.2659159", "1.2345001", "0.0314", "0.7071", "0.125", "y = gelu(x)", "the script")
    redacted = written("--redact")
    assert [text for text in (*private, "repros/") if text in redacted] == []
    assert "3 of 16 elements of output 0 differ, by up to 0.1." in redacted
    assert Report.load("out/log.sarif").status == 1
    whole = written()
    assert [text for text in private if text not in whole] == []


def test_redacting_drops_the_texts_of_errors_and_keeps_the_verdicts():
    place = logs.at(SECRET)
    rejected = logs.finding(
        rules.RUNTIME_ERROR,
        symptom="is rejected by the runtime",
        quoted_error=f"index {SECRET} is out of range",
        attribution="ONNX's checker rejects the translation:",
        attribution_error=SECRET,
        cures=(Cure(change="a=1", line=place, new_code=SECRET),),
        suspect_locations=(place,),
        reproduction_note=f"No reproduction was written: {SECRET}.",
    )
    raised = logs.finding(
        rules.EXPORT_FAILED, symptom="cannot be exported", quoted_error=f"KeyError: {SECRET}"
    )
    shape = logs.finding(
        rules.WRONG_SHAPE, symptom="gives a wrong shape", detail="output 0 is float32[2]"
    )
    failed = logs.fail(findings=[rejected, raised, shape], location=place, stack=(place,))
    bypassed = logs.bypass("pick", rule=rules.NO_VALID_INPUTS, quoted_error=SECRET, location=place)
    passed = logs.ok("sin", detail="The module raises", quoted_error=SECRET)
    mending = Mending(changes=(Change(op="a", done="b", location=place, snippet=SECRET),))
    run = logs.run(
        failed,
        bypassed,
        passed,
        mending=mending,
        errors=(f"while checking aten.add: OSError: {SECRET}",),
    )
    report = Report((replace(run, baseline=Baseline(fixed=(failed,)), input_error=SECRET),))

    redacted = report.redacted()
    assert SECRET not in repr(redacted.runs)
    assert "cannot be exported: KeyError (text left out)" in redacted.results[0].message
    assert "output 0 is float32[2]" in redacted.results[0].message
    assert redacted.runs[0].errors == ("while checking aten.add: OSError (text left out)",)
    assert [r.verdict for r in redacted.results] == ["fail", "bypass", "pass"]
    assert redacted.redacted() == redacted
    assert SECRET in repr(report.runs)
