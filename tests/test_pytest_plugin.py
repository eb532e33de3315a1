"""The ``assert_exports`` fixture, in a project of its own."""

import os
import runpy

import pytest

from opcheck import Report
from tests import logs
from tests.support import PROJECT

TESTS = """
import pytest, torch

@pytest.mark.parametrize("divisor", [None, 3])
def test_pool(assert_exports, divisor):
    model = torch.nn.AvgPool2d(2, divisor_override=divisor).eval()
    assert assert_exports(model, (torch.rand(1, 1, 4, 4),)).ok
"""
NAMES = ["test_models.py::test_pool[3]", "test_models.py::test_pool[None]"]


@pytest.fixture
def project(pytester):
    pytester.makepyfile(test_models=TESTS)
    pytester.makepyprojecttoml('[tool.opcheck]\nprobes = ["example"]')
    return pytester


@pytest.mark.slow
def test_a_wrong_export_fails_readably(project):
    done = project.runpytest_subprocess()
    done.assert_outcomes(passed=1, failed=1)
    done.stdout.fnmatch_lines(
        ["E *opcheck: the export is wrong.", "E *FAIL aten.avg_pool2d*", "opcheck log: *"]
    )
    report = Report.load(project.path / "reports/pytest.sarif")
    assert [(run.model, run.status) for run in report.runs] == list(zip(NAMES, [1, 0], strict=True))


@pytest.mark.slow
def test_xdist_workers_share_one_log(project):
    done = project.runpytest_subprocess("-n", "2", "--opcheck-log", "out/all.sarif")
    done.assert_outcomes(passed=1, failed=1)
    done.stdout.fnmatch_lines(["E *FAIL aten.avg_pool2d*"])
    log = project.path / "out/all.sarif"
    assert [run["properties"]["model"] for run in logs.sarif(log)["runs"]] == NAMES
    reproduction = Report.load(log).results[0].findings[0].reproduction
    assert (log.parent / reproduction / "repro.py").is_file()


def test_a_run_without_the_fixture_writes_nothing(pytester):
    pytester.makepyfile("import sys\ndef test_plain(): assert 'torch' not in sys.modules")
    pytester.runpytest_subprocess().assert_outcomes(passed=1)
    assert not (pytester.path / "reports").exists()


@pytest.mark.slow
def test_the_oldest_pytest(project, monkeypatch):
    """OPCHECK_OLD_PYTEST names a folder from ``pip install --target FOLDER pytest==7.0.1``."""
    if not (folder := os.environ.get("OPCHECK_OLD_PYTEST")):
        pytest.skip("OPCHECK_OLD_PYTEST is not set")
    monkeypatch.setenv("PYTHONPATH", folder, prepend=os.pathsep)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    done = project.runpytest_subprocess("-p", "opcheck.pytest_plugin")
    done.assert_outcomes(passed=1, failed=1)
    done.stdout.fnmatch_lines(["*pytest-7.*", "opcheck log: *"])


def test_the_plugin_loads_without_the_names_of_newer_pytests(monkeypatch):
    for name in ("TerminalReporter", "StashKey", "TestReport"):
        monkeypatch.delattr(pytest, name)
    plugin = runpy.run_path(PROJECT / "opcheck" / "pytest_plugin.py")
    assert not plugin["pytest_runtest_makereport"].pytest_impl.get("wrapper")
