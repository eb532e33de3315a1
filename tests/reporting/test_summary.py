"""What the terminal, Markdown and an editor say of each kind of fact."""

from pathlib import Path

import pytest

from opcheck import Report
from opcheck.baselines.diff import compared
from opcheck.results import messages, rules
from opcheck.results.cures import Cure, SizePattern
from opcheck.results.stages import STAGES
from tests import logs
from tests.drawn import mended, quantized
from tests.logs import fail, finding, model_fail, model_ok, ok, run
from tests.support import PROJECT, command

EXPLAINED = model_fail("gelu", explained_by_nodes=True)


def said(*results, **fields):
    return str(Report((run(*results, **fields),)))


def written(*runs, attachments=()):
    report = Report(runs, dict(attachments))
    report.save("out/log.sarif")
    assert Report.load("out/log.sarif") == report
    return [result for each in logs.sarif("out/log.sarif")["runs"] for result in each["results"]]


@pytest.mark.parametrize(
    ("fields", "party", "advice"),
    [
        ({"party": "onnxscript"}, "onnxscript.", "give the op a right translation"),
        (
            {"party": "translation", "translation": "mine"},
            "your translation `mine` in",
            "Mend that",
        ),
        ({"stage": "runtime"}, "ONNX Runtime.", "Try another dtype, provider"),
        ({"stage": "decomposition"}, "PyTorch.", "with other ops"),
        ({"stage": "file", "advice": "Skip the fusion."}, "a tool that wrote", "Skip the fusion."),
    ],
)
def test_a_fail_names_its_party_its_module_and_what_to_do(fields, party, advice):
    text = said(fail(findings=[finding(**fields)], module="encoder.act", onnx_nodes=("Gelu_7",)))
    for part in (f"At fault: {party}", advice, "Module: encoder.act", "ONNX nodes: Gelu_7"):
        assert part in text
    assert ("right translation" in text) == (fields.get("party") == "onnxscript")


def test_a_whole_model_that_nodes_explain_is_one_line_and_no_second_regression():
    report = compared(Report((run(ok(), model_ok()),)), Report((run(fail(), EXPLAINED),)))
    assert str(report).count("FAIL") == 1
    assert "Because of the nodes above, the whole model gives wrong values" in str(report)
    assert "1 regression." in str(report)
    # With the node's fail an old one, the model's is the news.
    report = compared(Report((run(fail(), model_ok()),)), Report((run(fail(), EXPLAINED),)))
    assert "NEW FAIL whole model" in str(report)


def test_a_second_fault_of_the_model_is_told_in_full():
    second = finding(rules.MODEL_MISMATCH, stage="optimizer", workaround="optimize=False")
    model = messages.failed([*EXPLAINED.findings, second], "model")
    assert "Checked to be right with optimize=False." in said(fail(), model)


def test_an_export_that_raises_gives_meaning_and_advice_before_torchs_text():
    texts = {"detail": "it branches on data", "advice": "Use cond.", "quoted_error": "Eq(u0, 1)"}
    raised = model_fail(rule=rules.EXPORT_FAILED, cures=(Cure(change="strict=True"),), **texts)
    for text in (said(raised), raised.message):
        places = [text.index(part) for part in (*texts.values(), "with strict=True")]
        assert places[0] < places[1] < places[3] < places[2]


def test_sizes_caveats_devices_and_the_command_to_try():
    sizes = SizePattern(dimension="w", condition="when w is even", passing=(2, 4), failing=(3,))
    results = (ok(ran_on="CPU"), model_fail(sizes=sizes))
    text = said(*results, caveats=("Capture was not checked.",), fix_command="opcheck fix m.py:f")
    assert "It works only when w is even. Right at w = 2, 4. Wrong at w = 3." in text
    assert "Note: Capture was not checked." in text
    assert "1 node ran on CPU, not on the device that was asked for" in text
    assert text.endswith("To mend it, try: opcheck fix m.py:f")


def test_precision_and_mending_reach_the_markdown_and_the_log():
    written(quantized(), mended())
    command("merge", "out/log.sarif", "--markdown", "summary.md")
    text = " ".join(Path("summary.md").read_text().split())
    for part in (
        "logits 11.2 dB; its worst channel, [:, 4]: 2.0 dB",
        "layers.0.mlp 13.8 dB model.py:3",
        "nodes_to_exclude=['MatMul_0', 'MatMul_1', 'MatMul_2']",
        "File: int8.onnx",
        "MENDED aten.gelu.default (1 node: mlp_0_1)",
        "That is 2 ONNX nodes more. Module: layers.0.mlp The same without opcheck: table = {}",
        "mended, and no fault is left.",
        "Wrote fixed.onnx. One run takes 1.3 ms, against 1.2 ms before.",
    ):
        assert part in text


def test_an_editor_shows_only_active_fails_as_errors_and_says_whose_they_are():
    old = Report((run(fail("cos", "aten.cos")), run(model="Other")))
    new = run(ok("cos", "aten.cos"), fail(), fail("sin", "aten.sin", suppression="ours"))
    _, fresh, known, fixed, _ = written(
        *compared(old, Report((new, run(ok(), model="Other")))).runs
    )
    assert [each["level"] for each in (fresh, known, fixed)] == ["error", "note", "note"]
    first_line, *more = fresh["message"]["text"].splitlines()
    assert first_line.startswith("Fail (new, Model on onnxruntime): aten.gelu.default")
    assert more
    assert fixed["message"]["text"].startswith("Fail (fixed, ")
    assert "uri" not in logs.sarif("out/log.sarif")["runs"][0]["originalUriBaseIds"]["SRCROOT"]


def test_an_editor_gets_code_in_stacks_a_link_a_quick_fix_and_narrow_details():
    Path("model.py").write_text("def forward(x):\n    pass\n    y = gelu(x)\n")
    cure = Cure(change="exact gelu", line=logs.at(), new_code="y = exact(x)")
    stale = Cure(change="other", line=logs.at("y = gone(x)"), new_code="y = x")
    found = finding(reproduction="repros/a", cures=(cure, stale), quoted_error="long " * 80)
    failed = fail(findings=[found], stack=(logs.at(),))
    [result] = written(run(failed), attachments={"repros/a/repro.py": b""})

    assert result["stacks"][0]["frames"][0]["location"]["message"]["text"] == "y = gelu(x)"
    [related] = result["relatedLocations"]
    assert Path(related["physicalLocation"]["artifactLocation"]["uri"]).is_file()
    assert result["message"]["text"].endswith(f"repro.py]({related['id']})")
    [fix] = result["fixes"]
    assert fix["artifactChanges"][0]["replacements"] == [
        {
            "deletedRegion": {"startLine": 3, "startColumn": 5, "endColumn": 16},
            "insertedContent": {"text": "y = exact(x)"},
        }
    ]
    assert len(result["properties"]["details"]["findings"][0]["quotedError"]) < 80


def test_every_stage_is_in_the_manual():
    manual = (PROJECT / "docs" / "reading-a-report.md").read_text(encoding="utf-8")
    assert [stage for stage in STAGES if f"| `{stage}` |" not in manual] == []


def test_two_patterns_of_sizes_share_one_headline():
    patterns = [SizePattern(dimension=name, condition=f"when {name} is even") for name in "hw"]
    findings = [finding(rules.MODEL_MISMATCH, sizes=sizes) for sizes in patterns]
    text = messages.failed(findings, "model").message
    assert "h is even" in text and "w is even" in text and "It also" not in text
