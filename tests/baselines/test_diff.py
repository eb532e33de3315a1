"""Comparing logs: what counts as new, fixed, unchanged and lost."""

import json
import os
import re
from pathlib import Path

import pytest
import torch
from onnxscript import opset20 as op

from opcheck import Report
from opcheck.baselines.compact import encode_baseline
from opcheck.baselines.diff import compared
from opcheck.batch.jobs.job import Job, failure
from opcheck.results import rules
from tests import logs
from tests.logs import at, bypass, fail, finding, model_fail, model_ok, ok, run, sampled, sweep
from tests.support import WRONG_GELU, Mlp, aten, check, command, python, randn


@pytest.fixture(params=["full", "compact"])
def changes(request):
    """Status and changes, against the baseline as an ordinary log and as a compact one."""

    def compare(old, new, **settings):
        baseline = Report((old,))
        baseline.save("old.sarif")
        if request.param == "compact":
            Path("old.sarif").write_bytes(encode_baseline(baseline))
        report = compared(Report.load("old.sarif"), Report((new,)), **settings)
        marked = [r for each in report.runs for r in (*each.results, *each.baseline.fixed)]
        news = [(r.change, r.node or r.sample or r.scope) for r in marked]
        return report.status, sorted(n for n in news if n[0] not in ("", "unchanged"))

    return compare


@pytest.mark.slow
def test_a_planted_fault_is_all_that_the_diff_shows():
    check(Mlp(), randn(2, 8)).save("good.sarif")
    check(Mlp(), randn(2, 8), table=WRONG_GELU).save("bad.sarif")

    worse = command("diff", "good.sarif", "bad.sarif", "-o", "diff.sarif")
    assert worse.returncode == 1
    assert "NEW FAIL aten.gelu.default (2 nodes: gelu, gelu_1)" in worse.stdout
    results = logs.sarif("diff.sarif")["runs"][0]["results"]
    states = {r["properties"].get("node"): r["baselineState"] for r in results}
    new = {node for node, state in states.items() if state != "unchanged"}
    assert new - {None} == {"gelu", "gelu_1"}

    better = command("diff", "bad.sarif", "good.sarif", "-o", "diff.sarif")
    assert better.returncode == 0
    assert "FIXED aten.gelu.default (2 nodes" in better.stdout
    absent = [r for r in logs.sarif("diff.sarif")["runs"][0]["results"] if r["kind"] == "fail"]
    assert {r["baselineState"] for r in absent} == {"absent"}
    [loaded] = Report.load("diff.sarif").runs
    assert len(loaded.baseline.fixed) == len(absent)
    assert {result.verdict for result in loaded.results} == {"pass"}


POOLING = """
import torch
{above}
class Pool(torch.nn.Module):
    def forward(self, x):
        {first}
        return torch.nn.functional.avg_pool2d(x * {scale}, 2, divisor_override=3)

def build():
    return Pool().eval(), (torch.rand(1, 1, 4, 4) * {size},)
"""


@pytest.mark.slow
def test_another_folder_moved_lines_and_other_error_sizes_change_nothing(tmp_path, monkeypatch):
    layouts = {
        "here": {"above": "", "first": "pass", "scale": 2, "size": 1},
        "else where": {"above": "\n" * 9, "first": "x = x * 1.5", "scale": 2, "size": 50},
    }
    for folder, layout in layouts.items():
        (tmp_path / folder).mkdir()
        monkeypatch.chdir(tmp_path / folder)
        Path("pool.py").write_text(POOLING.format(**layout))
        baseline = [] if folder == "here" else ["--baseline", tmp_path / "here/log.sarif"]
        done = command("check", "pool.py:build", "-o", "log.sarif", "--no-reproductions", *baseline)
    assert done.returncode == 0
    assert "0 new, 0 lost, 0 fixed, 1 unchanged" in done.stdout
    old, new = (
        [
            result["partialFingerprints"]
            for result in logs.sarif(tmp_path / folder / "log.sarif")["runs"][0]["results"]
            if result["kind"] == "fail"
        ]
        for folder in layouts
    )
    assert old == new


@pytest.mark.slow
def test_noise_that_can_no_longer_be_shared_is_lost_coverage(changes):
    def mirrored(self, pin_memory: bool = False):
        return op.Neg(op.RandomNormalLike(self))

    old = check(torch.randn_like, randn(2, 8)).runs[0]
    new = check(torch.randn_like, randn(2, 8), table={aten.randn_like.default: mirrored}).runs[0]

    assert changes(old, new) == (1, [("lost", "model"), ("lost", "randn_like")])


