"""``[tool.opcheck]``: options, known failures and stale entries."""

from pathlib import Path

import pytest

import opcheck
from opcheck import Report
from opcheck.baselines.known_failures import suppressed
from opcheck.config import project
from opcheck.results import messages, rules
from tests import logs
from tests.logs import fail, finding, model_fail, ok, run, sampled, sweep
from tests.support import PROJECT, WRONG_GELU, Mlp, check, command, fails, randn

KNOWN = '[[tool.opcheck.known-failures]]\nreason = "fixed upstream"\n'


def settle(text, **how):
    Path("pyproject.toml").write_text(text, **how)
    return project.nearest()


def reasons(settings, *results):
    return [r.suppression for r in suppressed(Report((run(*results),)), settings).results]


def test_a_known_failure_is_a_suppression_and_does_not_count():
    settle(f'{KNOWN}op = "aten.avg_pool2d"\n{KNOWN}op = "aten.sin"')
    target = f"{PROJECT}/examples/pooling.py:build"
    done = command("check", target, "-o", "log.sarif", "--no-reproductions")
    assert done.returncode == 0
    assert "KNOWN aten.avg_pool2d.default" in done.stdout
    assert "matched nothing: known failure (op aten.sin): fixed upstream" in done.stdout
    for result in logs.sarif("log.sarif")["runs"][0]["results"]:
        known = [{"kind": "external", "justification": "fixed upstream"}]
        assert result["suppressions"] == (known if result["kind"] == "fail" else [])
    assert Report.load("log.sarif").ok


def test_a_tolerance_holds_for_its_module_alone():
    loose = "{ rtol = 0.1, atol = 0.1 }"
    settle(f'[tool.opcheck.module-tolerances]\n"layers.0" = {loose}\ntypo = {loose}')
    report = check(Mlp(), randn(2, 8), table=WRONG_GELU)
    assert len(fails(report)) == 2
    assert report.runs[0].stale_entries == ("tolerance for the module typo",)

    settle(f'[tool.opcheck.op-tolerances]\n"aten.gelu" = {loose}')
    assert not fails(check(Mlp(), randn(2, 8), table=WRONG_GELU))


def test_a_callers_own_options_win():
    settings = settle("[tool.opcheck]\nseed = 5\nop-tolerances.a = { rtol = 1, atol = 2 }")
    assert settings.options().seed == 5
    own = settings.options(opcheck.Options(seed=1))
    assert (own.seed, own.op_tolerances) == (1, {"a": (1, 2)})


@pytest.mark.parametrize(
    ("keys", "is_known"),
    [
        ('op = "aten.g*"\nmodule = "encoder"', True),
        ('op = "aten.gelu"\nmodule = "decoder"', False),
        ('rule = "wrong-values"\nmodel = "Mod*"', True),
        ('rule = "OPC1002"', False),
        ('op = "aten.gelu"\nruntime = "openvino"', False),
        ('op = "aten.gelu"\nprobe = "edge"', False),
        ('stage = "optimizer"', False),
        ('scope = "model"', False),
    ],
)
def test_every_key_of_an_entry_must_match(keys, is_known):
    assert reasons(settle(KNOWN + keys), fail(module="encoder.3")) == ["fixed upstream" * is_known]


def test_the_models_fail_is_known_only_if_known_nodes_explain_it():
    settings = settle(f'{KNOWN}op = "aten.gelu"')
    other = fail("sin", "aten.sin.default")
    assert reasons(settings, fail(), model_fail("gelu"))[-1]
    assert not reasons(settings, fail(), other, model_fail("gelu", "sin"))[-1]
    assert not reasons(settings, fail(), model_fail("gelu", stage="optimizer"))[-1]
    assert not reasons(settings, fail(), model_fail())[-1]
    untranslatable = fail(findings=[finding(rules.UNTRANSLATABLE)])
    assert reasons(settings, untranslatable, model_fail(rule=rules.EXPORT_FAILED))[-1]


