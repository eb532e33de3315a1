"""What differs on Windows and macOS. The GitHub workflow runs these there too."""

import errno
import io
import subprocess
import sys
from pathlib import Path

import onnx
import psutil
import pytest

import opcheck
from opcheck.runtimes.worker.channel import Sender
from opcheck.runtimes.worker.client import Worker
from opcheck.support import processes
from tests.support import WRONG_GELU, Mlp, fails, python, randn

NEGATION = '<ir_version: 9, opset_import: ["": 18]> g (float[N] x) => (float[N] y) { y = Neg(x) }'


def test_a_dead_worker_is_replaced_and_leaves_no_files():
    model, x = onnx.parser.parse_model(NEGATION).SerializeToString(), randn(10**5).numpy()
    with Worker("onnxruntime", {}) as worker:
        worker.describe()
        doomed = [p for p in psutil.Process().children(True) if str(worker.folder) in p.cmdline()]
        for process in reversed(doomed):
            process.kill()

        assert doomed
        assert (worker.run(model, {"x": x}, timeout=60)[0] == -x).all()
    assert not worker.folder.exists()


def test_windows_word_for_a_pipe_with_no_reader_is_a_broken_pipe():
    class Orphaned(io.BytesIO):
        def flush(self):
            raise OSError(errno.EINVAL, "Invalid argument")

    Path("arrays").touch()
    with pytest.raises(BrokenPipeError):
        Sender(Orphaned(), Path("arrays")).send("request")


def test_nothing_but_the_listener_sees_the_pipe_from_the_parent():
    code = (
        "import os, sys; from opcheck.support.processes import take_stdin;"
        "pipe = take_stdin(); print(repr(sys.stdin.read()), os.read(pipe, 9))"
    )

    finished = python("-c", code, input="request", env=processes.child_environment())

    assert finished.stdout.split() == ["''", "b'request'"]


def test_on_windows_a_child_gets_a_process_group_of_its_own(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        patch.setattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0x200, raising=False)
        settings = processes.out_of_reach_of_ctrl_c()

    assert settings == {"creationflags": 0x200}


@pytest.mark.slow
def test_a_check_without_fork_finds_the_fault_and_saves_its_log(monkeypatch):
    monkeypatch.setenv("OPCHECK_NO_FORK", "1")

    report = opcheck.check(Mlp().eval(), (randn(2, 8),), custom_translation_table=WRONG_GELU)
    report.save("log.sarif")

    assert [r.node for r in fails(opcheck.Report.load("log.sarif"))] == ["gelu", "gelu_1"]
    assert not report.runs[0].caveats
