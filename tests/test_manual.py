"""Each page of the manual begins with commands that work as written."""

import re
import shlex
import shutil

import pytest

from tests.runtimes.support import on
from tests.support import PROJECT, command, python

PAGES = sorted({*(PROJECT / "docs").glob("*.md")})
FOR_CONTRIBUTORS = ("contributing", "figures")


def first_commands(page):
    """With their exit status, which is 0 unless a comment gives another."""
    block = re.match(r"# .*\n\n```sh\n([^`]+)```", page.read_text(encoding="utf-8"))
    assert block, f"{page.name} does not begin with a command"
    for line in block[1].splitlines():
        status = re.search(r"# .*status (\d)", line)
        yield shlex.split(line, comments=True), int(status[1]) if status else 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if page.stem not in FOR_CONTRIBUTORS], ids=lambda p: p.stem
)
def test_the_first_commands_work_as_written(page, monkeypatch):
    for folder in ("examples", "tests/corpus"):
        shutil.copytree(PROJECT / folder, folder)
    for (program, *words), status in first_commands(page):
        if "web" in words:
            monkeypatch.setenv(
                "NODE_PATH", f"{on('web')['runtime_options']['project']}/node_modules"
            )

        finished = {"opcheck": command, "python": python}[program](*words)

        assert finished.returncode == status, finished.stdout + finished.stderr


@pytest.mark.parametrize("page", [*PAGES, *PROJECT.glob("*.md")], ids=lambda page: page.stem)
def test_every_link_leads_somewhere(page):
    for file, heading in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if heading:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8"))
            assert heading in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
