"""``opcheck suite``, and the files that it writes for CI."""

import gzip
import re
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from msgspec.structs import replace

from opcheck import Options, Report
from opcheck.batch.jobs.job import Job, failure
from opcheck.batch.suite import read_jobs
from tests import logs
from tests.logs import at, bypass, fail, finding, ok, run, sampled, sweep
from tests.support import PROJECT, command

MODELS = """
import os

def pooling(divisor):
    import torch
    return torch.nn.AvgPool2d(2, divisor_override=divisor), (torch.rand(1, 1, 4, 4),)

def crash():
    os.abort()
"""
SUITE = """
[defaults]
probes = ["example"]

[[models]]
target = "models.py:crash"

[[models]]
target = "models.py:pooling"
arguments = { divisor = 3 }

[[models]]
target = "absent.py:build"
"""
MARKUP = "a|b <img src=x> [link](x) `tick` **bold** & \x07 ]]> @all ```"


def jobs_of(text, **how):
    Path("suite.toml").write_text(text, **how)
    return read_jobs(Path("suite.toml"), Options(seed=7), lambda options, runtimes: [options])


@pytest.mark.slow
def test_a_suite_in_shards_with_broken_models():
    Path("ci").mkdir()
    Path("ci/models.py").write_text(MODELS)
    Path("ci/nightly.toml").write_text(SUITE)
    statuses = [command("suite", "ci/nightly.toml", "--shard", f"{i}/4").returncode for i in "1234"]
    assert statuses == [4, 1, 4, 0]
    assert "pooling" in Path("reports/nightly-2-of-4.summary.md").read_text()
    assert ElementTree.parse("reports/nightly-2-of-4.junit.xml").find("*/*/failure") is not None

    done = command("merge", *Path("reports").glob("*.sarif"), "-o", "all/log.sarif")
    assert done.returncode == 1
    assert len(logs.sarif("all/log.sarif")["runs"]) == 3
    absent, crashed, pooling = Report.load("all/log.sarif").runs
    assert "There is no file" in absent.results[0].message
    assert "its process died" in crashed.results[0].message
    [node] = pooling.nodes
    assert (node.op, node.compared_on) == ("aten.avg_pool2d.default", ("example",))
    assert Path("all", node.findings[0].reproduction, "repro.py").is_file()


def test_a_models_keys_go_over_the_defaults_and_those_over_the_project():
    text = """
    [defaults]
    job-timeout = 5
    timeout = 9
    [[models]]
    target = 'sub\\a.py:first'
    [[models]]
    target = "package.b:build"
    name = "Größe"
    job-timeout = 6
    job-memory-gb = 2
    seed = 1
    """
    first, second = jobs_of(text, encoding="utf-8-sig", newline="\r\n")
    assert (first.name, first.timeout, first.memory_gb) == ("first", 5, None)
    assert first.sources == (str(Path("sub/a.py").absolute()),)
    assert (second.name, second.timeout, second.memory_gb) == ("Größe", 6, 2)
    options = [job.arguments["each_runtime"][0] for job in (first, second)]
    assert [(each["seed"], each["timeout"]) for each in options] == [(7, 9), (1, 9)]


def test_each_runtime_of_a_failed_job_is_reported():
    text = '[[models]]\ntarget = "absent.py:f"\nruntimes = ["onnxruntime", "reference"]'
    Path("suite.toml").write_text(text)
    assert command("suite", "suite.toml").returncode == 4
    runs = Report.load("reports/suite.sarif").runs
    assert [each.runtime for each in runs] == ["onnxruntime", "reference"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "lists no model"),
        ('[[model]]\ntarget = "a.py:f"', "Did you mean 'models'?"),
        ('[[models]]\ntraget = "a.py:f"', "Did you mean 'target'?"),
        ('[[models]]\nname = "a"', "required field `target`"),
        ('[[models]]\ntarget = "a.py"', "names no function"),
        ('[[models]]\ntarget = "a.py:f"\n[[models]]\ntarget = "b.py:f"', "is called 'f' too"),
        ('[[models]]\ntarget = "a.py:f"\njob-timeout = "1h"', "models[0].job-timeout"),
        ('[[models]]\ntarget = "a.py:f"\njob-memory-gb = 0', "> 0"),
        ('[[models]]\ntarget = "a.py:f"\nruntimes = ["ort"]', "Unknown runtime 'ort'"),
        ('[[models]]\ntarget = "a.p', "truncated or not TOML"),
    ],
)
def test_a_bad_suite_is_named_with_its_cause(text, message):
    Path("suite.toml").write_text(text)
    done = command("suite", "suite.toml")
    assert done.returncode == 2
    assert "suite.toml" in done.stderr
    assert message in done.stderr
    assert not Path("reports").exists()


def test_no_output_overwrites_the_baseline_or_another_output():
    log = logs.saved("log.sarif", run(ok()))
    assert "the input" in command("merge", "x", "--baseline", log, "--github", log).stderr
    assert "two outputs" in command("merge", log, "--junit=x", "--markdown=x").stderr
    assert Report.load(log).ok


