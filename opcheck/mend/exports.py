"""``fix`` for an export: the loop, and the report on the best file that it reaches."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from opcheck.checks.blocked.report import check_blocked
from opcheck.isolation.link import Link
from opcheck.mend import advice
from opcheck.mend.build import Build
from opcheck.mend.checking import ExportCheck, plain_modes
from opcheck.mend.files import as_a_shipped_file
from opcheck.mend.loop import MendingLoop, place_of
from opcheck.mend.remedies import REMEDIES, switches
from opcheck.report import Report
from opcheck.repro.writer import add_reproductions

_SPARE_SECONDS = 30.0
_WITH_THE_FIRST = "mended by the same means as the first blocker", "none gave a right file"

Outcome = tuple[Report, Path | None]
"""The report on the best file that was reached, and that file in a scratch folder."""


def mend_export(build: Build, check: ExportCheck, link: Link) -> Outcome:
    def send_draft(loop: MendingLoop) -> None:
        link.send_draft((loop.report("while mending: the search's process died"), loop.best.file))

    def give_up() -> None:
        loop.timed_out = True
        link.send_draft((loop.report(), loop.best.file))

    start = time.monotonic()
    with plain_modes():
        loop = MendingLoop(first := check(build), (*REMEDIES, as_a_shipped_file), check, send_draft)
        if first.failures and not first.report.runs[0].input_error:
            send_draft(loop)
            seconds = first.tools.options.fix_timeout + 2 * (time.monotonic() - start)
            with check.contexts, _watchdog(seconds + _SPARE_SECONDS, give_up):
                loop.mend()
        _explain(loop, check, link)
    return loop.report(), loop.best.file


def _explain(loop: MendingLoop, check: ExportCheck, link: Link) -> None:
    """What is left gets what ``check`` gives it: every blocker, a cure and reproductions."""
    best, tools = loop.best, loop.best.tools
    if best.export is None:
        return
    record, checked = check.records.get(best) or check.new_record(()), best.export.checked
    if blocked := best.export.blocked:
        with record.guard("looking into the failed export"), tools.modes.entered():
            how = blocked.stage, blocked.error, tools.worker, record, link
            checked, found = check_blocked(best.export.builder.subject, *how)
            advice.add_cure(checked, record, blocked, found, [switches.flipped_switches])
            met, best.failures = best.failures[0], [f for f in checked.failures if not f.op]
            loop.refused[place_of(best.failures[0])] |= loop.refused[place_of(met)]
            for place in map(place_of, best.failures[1:] if loop.refused[place_of(met)] else ()):
                loop.refused[place] = loop.refused[place] or dict([_WITH_THE_FIRST])
        best.report = record.report()
    if checked.failures:
        link.send_draft((loop.report(), best.file))
        link("Writing reproductions", 0, None)
        with record.guard("writing reproductions"):
            add_reproductions(checked, tools.worker, record)
        best.report = record.report()


@contextlib.contextmanager
def _watchdog(seconds: float, last_words: Callable[[], None]) -> Iterator[None]:
    """The clock is asked between steps. A step that never ends is cut off here."""

    def end() -> None:
        try:
            last_words()
        finally:
            os._exit(0)

    timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), end)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