OTHER_LINE = at("z = gelu(y)", 4)
MISSING = [finding(rules.MISSING_KERNEL)]
AT_OTHER_SIZES = finding(probe="shapes")
ADD = ok("add", "aten.add.Tensor")
JOB_FAILED = failure(Job(name="Model", function=""), "it died").runs[0]

CASES = {
    "renumbered": ([fail("gelu")], [fail("gelu_7", location=at(line=90))], 0, []),
    "line edited": ([fail()], [fail(location=at("out = gelu(x)  # new name"))], 0, []),
    "module renamed": ([fail(module="a")], [fail(module="b")], 0, []),
    "other input sizes": ([fail(inputs=("f[2]",))], [fail(inputs=("f[4]",))], 0, []),
    "further node on the same line": ([fail()], [fail(), fail("gelu_1")], 1, [("new", "gelu_1")]),
    "further node in front": (
        [fail("gelu")],
        [fail("gelu", location=OTHER_LINE), fail("gelu_1")],
        1,
        [("new", "gelu")],
    ),
    "one line mended and another broken": (
        [fail("gelu"), ok("gelu_1", location=OTHER_LINE)],
        [ok("gelu", location=at()), fail("gelu_1", location=OTHER_LINE)],
        1,
        [("fixed", "gelu"), ("new", "gelu_1")],
    ),
    "another fault is no fix": ([fail()], [fail(findings=MISSING)], 1, [("new", "gelu")]),
    "warning turns error": (
        [fail(findings=[finding(probe="edge")])],
        [fail()],
        1,
        [("new", "gelu")],
    ),
    "spreads to ordinary inputs": (
        [fail(findings=[AT_OTHER_SIZES])],
        [fail(findings=[finding(), AT_OTHER_SIZES])],
        1,
        [("new", "gelu")],
    ),
    "further probes": ([fail()], [fail(findings=[finding(), finding(probe="edge")])], 0, []),
    "new warning": ([ok()], [fail(findings=[finding(probe="edge")])], 0, [("new", "gelu")]),
    "model fails in another stage": (
        [ADD, model_fail()],
        [ADD, model_fail(stage="optimizer")],
        1,
        [("new", "model")],
    ),
    "pass to bypass": ([ADD, ok()], [ADD, bypass()], 1, [("lost", "gelu")]),
    "fail to bypass is no fix": ([ADD, fail()], [ADD, bypass()], 1, [("lost", "gelu")]),
    "one of two bypassed": ([ok(), bypass("b")], [bypass("b"), bypass("c")], 1, [("lost", "c")]),
    "old bypass": ([ADD, bypass()], [ADD, bypass("gelu_2")], 0, []),
    "added bypass": ([ADD], [ADD, bypass()], 0, [("new", "gelu")]),
    "removed layer": ([ADD, ok()], [ADD], 0, []),
}


@pytest.mark.parametrize("case", CASES)
def test_changes_of_a_model(changes, case):
    old, new, status, news = CASES[case]
    assert changes(run(*old), run(*new)) == (status, news)


def test_a_job_that_failed_loses_coverage_and_fixes_nothing(changes):
    assert changes(run(fail(), model_ok()), JOB_FAILED) == (1, [("lost", "model")])
    assert changes(run(fail()), JOB_FAILED) == (1, [("lost", "model")])
    assert changes(JOB_FAILED, JOB_FAILED) == (4, [])


def test_an_export_that_now_raises_fixes_no_node_that_it_did_not_reach(changes):
    new = run(ADD, model_fail(stage="capture", rule=rules.EXPORT_FAILED))
    assert changes(run(ADD, fail(), model_fail("gelu")), new) == (1, [("new", "model")])


def test_edge_warnings_are_not_fixed_by_leaving_the_probe_out(changes):
    old = run(fail(findings=[finding(probe="edge")]))
    assert changes(old, run(ok(), options={"probes": ["example"]})) == (0, [])


def test_changes_of_a_sweep(changes):
    old = sweep(
        *(sampled(make, f"gelu[{index}]") for index, make in enumerate([fail, ok, ok, fail])),
        sampled(ok, "sin[0]", "aten.sin.default"),
    )
    new = sweep(*(sampled(m, f"gelu[{i}]") for i, m in enumerate([ok, fail, bypass, fail])))
    news = [("fixed", "gelu[0]/node"), ("lost", "gelu[2]/node"), ("lost", "sin")]
    assert changes(old, new) == (1, [*news, ("new", "gelu[1]/node")])
    assert ("lost", "sin") not in changes(old, new, partial=True)[1]


def test_another_torch_may_renumber_the_samples(changes):
    old = sweep(sampled(fail, "gelu[0]"), versions={"torch": "1"})
    new = sweep(sampled(ok, "gelu[0]"), sampled(fail, "gelu[1]"), versions={"torch": "2"})
    assert changes(old, new) == (0, [])


