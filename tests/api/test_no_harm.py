"""The flag changes nothing else: not the process, its other threads, or the module."""

import collections
import gc
import logging
import os
import random
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import opcheck
from opcheck.isolation.forking import isolated
from tests.checks.test_corpus import load
from tests.support import PROJECT, WRONG_GELU, Function, Mlp, check, fails, python, randn

QUICK = opcheck.Options(reproductions=False)


@pytest.mark.slow
def test_an_op_that_crashes_pytorch_while_it_is_shrunk_costs_nothing():
    model, args, settings = load(PROJECT / "tests/corpus/runtime_error_lstm_projection.py").build()

    report = opcheck.export(model, args, op_level_debug=True, **settings).diagnostics

    (result,) = fails(report)
    assert result.op == "aten.lstm.input"
    assert result.findings[0].reproduction
    assert not report.runs[0].errors


def test_a_module_that_crashes_on_other_inputs_is_named_and_the_rest_is_checked():
    def fragile(x):
        if not torch.onnx.is_in_onnx_export() and len(x) == 1:
            os.abort()
        return x.sin()

    report = check(fragile, randn(4), export={"dynamic_shapes": (({0: "rows"},),)})

    assert report.ok
    assert "no answer with rows=1: the process died" in " ".join(report.runs[0].caveats)


def test_another_thread_keeps_its_log_records_and_its_random_numbers():
    logger, records, draws, done = logging.getLogger("other"), [], [], threading.Event()
    handler = logging.Handler()
    handler.emit = records.append
    logger.addHandler(handler)

    def work():
        while not done.wait(0.01):
            logger.error("still here")
            draws.append((random.random(), np.random.random()))

    thread = threading.Thread(target=work)
    thread.start()
    try:
        program = opcheck.export(Mlp().eval(), (randn(2, 8),), op_level_debug=True, verbose=False)
    finally:
        done.set()
        thread.join()
        logger.removeHandler(handler)

    assert program.diagnostics.ok
    assert len(records) == len(draws) > 10
    assert [len(set(column)) for column in zip(*draws, strict=True)] == [len(draws)] * 2


@pytest.mark.slow
def test_overlapping_checks_leave_the_streams_and_logging_as_they_were():
    before = sys.stdout, sys.stderr, logging.root.manager.disable
    work = [
        lambda: check(Mlp(), randn(2, 8), table=WRONG_GELU),
        lambda: opcheck.export(Mlp(1).eval(), (randn(2, 8),), op_level_debug=QUICK).diagnostics,
    ]

    with ThreadPoolExecutor(2) as pool:
        reports = list(pool.map(lambda each: each(), work))

    assert [report.status for report in reports] == [1, 0]
    assert (sys.stdout, sys.stderr, logging.root.manager.disable) == before
    assert not psutil.Process().children()


@pytest.mark.slow
def test_the_first_checked_export_draws_no_random_number():
    code = (
        "import random, sys, torch, opcheck\n"
        "random.seed(0); torch.manual_seed(0)\n"
        "opcheck.export(torch.nn.ReLU().eval(), (torch.ones(2),), verbose=False,"
        " op_level_debug=sys.argv[1] == 'on')\n"
        "print(random.random(), torch.rand(()))"
    )

    assert python("-c", code, "on").stdout == python("-c", code, "off").stdout != ""


class Restless(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(4), requires_grad=False)
        self.shared = torch.nn.Parameter(torch.ones(4).share_memory_(), requires_grad=False)
        self.generator = np.random.default_rng(0)
        self.counts = collections.defaultdict(int)
        self.nested = types.SimpleNamespace(inner=types.SimpleNamespace(calls=0))

    def forward(self, x):
        if not torch.onnx.is_in_onnx_export():
            self.generator.random()
            self.counts["calls"] += 1
            self.nested.inner.calls += 1
            y = x * self.weight * self.shared
            self.weight.mul_(2)
            self.shared.mul_(2)
            return y
        return x * self.weight * self.shared


