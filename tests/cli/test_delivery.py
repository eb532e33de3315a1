"""No output overwrites an input or another output, and printing changes nothing."""

import io
import os
from pathlib import Path

import numpy as np
import onnx
import pytest

from opcheck import InputError, Report
from opcheck.reporting import terminal
from opcheck.reporting.progress_bar import progress_bar
from opcheck.support import debug
from opcheck.support.clashes import require_apart
from tests import logs
from tests.logs import fail, ok, run
from tests.support import command, python


@pytest.fixture
def files():
    for name in ("m.py", "sets.py", "script", "model.onnx", "saved.pt2"):
        Path(name).write_text("raise SystemExit('the work began')")
    Path("suite.toml").write_text('[[models]]\ntarget = "./script:build"')
    Path("pyproject.toml").write_text("[tool.opcheck]")
    logs.saved("old", run(ok()))
    logs.saved("new", run(fail()))
    Path("soft").symlink_to("m.py")
    Path("here").symlink_to(".")
    os.link("m.py", "hard")


def contents():
    return {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}


@pytest.mark.parametrize(
    "arguments",
    [
        "check m.py:build -o m.py",
        "check m:build --html m.py",
        "check m.py:build -o soft",
        "check m.py:build -o hard",
        "check m.py:build -o model.onnx",
        "check m.py:build --inputs sets.py:sets --junit sets.py",
        "check m.py:build --markdown pyproject.toml",
        "check m.py:build --html r --markdown here/r",
        "check m.py:build --html r --markdown r/inside",
        "check m.py:build -o r.sarif --debug --html r.debug.log",
        "check m.py:build --baseline old --github old",
        "compile saved.pt2 -o saved.pt2",
        "run -o script script",
        "suite suite.toml -o suite.toml",
        "suite suite.toml --html script",
        "diff old new --html old",
        "diff old new -o old",
        "diff old new -o new",
        "merge old new --save-baseline new",
        "show new --redact -o new",
    ],
)
def test_a_clash_is_refused_before_any_work(files, arguments):
    before = contents()
    refused = command(*arguments.split())
    assert refused.returncode == 2
    assert "Cannot write" in refused.stderr
    assert contents() == before
    assert not Path("reports").exists()


def test_a_baseline_may_be_renewed_and_a_device_shared(files):
    assert command("diff", "old", "new", "--save-baseline", "old").returncode == 1
    assert Report.load("old").status == 1
    assert command("merge", "new", "--baseline", "old", "-o", "old").returncode == 0
    assert command("merge", "new", "-o", os.devnull, "--junit", os.devnull).returncode == 1


def test_an_onnx_file_counts_with_its_external_data():
    weight = onnx.numpy_helper.from_array(np.ones(1000, np.float32), "weight")
    model = onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [], [weight]))
    Path("in").mkdir()
    onnx.save(model, "in/a.onnx", save_as_external_data=True, location="b.onnx.data")
    with pytest.raises(InputError, match=r"overwrite the input in/b\.onnx\.data"):
        require_apart(models=["in/b.onnx"], inputs=["in/a.onnx"])
    require_apart(models=["in/c.onnx", io.BytesIO(), None], inputs=["in/a.onnx"])
    for log in ("exported", "exported.data"):
        with pytest.raises(InputError, match="two outputs"):
            require_apart([log], models=["exported"])


def test_the_debug_log_lies_beside_the_log_and_takes_own_errors(files, monkeypatch):
    monkeypatch.setenv(debug.VARIABLE, "")
    monkeypatch.setattr(terminal, "print_summary", lambda *_: 1 / 0)
    done = command("merge", "new", "-o", "out/night.sarif", "--debug")
    assert done.returncode == 3
    assert "Debug log: out/night.debug.log" in done.stderr
    assert "ZeroDivisionError" in Path("out/night.debug.log").read_text()


def test_redaction_holds_for_the_files_for_ci(files):
    flags = [f"--{name}=out/{name}" for name in ("junit", "markdown", "github", "save-baseline")]
    command("merge", "new", *flags)
    assert "y = gelu(x)" in Path("out/markdown").read_text()
    command("merge", "new", "--redact", *flags)
    assert [path for path in Path("out").iterdir() if "y = gelu(x)" in path.read_text()] == []


def test_showing_a_report_draws_no_random_number(files):
    script = """
import random
before = random.getstate()
import opcheck
from opcheck.reporting import progress_bar, terminal
report = opcheck.Report.load("new")
report.save("again")
terminal.print_summary(report.runs)
assert random.getstate() == before
"""
    done = python("-c", script)
    assert (done.returncode, done.stderr) == (0, "")


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_terminal_gets_colour_and_a_bar_that_it_wipes(monkeypatch):
    monkeypatch.setattr("sys.stderr", screen := Terminal())
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    with progress_bar() as progress:
        progress("Nodes", 1, 4)
    *_, bar, _, wiped, _ = screen.getvalue().split("\r")
    assert bar.startswith("Nodes [#####     ")
    assert wiped == " " * len(bar)
    terminal.print_summary([run(fail())], stderr=True)
    assert "\x1b[1;31mFAIL\x1b[0m" in screen.getvalue()