def test_a_known_failure_hides_no_other_fault_of_the_same_result():
    settings = settle(f'{KNOWN}op = "aten.gelu"\nstage = "translation"\nprobe = "example"')
    again, other = finding(probe="shapes"), finding(probe="shapes", stage="runtime")
    assert reasons(settings, fail(findings=[finding(), again])) == ["fixed upstream"]
    assert reasons(settings, fail(findings=[finding(), other])) == [""]
    warned = fail(findings=[finding(), finding(probe="edge")])
    assert reasons(settings, warned) == ["fixed upstream"]
    assert not suppressed(Report((run(warned, options={"fail_on": "warning"}),)), settings).ok

    optimizer = model_fail(stage="optimizer").findings
    model = messages.failed([*model_fail("gelu").findings, *optimizer], "model")
    assert reasons(settings, fail(), model) == ["fixed upstream", ""]
    both = settle(f'{KNOWN}op = "aten.gelu"\n{KNOWN}stage = "optimizer"')
    assert reasons(both, fail(), model) == ["fixed upstream"] * 2


def test_samples_are_named_with_or_without_their_index():
    report = Report((sweep(sampled(fail, "gelu[0]"), sampled(fail, "gelu[1]")),))
    for sample, count in (("gelu[1]", 1), ("gelu", 2)):
        marked = suppressed(report, settle(f'{KNOWN}sample = "{sample}"'))
        assert sum(bool(result.suppression) for result in marked.results) == count


def test_an_entry_is_stale_only_where_it_could_have_matched():
    settle(f'{KNOWN}model = "Other"\n{KNOWN}sample = "sin"')
    log = logs.saved("log.sarif", run(ok()))
    assert "Stale" not in command("diff", log, log).stdout
    assert command("merge", log).stdout.count("Stale") == 1
    broken = logs.saved("broken.sarif", run(model="Other", errors=("disk full",)))
    assert "Stale" not in command("merge", log, broken).stdout


def test_settings_are_found_from_a_subfolder_and_as_windows_saves_them(monkeypatch):
    settings = settle(f'{KNOWN}model = "Größe"\n', encoding="utf-8-sig", newline="\r\n")
    Path("deep").mkdir()
    monkeypatch.chdir("deep")
    assert project.nearest() == settings
    assert settings.known_failures[0].model == "Größe"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[tool.opcheck]\nknown_failures = []", "Did you mean 'known-failures'?"),
        (f'{KNOWN}modul = "a"', "entry 1: Unknown key 'modul'. Did you mean 'module'?"),
        ('[[tool.opcheck.known-failures]]\nop = "a"', "required field `reason`"),
        ('[[tool.opcheck.known-failures]]\nop = "a"\nreason = " "', "The reason is empty"),
        (KNOWN, "would hide every failure"),
        (f'{KNOWN}rule = "wrong-value"', "Did you mean 'wrong-values'?"),
        ('[tool.opcheck]\nseed = "1"', "Expected `int`, got `str` - at `seed`"),
        ('[tool.opcheck]\nprobes = ["edges"]', "Did you mean 'edge'?"),
        ("[tool.opcheck]\nrtol = 0.1", "both rtol and atol"),
        ("[tool.opcheck.op-tolerances]\naten.gelu = { rtol = 1, atol = 1 }", "needs quotes"),
        ("[tool.opcheck.op-tolerances]\ngelu = { rtol = -1, atol = 1 }", "0 or more"),
        ("[tool]\nopcheck = 3", "Expected `table`"),
        ('[tool.opcheck]\nprobes = ["exa', "truncated or not TOML"),
    ],
)
def test_a_mistake_is_named_before_any_work(text, message):
    Path("pyproject.toml").write_text(text)
    done = command("check", "absent.py:build")
    assert done.returncode == 2
    assert "pyproject.toml" in done.stderr
    assert message in done.stderr


def test_a_named_settings_file_must_hold_settings():
    Path("ci.toml").write_text("[tool.opchek]")
    assert "no [tool.opcheck]" in command("merge", "x", "--settings", "ci.toml").stderr
    Path("ci.toml").write_text("[tool.opcheck]", encoding="utf-16")
    assert "not UTF-8" in command("merge", "x", "--settings", "ci.toml").stderr
