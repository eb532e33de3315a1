"""The ``assert_exports`` fixture, and one log for the whole test run.

Every pytest on the machine loads this, so it may need nothing of pytest's that is new.
"""

from __future__ import annotations

from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

import pytest
from msgspec.structs import replace

from opcheck.api.functions import check_with_settings
from opcheck.api.targets import Target
from opcheck.config.options import Options
from opcheck.report import Report, default_log, joined
from opcheck.results.records import Run
from opcheck.support import json_text
from opcheck.support.clashes import require_apart
from opcheck.support.errors import InputError
from opcheck.support.files import require_writable

_REPORTS = "opcheck_reports"
_Packed = tuple[tuple[Run, ...], dict[str, bytes]]


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("opcheck").addoption(
        "--opcheck-log",
        metavar="LOG",
        help="where assert_exports writes its SARIF log (default: reports/pytest.sarif)",
    )


def pytest_configure(config: pytest.Config) -> None:
    if hasattr(config, "workerinput"):  # An xdist worker: the controller writes the log.
        return
    log = config.rootpath / default_log("pytest")
    if given := config.getoption("--opcheck-log"):
        log = config.invocation_params.dir / given
        try:
            require_apart([log], inputs=[config.inipath])
            require_writable(log)
        except InputError as error:
            raise pytest.UsageError(str(error)) from error
    config.pluginmanager.register(_Collector(log))


@pytest.fixture
def assert_exports(request: pytest.FixtureRequest) -> Callable[..., Report]:
    """Fails the test unless the model exports correctly. Takes opcheck.check's arguments."""
    from opcheck.config import project
    from opcheck.reporting.headlines import conclusion

    reports: list[Report] = []
    setattr(request.node, _REPORTS, reports)
    root = request.config.rootpath

    def assert_exports(
        model: Any,
        args: Any = (),
        *,
        kwargs: dict[str, Any] | None = None,
        options: Options | None = None,
        **export_kwargs: Any,
    ) -> Report:
        __tracebackhide__ = True
        name = request.node.nodeid + (f" #{len(reports) + 1}" if reports else "")
        target = Target(model, args, {"kwargs": kwargs, **export_kwargs}, name)
        found = check_with_settings(target, options, project.nearest(root))
        # One test cannot tell that an entry is stale, and may have changed directory.
        runs = (replace(run, root=str(root), stale_entries=()) for run in found.runs)
        reports.append(report := Report(tuple(runs), found.attachments))
        if not report.ok:
            raise AssertionError(f"opcheck: {conclusion(report.runs[0])}\n\n{report}")
        return report

    return assert_exports


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, Any, None]:
    outcome = yield
    if call.when == "teardown" and (reports := getattr(item, _REPORTS, None)):
        # As text on the test's report, which xdist carries to the controller.
        whole = joined(reports)
        packed = json_text.encode((whole.runs, whole.attachments))
        outcome.get_result().opcheck = packed.decode()
        reports.clear()


class _Collector:
    def __init__(self, log: Path) -> None:
        self._log = log
        self._reports: dict[str, Report] = {}
        self._last_word = ""

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if packed := getattr(report, "opcheck", None):
            self._reports[report.nodeid] = Report(*json_text.decode(packed, _Packed))

    def pytest_sessionfinish(self) -> None:
        if not self._reports:
            return
        try:
            joined([self._reports[test] for test in sorted(self._reports)]).save(self._log)
            self._last_word = f"opcheck log: {self._log}"
        except OSError as error:
            self._last_word = f"opcheck cannot write {self._log}: {error.strerror}."

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._last_word:
            terminalreporter.write_line(self._last_word)
