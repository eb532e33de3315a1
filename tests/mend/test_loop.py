"""The loop, with remedies of the tests' own."""

import zlib
from pathlib import Path

import pytest
import torch
from torch.nn import functional

import opcheck
from opcheck.mend import exports
from opcheck.mend.build import Refusal
from opcheck.onnx_graph import storage
from tests.mend.test_fix import assert_right, changes, fix
from tests.support import WRONG_GELU, Function, randn


def gate(x):
    return x.sin() if x.sum() > 0 else x.cos()


def test_a_changed_copy_is_kept_only_if_it_matches_the_unchanged_model(monkeypatch):
    def copies(failure, trial):
        if not trial.build.changes:
            yield trial.build.planned("made one-sided", module=Function(torch.cos))
            right = Function(lambda x: torch.where(x.sum() > 0, x.sin(), x.cos()))
            yield trial.build.planned("written with where", module=right)

    monkeypatch.setattr(exports, "REMEDIES", [copies])
    report = fix(gate, randn(4).abs())

    [change] = changes(report)
    assert report.ok and change.done == "Written with where" and "x.sin()" in change.location.code
    assert_right(gate, -randn(4).abs())


def test_each_refusal_reaches_the_report_with_its_reason(monkeypatch):
    def in_vain(failure, trial):
        yield Refusal("wished away", "that is no remedy")
        yield trial.with_file("copied", trial.tools.save(storage.load(trial.file)))
        raise ValueError("out of ideas")

    def once(failure, trial):
        yield from () if trial.build.changes else in_vain(failure, trial)

    monkeypatch.setattr(exports, "REMEDIES", [once])
    report = fix(functional.gelu, randn(4, 8), table=WRONG_GELU)

    assert report.status == 1 and not changes(report) and not Path("fixed.onnx").exists()
    [attempt] = report.runs[0].mending.unmended
    assert attempt.tried == ("wished away", "copied", "once")
    assert "wrong values" in attempt.refused["copied"] and "out of ideas" in attempt.refused["once"]
    assert "Tried: wished away. Refused: that is no remedy." in str(report)
    report.save("log.sarif")
    assert opcheck.Report.load("log.sarif").runs[0].mending.unmended == (attempt,)
    assert "out of ideas" not in str(report.redacted())


@pytest.mark.slow
@pytest.mark.parametrize(("table", "status"), [(None, 4), (WRONG_GELU, 1)])
def test_a_file_that_cannot_be_compared_is_never_called_mended(table, status):
    report = fix(lambda x: functional.gelu(x) * torch.nan, randn(4, 8), table=table)

    assert report.status == status and not changes(report) and not Path("fixed.onnx").exists()


@pytest.mark.slow
def test_a_later_blocker_is_not_said_to_lack_a_remedy_that_was_tried():
    def model(x):
        if x.sum() > 0:
            x = -x
        return x * zlib.crc32(x.numpy().tobytes())

    report = fix(model, randn(3))

    assert len(report.runs[0].mending.unmended) > 1 and "no remedy" not in str(report)
    assert "the trace would keep what" in str(report)
