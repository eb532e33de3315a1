"""Input past a limit is refused quickly, and odd file names cost nothing."""

import os
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from opcheck import Report
from opcheck.results.base import Location
from opcheck.results.records import Shard
from opcheck.support import paths
from tests import logs
from tests.logs import fail, ok, run
from tests.support import command, python

CAPPED = """
import resource, sys
from opcheck import cli
resource.setrlimit(resource.RLIMIT_AS, (10**9, 10**9))
for arguments in sys.argv[1:]:
    sys.argv = ["opcheck", *arguments.split()]
    try:
        cli.main()
    except SystemExit as leaving:
        print(leaving.code)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on memory, and sparse files")
def test_what_passes_a_limit_is_refused_under_a_cap_of_one_gigabyte():
    with open("huge", "wb") as huge:
        huge.truncate(3 * 10**9)
    Path("dots.toml").write_text("a." * 20_000 + "a = 1")
    Path("inline.toml").write_text("a = { b = 1, " + '"a" . ' * 20_000 + "a = 1 }")
    logs.saved("shard", run(ok(), shard=Shard(index=1, count=10**9, plan="a")))
    refusals = {
        "show huge": "huge passes the limit of 500 MB",
        "merge shard --settings huge": "huge passes the limit of 1 MB",
        "suite /dev/zero": "/dev/zero passes the limit of 1 MB",
        "suite dots.toml": "limit of 32 parts",
        "merge shard --settings inline.toml": "limit of 32 parts",
        "merge shard": "the limit is 10,000",
        "suite dots.toml --shard 1/1000000000": "N up to 10,000",
    }
    done = python("-c", CAPPED, *refusals)
    assert done.stdout.split() == ["2"] * len(refusals)
    for said, cause in zip(done.stderr.splitlines(), refusals.values(), strict=True):
        assert cause in said


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_names_that_are_not_utf8_are_saved_loaded_and_shown(monkeypatch):
    name = os.fsdecode(b"caf\xe9")
    Path(name).mkdir()
    monkeypatch.chdir(name)
    Path(f"{name}.py").touch()
    inner, outer = logs.at(path=f"{name}.py"), logs.at(path=f"/{name}/other.py")
    report = Report((run(fail(location=inner, stack=(inner, outer)), model=name, file=name),))
    report.save(f"{name}.sarif")
    assert Report.load(f"{name}.sarif") == report
    kinds = ("junit", "markdown", "github", "save-baseline", "html")
    flags = [f"--{kind}={kind}" for kind in kinds]
    done = command("merge", f"{name}.sarif", *flags, "--graph=graph.dot")
    assert (done.returncode, done.stderr) == (1, "")
    assert "caf\\udce9 on onnxruntime" in done.stdout
    assert all("caf" in Path(kind).read_text("utf-8") for kind in (*kinds, "graph.dot"))
    assert command("diff", "save-baseline", f"{name}.sarif").returncode == 0


@pytest.mark.parametrize(
    ("root", "inside", "outside", "uri"),
    [
        ("/home/a b", "/home/a b/m.py", "/opt/x.py", "file:///opt/x.py"),
        (r"C:\work", r"C:\work\src\m.py", r"D:\lib\x.py", "file:///D:/lib/x.py"),
        (r"\\nas\w\a", r"\\nas\w\a\m.py", r"\\host\share\x.py", "file://host/share/x.py"),
    ],
)
def test_a_log_from_any_system_is_saved_again(root, inside, outside, uri):
    frames = (Location(inside, 1), Location(outside, 2))
    report = Report((replace(run(fail(location=frames[0], stack=frames)), root=root),))
    report.save("log.sarif")
    assert Report.load("log.sarif") == report
    assert (paths.to_uri(outside), paths.from_uri(uri)) == (uri, outside)
    assert uri in Path("log.sarif").read_text()
    assert "m.py:1" in str(report)
    assert root not in str(report)