def test_junit_has_a_case_for_each_model_and_operator():
    died = failure(Job(name="died", function=""), "no memory").runs[0]
    samples = sweep(sampled(ok, "sin[0]"), sampled(fail, "cos[0]"), sampled(bypass, "rand[0]"))
    log = logs.saved("log.sarif", run(ok()), run(fail(), model=MARKUP), died, samples)
    command("merge", log, "--junit", "junit.xml")
    suite = ElementTree.parse("junit.xml").find("testsuite")
    assert {case.get("name"): [child.tag for child in case] for case in suite} == {
        "Model": [],
        MARKUP.replace("\x07", " "): ["failure"],
        "died": ["error"],
        "sin": [],
        "cos": ["failure"],
        "rand": ["skipped"],
    }
    assert [suite.get(key) for key in ("tests", "failures", "errors")] == ["6", "2", "1"]


def test_users_text_stays_text_in_markdown():
    log = logs.saved("log.sarif", run(fail(location=at(MARKUP)), model=MARKUP), run(ok()))
    command("merge", log, "--markdown", "summary.md")
    html = MarkdownIt().enable("table").render(Path("summary.md").read_text())
    assert "opcheck: 1 of 2 ok" in html
    assert "<td><code>a|b &lt;img src=x&gt; [link](x) `tick` **bold**" in html
    assert not re.search("<img|<a |<strong>bold", html)
    assert html.count("<pre>") == 1


def test_code_scanning_gets_active_fails_inside_the_repository():
    Path(".git").mkdir()
    installed = Path(".venv/site-packages/layer.py")
    installed.parent.mkdir(parents=True)
    for name in ("my model.py", "pyproject.toml", installed):
        Path(name).touch()
    own, library = at(path="my model.py"), at(path=installed)
    elsewhere = at(path="/other/checkout/my model.py", line=8)
    runs = [
        run(ok("a"), bypass("b"), fail("c", suppression="known"), fail("d", location=own)),
        run(*(fail(n, location=library, stack=(library, own)) for n in "ef"), model="Library"),
        run(fail(location=elsewhere), model="Moved", root="/other/checkout"),
        sweep(sampled(fail, "sin[0]")),
    ]
    command("merge", logs.saved("log.sarif", *runs), "--github", "github.sarif")
    [scan] = logs.sarif("github.sarif")["runs"]
    places = [result["locations"][0]["physicalLocation"] for result in scan["results"]]
    assert [(p["artifactLocation"]["uri"], p["region"]["startLine"]) for p in places] == [
        *[("my%20model.py", line) for line in (3, 3, 8)],
        ("pyproject.toml", 1),
    ]
    assert "2 nodes" in scan["results"][0]["message"]["text"]
    hashes = {r["partialFingerprints"]["primaryLocationLineHash"] for r in scan["results"]}
    assert len(hashes) == 4


def test_code_scanning_keeps_to_the_limits_and_errors_first():
    warning = fail(findings=[finding(probe="edge")])
    runs = [run(warning, model=f"model {number}") for number in range(30)]
    runs.append(sweep(*(replace(fail(location=None), sample=f"op{n}") for n in range(5000))))
    log = logs.saved("log.sarif", *runs)
    command("diff", log, log, "--github", "github.sarif")
    content = Path("github.sarif").read_bytes()
    assert len(gzip.compress(content)) < 10_000_000
    assert content.count(b'"kind":"fail","level":"error"') == content.count(b'"kind"') == 5000
    assert b"30 more alerts" in content


def test_the_projects_own_suite_names_its_targets():
    jobs = read_jobs(PROJECT / "benchmarks/pretrained.toml", Options(), lambda own, _: [own])
    source = (PROJECT / "benchmarks/pretrained.py").read_text()
    assert len(jobs) == 5
    assert all(f"def {job.arguments['target'].rpartition(':')[2]}(" in source for job in jobs)


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint")
def test_the_nightly_workflow_passes_actionlint():
    workflow = PROJECT / ".github/workflows/nightly.yml"
    done = subprocess.run(["actionlint", workflow], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")


def test_an_unfinished_model_does_not_make_github_reject_the_upload():
    died = failure(Job(name="died", function=""), "no memory").runs[0]
    command("merge", logs.saved("log.sarif", run(fail()), died), "--github", "github.sarif")
    [uploaded] = logs.sarif("github.sarif")["runs"]
    [invocation] = uploaded["invocations"]
    assert invocation["executionSuccessful"]
    assert [note["level"] for note in invocation["toolExecutionNotifications"]] == ["warning"]
    assert len(uploaded["results"]) == 1


@pytest.mark.slow
def test_a_suite_exports_with_torchscript_where_a_target_asks_for_it():
    Path("models.py").write_text(
        "import torch\n"
        "class Scaled(torch.nn.Module):\n"
        "    def forward(self, x):\n"
        "        return x / x.max().item()\n"
        "def traced():\n"
        "    return Scaled().eval(), (torch.rand(8) + 1,), {'dynamo': False}\n"
    )
    Path("suite.toml").write_text('[[models]]\ntarget = "models.py:traced"\n')
    assert command("suite", "suite.toml").returncode == 1
    whole = Report.load("reports/suite.sarif").runs[0].whole_model
    assert whole.location.code == "return x / x.max().item()"
