"""The job runner: limits, resuming, shards and Dask, with jobs that need no torch."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from msgspec.structs import replace

from opcheck import InputError, Report
from opcheck.batch.jobs.job import Job
from opcheck.batch.jobs.merge import merged
from opcheck.cli.flags.jobs import JobFlags
from opcheck.report import load_with_reproductions
from tests import logs

LOG = Path("log.sarif")
CHILD_ENVIRONMENT = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}


def job(name, then="finish", **fields):
    arguments = {"name": name, "then": then}
    return Job(name=name, function="tests.logs:job", arguments=arguments, **fields)


def run(jobs, /, **flags):
    with JobFlags(**flags).run(jobs, LOG) as report:
        return report


def starts(name):
    file = Path(f"{name}.started")
    return list(map(int, file.read_text().split())) if file.exists() else []


def wait_for(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextlib.contextmanager
def started(*arguments):
    with subprocess.Popen([sys.executable, *arguments], env=CHILD_ENVIRONMENT) as process:
        try:
            yield process
        finally:
            process.kill()


def test_a_broken_job_never_costs_the_others():
    jobs = [job(name, name) for name in ("abort", "raise", "exit", "ask", "finish")]
    jobs += [job("slow", "wait", timeout=1), job("hog", "hog", memory_gb=0.3)]
    runs = {each.model: each for each in run(jobs, jobs=3).runs}
    assert runs.pop("finish").results[0].verdict == "fail"
    causes = {
        "abort": "after: last words",
        "raise": "it raises KeyError: 'no weights'",
        "exit": "its process died (exit status 0)",
        "ask": "EOFError",
        "slow": "time limit of 1 s",
        "hog": "memory limit of 0.3 GB",
    }
    for name, cause in causes.items():
        assert runs[name].status == 4
        assert cause in runs[name].results[0].message
    wait_for(lambda: is_gone(int(Path("hog.pid").read_text())))


def test_jobs_run_at_once_and_bring_their_reproductions():
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run, [job("a", "wait"), job("b", "wait")], jobs=2)
        try:
            wait_for(lambda: starts("a") and starts("b"))
        finally:
            Path("go").touch()
    assert running.result().attachments == {"repros/a/repro.py": b"a", "repros/b/repro.py": b"b"}


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_run_resumes(ending):
    script = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler);"
        "from tests.batch.test_jobs import *; run([job('a'), job('b', 'wait'), job('c')])"
    )
    with started("-c", script) as runner:
        wait_for(lambda: starts("b") and any(not f.suffix for f in Path().glob(".*.jobs/*")))
        runner.send_signal(ending)
        runner.wait(60)
    wait_for(lambda: is_gone(starts("b")[0]))

    Path("go").touch()
    pytest.importorskip("setuptools")  # It extends sys.path, here and not in the killed run.
    jobs = [job("a"), job("b", "wait"), job("c")]
    resumed = run(jobs, resume=True)
    assert [len(starts(name)) for name in "abc"] == [1, 2, 1]
    assert not list(Path().glob(".*.jobs"))
    afresh = run(jobs)
    assert (resumed, resumed.attachments) == (afresh, afresh.attachments)


@pytest.mark.slow
def test_resuming_repeats_what_changed_or_failed():
    source = Path("model.py").absolute()
    source.write_text("old")
    jobs = [job("same"), job("edited", sources=(str(source),)), job("broken", "raise")]
    for name in ("kept", "helper"):
        Path(f"{name}.py").write_text("old = 1")
        jobs.append(job(name, "import"))
    with pytest.raises(KeyboardInterrupt), JobFlags().run(jobs, LOG):
        raise KeyboardInterrupt
    source.write_text("new")
    Path("helper.py").write_text("new = 1")
    run(jobs, resume=True, job_timeout=500)
    assert [len(starts(each.name)) for each in jobs] == [1, 2, 2, 1, 2]


@pytest.mark.slow
def test_merged_shards_equal_one_run():
    blank = (logs.sweep(),)
    jobs = [job("z"), job("sin", "sweep"), job("a"), job("cos", "sweep")]
    jobs += [job("tan", "abort", blank_runs=blank)]
    for index in (1, 2, 3):
        run(jobs, shard=f"{index}/3").save(f"{index}/log.sarif")
    shards = {index: load_with_reproductions(Path(index, "log.sarif")) for index in "312"}
    whole, together = run(jobs, jobs=2), merged(shards)
    assert (together, together.attachments) == (whole, whole.attachments)
    [sweep] = [each for each in whole.runs if each.sweep]
    assert [r.sample for r in sweep.results] == ["tan", "cos[0]", "cos[1]", "sin[0]", "sin[1]"]
    passing = tuple(result for result in sweep.results if result.verdict != "fail")
    assert replace(sweep, results=passing).status == 4

    del shards["2"]
    assert [each.model for each in merged(shards).runs if each.unfinished] == ["shard 2 of 3"]


def test_spare_shards_are_empty_and_not_missed():
    shards = {str(index): run([job("a")], shard=f"{index}/2") for index in (1, 2)}
    assert [each.model for each in merged(shards).runs] == ["a"]


@pytest.mark.parametrize("make", [logs.run, logs.sweep])
def test_logs_that_disagree_are_not_merged(make):
    passing, failing = Report((make(logs.ok()),)), Report((make(logs.fail()),))
    assert merged({"a": passing, "copy": passing}) == passing
    with pytest.raises(InputError, match=r"b\.sarif"):
        merged({"a.sarif": passing, "b.sarif": failing})


def test_a_log_brings_nothing_but_its_own_reproductions():
    Path("private").mkdir()
    Path("private/notes.txt").touch()
    failed = logs.fail(findings=[logs.finding(reproduction="../private")])
    assert not load_with_reproductions(
        Path(logs.saved("out/log.sarif", logs.run(failed)))
    ).attachments


@pytest.mark.parametrize(
    "flags",
    [{"shard": "0/2"}, {"shard": "3/2"}, {"shard": "1"}, {"jobs": 0}, {"job_timeout": -1}],
)
def test_bad_flags_are_refused(flags):
    with pytest.raises(InputError, match=f"--{next(iter(flags)).replace('_', '-')}"):
        JobFlags(**flags)


@pytest.mark.slow
def test_a_scheduler_that_is_not_there_is_bad_input():
    pytest.importorskip("distributed")
    import dask

    with socket.socket() as deaf, dask.config.set({"distributed.comm.timeouts.connect": "1s"}):
        deaf.bind(("127.0.0.1", 0))
        for address in (f"127.0.0.1:{deaf.getsockname()[1]}", "127.0.0.1", "tpc://127.0.0.1:1"):
            with pytest.raises(InputError, match="Cannot reach a Dask scheduler"):
                run([job("a")], scheduler=address)


@pytest.mark.slow
def test_dask_survives_the_loss_of_a_worker():
    distributed = pytest.importorskip("distributed")
    with contextlib.ExitStack() as stack:
        loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
        scheduler = distributed.LocalCluster(
            n_workers=0,
            processes=False,
            protocol="tcp",
            scheduler_kwargs={"dashboard": False},
            **loopback,
        )
        address = stack.enter_context(scheduler).scheduler_address
        flags = ["--host=127.0.0.1", "--dashboard-address=127.0.0.1:0", "--no-dashboard"]
        flags += ["--no-nanny", "--nthreads=1", "--local-directory=workers"]
        worker = ["-m", "distributed.cli.dask_worker", address, *flags]
        workers = [stack.enter_context(started(*worker)) for _ in range(2)]
        wait_for(lambda: len(scheduler.scheduler.workers) == 2)

        jobs = [job("a", "wait"), job("b", "wait"), job("c"), job("d", "abort")]
        running = stack.enter_context(ThreadPoolExecutor()).submit(run, jobs, scheduler=address)
        stack.callback(Path("go").touch)
        wait_for(lambda: starts("a"))
        [victim] = [w for w in workers if w.pid == psutil.Process(starts("a")[0]).ppid()]
        victim.kill()
        wait_for(lambda: is_gone(starts("a")[0]))
        Path("go").touch()
        report = running.result(90)
    assert len(starts("a")) == 2
    local = run(jobs)
    assert (report, report.attachments) == (local, local.attachments)


@pytest.mark.slow
def test_a_job_on_dask_ends_with_its_run():
    distributed = pytest.importorskip("distributed")
    with distributed.LocalCluster(
        n_workers=1,
        processes=False,
        protocol="tcp",
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
    ) as cluster:
        script = (
            "import signal; signal.signal(signal.SIGINT, signal.default_int_handler);"
            "from tests.batch.test_jobs import *;"
            f"run([job('a', 'wait')], scheduler={cluster.scheduler_address!r})"
        )
        try:
            with started("-c", script) as runner:
                wait_for(lambda: starts("a"))
                runner.send_signal(signal.SIGINT)
                wait_for(lambda: is_gone(starts("a")[0]))
        finally:
            Path("go").touch()