@pytest.mark.parametrize("fork", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_the_reference_run_leaves_no_trace_on_the_module(fork, monkeypatch):
    if not fork:
        monkeypatch.setenv("OPCHECK_NO_FORK", "1")
    model = Restless().eval()

    (run,) = opcheck.export(model, (randn(4),), op_level_debug=QUICK).diagnostics.runs

    assert [finding.rule_id for finding in run.whole_model.findings] == ["OPC2004"]
    assert model.generator.random() == np.random.default_rng(0).random()
    assert (model.counts, model.nested.inner.calls) == ({}, 0)
    assert model.weight.tolist() == model.shared.tolist() == [1] * 4


def test_a_file_name_that_is_not_utf8():
    name = os.fsdecode(b"caf\xe9.onnx")

    program = opcheck.export(
        Mlp().eval(), (randn(2, 8),), name, op_level_debug=QUICK, external_data=False
    )

    assert program.diagnostics.runs[0].whole_model.verdict == "pass"
    assert Path(name).is_file()
    assert [opcheck.Report.load(log).status for log in Path("reports").iterdir()] == [0]


def test_the_log_may_not_take_the_place_of_the_model():
    with pytest.raises(opcheck.InputError, match="Cannot write"):
        flag = opcheck.Options(log="net.bin")
        opcheck.export(Mlp().eval(), (randn(2, 8),), "net.bin", op_level_debug=flag)
    assert not Path("net.bin").exists()


@pytest.mark.slow
def test_without_fork_a_helper_process_gives_the_same_results(monkeypatch):
    settings = {"table": WRONG_GELU, "export": {"dynamic_shapes": ({0: "rows"},)}}
    forked = check(Mlp(), randn(2, 8), **settings)
    monkeypatch.delattr(os, "fork")

    assert check(Mlp(), randn(2, 8), **settings) == forked
    assert len(fails(forked)) == 2


@pytest.mark.slow
def test_a_model_that_no_helper_can_get_is_checked_on_its_own_inputs_and_says_so(monkeypatch):
    monkeypatch.delattr(os, "fork")
    model = Function(lambda x: torch.nn.functional.gelu(x))
    model.lock = threading.Lock()

    report = check(model, randn(8), table=WRONG_GELU)

    assert [result.compared_on for result in fails(report)] == [("example",)]
    assert "Only your own inputs were tried" in str(report)


def test_a_check_does_not_share_the_lock_of_the_users_progress_bars():
    tqdm = pytest.importorskip("tqdm")
    with tqdm.tqdm.get_lock():
        taken = isolated(lambda: tqdm.tqdm.get_lock().acquire() is not False, seconds=20)
    assert taken


GARBAGE_AT_THE_FORK = """
import gc, os, tempfile
from opcheck.isolation.forking import isolated

os.register_at_fork(after_in_child=lambda: [[] for _ in range(2000)])  # Starts a collection.
gc.collect()
cycle = [tempfile.TemporaryDirectory(dir=".")]
cycle.append(cycle)
folder = cycle[0].name
del cycle
assert isolated(gc.isenabled) and gc.isenabled()
assert os.path.isdir(folder)
"""


@pytest.mark.slow
def test_a_child_never_collects_the_users_garbage():
    """It would remove their temporary files, or wait for the threads of their runtime session."""
    ran = python("-c", GARBAGE_AT_THE_FORK)
    assert ran.returncode == 0, ran.stderr


@pytest.mark.parametrize("has_frozen", [False, True])
def test_the_garbage_collector_is_left_as_it_was(has_frozen):
    if has_frozen:
        gc.freeze()
    try:
        opcheck.export(Mlp().eval(), (randn(2, 8),), op_level_debug=True)

        assert (gc.get_freeze_count() > 10_000) == has_frozen and gc.isenabled()
    finally:
        gc.unfreeze()
