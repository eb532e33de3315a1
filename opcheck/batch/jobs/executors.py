"""Where jobs run: on this machine, or on a Dask cluster. Both give reports as jobs finish."""

import sys
import threading
from collections.abc import Generator, Sequence
from concurrent import futures
from typing import Any

from opcheck.batch.jobs.job import Done, Job, failure
from opcheck.batch.jobs.process import run_job
from opcheck.support.errors import InputError, root_cause

Finished = Generator[tuple[Job, Done], None, None]


def locally(jobs: Sequence[Job], at_once: int) -> Finished:
    stop = threading.Event()
    pool = futures.ThreadPoolExecutor(at_once)
    try:
        pending = {pool.submit(run_job, job, stop.is_set): job for job in jobs}
        for future in futures.as_completed(pending):
            yield pending[future], future.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        stop.set()
        pool.shutdown()


def threads_on_dask(address: str) -> int:
    with _client(address) as client:
        return max(1, int(sum(client.nthreads().values())))


def _client(address: str) -> Any:
    try:
        import distributed
    except ImportError as error:
        raise InputError("--scheduler needs Dask: pip install 'opcheck[dask]'.") from error
    try:
        # A client that is given a malformed address hangs for a minute as it closes.
        distributed.comm.get_address_host_port(address)
        return distributed.Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot reach a Dask scheduler at {address}: {error}") from error


def on_dask(jobs: Sequence[Job], address: str) -> Finished:
    """The scheduler gives a dead worker's jobs to another."""
    with _client(address) as client:
        import distributed

        if not client.nthreads():
            print(f"Waiting for a worker to join {address}.", file=sys.stderr)
        pending = {client.submit(_run_while_wanted, job, pure=False): job for job in jobs}
        for future in distributed.as_completed(pending, loop=client.loop):
            job = pending.pop(future)
            try:
                done = future.result()
            except (futures.CancelledError, OSError) as error:
                raise InputError(
                    f"Lost the Dask scheduler at {address}. Run again with --resume."
                ) from error
            except Exception as error:
                done = Done(failure(job, "Dask could not run it", root_cause(error)))
            future.release()
            yield job, done


def _run_while_wanted(job: Job) -> Done:
    """Dask cannot stop a running task. It only marks it, once its client has gone."""
    import distributed

    worker = distributed.get_worker()
    task = worker.state.tasks[worker.get_current_task()]
    return run_job(job, lambda: task.state == "cancelled")
