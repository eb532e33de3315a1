"""The findings of a report, grouped and in the order in which to read them."""

import base64
import io
import shlex
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from opcheck.reporting import headlines, summary
from opcheck.reporting.summary import MARKS, Group, mark_of
from opcheck.results import messages
from opcheck.results.records import Finding, Result, Run

_MOST_BYTES_OF_DOWNLOADS = 8_000_000


@dataclass(frozen=True)
class ShownReproduction:
    """The files of a finding's folder, as far as the page holds them."""

    folder: str
    script: str
    needs: list[str]
    """The other files that the script reads."""
    download: str
    """All files as a zip in base64, if the page has room."""

    @property
    def command(self) -> str:
        return f"python {shlex.quote(f'./{self.folder}/repro.py')}"


@dataclass(frozen=True)
class Card:
    """One fault, or one reason for bypasses, in one run."""

    anchor: str
    run_number: int
    run: Run
    group: Group
    reproduction: ShownReproduction | None

    @property
    def result(self) -> Result:
        return self.group.shown

    @property
    def finding(self) -> Finding | None:
        return self.group.finding

    @property
    def mark(self) -> str:
        return mark_of(self.result)

    @property
    def counts(self) -> bool:
        return self.run.counts_against(self.result)

    @property
    def kind(self) -> str:
        return headlines.title_of(self.result, (self.finding or self.result).rule_id)

    @property
    def title(self) -> str:
        if self.result.scope == "model":
            return "The whole model"
        ops = self.group.ops
        return ", ".join(ops[:3]) + (f" and {len(ops) - 3} more" if len(ops) > 3 else "")

    @property
    def story(self) -> str:
        if self.finding:
            return f"It {messages.headline(self.finding)}"
        lost = "The baseline compared this, and this log does not. "
        return lost * (self.result.change == "lost") + messages.why_bypassed(self.result)

    @property
    def effect(self) -> str:
        """What these nodes do to the whole model."""
        echo = summary.echo_of_nodes(self.run)
        if echo is None or (mark_of(echo), echo.change) != (self.mark, self.result.change):
            return ""
        found, names = echo.findings[0], {result.node for result in self.group.results}
        is_cause = names.intersection(found.suspects) or not found.suspects
        return f"So the whole model {messages.headline(found)}" if is_cause else ""

    @property
    def advice(self) -> str:
        if self.finding is None:
            return ""
        return " ".join([messages.advice(self.finding), *messages.cures(self.finding)]).strip()


def cards_of(runs: Sequence[Run], attachments: Mapping[str, bytes]) -> list[Card]:
    """What decides the exit status comes first, then the gravest."""
    found = [(index, run, group) for index, run in enumerate(runs) for group in summary.faults(run)]
    found.sort(key=lambda each: _rank(*each[1:]))
    folders: dict[str, dict[str, bytes]] = {}
    for path, content in attachments.items():
        folder, _, name = path.rpartition("/")
        folders.setdefault(folder, {})[name] = content
    cards, room = [], _MOST_BYTES_OF_DOWNLOADS
    for number, (index, run, group) in enumerate(found, 1):
        folder = group.finding.reproduction if group.finding else ""
        reproduction = _reproduction(folder, folders.get(folder, {}), room) if folder else None
        room -= len(reproduction.download) if reproduction else 0
        cards.append(Card(f"finding-{number}", index, run, group, reproduction))
    return cards


def _rank(run: Run, group: Group) -> tuple[bool, bool, int]:
    shown = group.shown
    return not run.counts_against(shown), shown.change == "unchanged", MARKS.index(mark_of(shown))


def _reproduction(folder: str, files: Mapping[str, bytes], room: int) -> ShownReproduction:
    script = files.get("repro.py", b"").decode(errors="replace")
    needs = sorted(name for name in files if name != "repro.py" and name in script)
    if not script or sum(map(len, files.values())) > room // 4:
        return ShownReproduction(folder, script, needs, "")
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, content in sorted(files.items()):
            archive.writestr(zipfile.ZipInfo(f"{folder}/{name}"), content, zipfile.ZIP_DEFLATED)
    return ShownReproduction(folder, script, needs, base64.b64encode(packed.getvalue()).decode())