def test_vanished_models_and_changed_versions():
    logs.saved("old.sarif", run(ok(), versions={"onnx": "1.0"}), run(ok(), model="Gone"))
    logs.saved("new.sarif", run(ok(), versions={"onnx": "2.0"}))
    done = command("diff", "old.sarif", "new.sarif", "-o", "diff.sarif")
    assert done.returncode == 1
    assert "Gone on onnxruntime: coverage was lost." in done.stdout
    assert "Version changed: onnx 1.0 -> 2.0" in done.stdout
    assert len(logs.sarif("diff.sarif")["runs"]) == 2
    # As the next baseline, that log no longer holds the model.
    assert command("diff", "diff.sarif", "new.sarif").returncode == 0


@pytest.mark.slow
def test_a_check_of_one_model_misses_only_its_own_name():
    old = Report((run(ok()), run(ok(), model="Other")))
    assert compared(old, Report((run(ok()),)), partial=True).ok
    assert compared(old, Report((run(ok(), model="Renamed"),)), partial=True).status == 1


def test_a_compact_baseline_is_small_and_has_no_paths(tmp_path):
    passes = [ok(f"add_{n}", "aten.add.Tensor", module=f"layers.{n}") for n in range(2000)]
    installed = fail(
        location=at(path="/opt/env/site-packages/net/layer.py"),
        findings=[finding(symptom="is rejected", quoted_error=f"no file {tmp_path}/x")],
    )
    logs.saved("full.sarif", run(*passes, fail("gelu_1"), installed))
    command("merge", "full.sarif", "--save-baseline", "small.sarif")
    text = Path("small.sarif").read_text()
    assert len(text) < 3000
    assert str(tmp_path) not in text
    assert re.findall('"uri":"(.*?)"', text) == ["model.py", "net/layer.py"]
    assert len(logs.sarif("small.sarif")["runs"][0]["results"]) == 2
    assert "2,002 nodes: 2,000 pass" in command("show", "small.sarif").stdout
    assert "0 fixed, 1 unchanged" in command("diff", "small.sarif", "full.sarif").stdout


def edited(edit):
    def damage(text):
        log = json.loads(text)
        edit(log["runs"][0])
        return json.dumps(log)

    return damage


DAMAGE = {
    "truncated or not JSON": lambda text: text[: len(text) // 2],
    "not a SARIF log": lambda text: "[]",
    "written by CodeQL": edited(lambda run: run["tool"]["driver"].update(name="CodeQL")),
    "newer": edited(lambda run: run["properties"].update(formatVersion=99)),
    "key 'results' is missing": edited(lambda run: run.pop("results")),
    "Expected `str`, got `int`": edited(lambda run: run["properties"].update(model=3)),
    "min_coverage": edited(lambda run: run["properties"].update(options={"min_coverage": "x"})),
    "not a number": edited(lambda run: run["properties"].update(formatVersion="1")),
    "code scanning": edited(lambda run: run.pop("properties")),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_bad_log_is_named_with_its_cause(cause):
    good = logs.saved("good.sarif", run(ok()))
    Path("bad.sarif").write_text(DAMAGE[cause](Path(good).read_text()))
    for arguments in (["diff", "bad.sarif", good], ["merge", good, "bad.sarif"]):
        done = command(*arguments)
        assert done.returncode == 2
        assert "bad.sarif" in done.stderr
        assert cause in done.stderr


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_logs_as_windows_saves_them(encoding):
    log = logs.saved("log.sarif", run(fail(), model="Größe"))
    text = json.dumps(json.loads(Path(log).read_bytes()), indent=2, ensure_ascii=False)
    Path("windows.sarif").write_text(text, encoding=encoding, newline="\r\n")
    assert Report.load("windows.sarif") == Report.load(log)


def test_a_terminal_that_lacks_a_character_still_gets_the_summary():
    log = logs.saved("log.sarif", run(ok(), model="模型"))
    done = python(
        "-m", "opcheck", "diff", log, log, env=os.environ | {"PYTHONIOENCODING": "cp1252"}
    )
    assert done.returncode == 0
    assert "\\u6a21\\u578b on onnxruntime: no regression." in done.stdout


def test_diff_and_the_plugin_need_no_torch():
    logs.saved("log.sarif", run(fail()))
    extras = ["--junit=j.xml", "--markdown=m.md", "--github=g.sarif", "--save-baseline=b.sarif"]
    blocked = "import sys; sys.modules['torch'] = None; import opcheck.pytest_plugin"
    script = f"{blocked}; from opcheck.cli import main; main()"
    done = python("-c", script, "diff", "log.sarif", "log.sarif", *extras)
    assert (done.returncode, done.stderr) == (0, "")
