"""Large inputs, shared among jobs. They measure; one check of the worst inputs then judges."""

import contextlib
import dataclasses
import functools
import random
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any

from opcheck.api import targets
from opcheck.api.launch import check_target
from opcheck.batch.jobs.executors import Finished
from opcheck.batch.jobs.job import Job
from opcheck.config.options import Options
from opcheck.report import Report
from opcheck.results import messages
from opcheck.support.errors import InputError

_FIRST = 256
"""The last check has these inputs too: to choose the measure, and to rank the layers on."""


def measured_in_shares(
    options: Options,
    names: dict[str, Any],
    count: int,
    execute: Callable[[Sequence[Job]], Finished],
) -> Options:
    """With inputs that carry the sums over all of them. ``names`` are those of ``check_share``."""
    plain = dataclasses.asdict(
        dataclasses.replace(options, inputs=(), metric=None, probes=["edge"])
    )
    jobs = [
        Job(
            name=f"share {index + 1} of the inputs",
            function=f"{__name__}:{check_share.__name__}",
            arguments={**names, "options": plain, "index": index, "count": count},
        )
        for index in range(count)
    ]
    sums: dict[str, list[tuple[float, ...]]] = {}
    worst: set[int] = set()
    with contextlib.closing(execute(jobs)) as finished:
        for number, (job, done) in enumerate(finished, 1):
            [run] = done.report.runs
            if run.input_error:
                raise InputError(run.input_error)
            if run.errors or (run.unfinished and run.whole_model):
                why = run.errors[0] if run.errors else messages.why_bypassed(run.results[0])
                raise InputError(f"The job for {job.name} failed: {why}")
            for key, amounts in run.agreement.sums.items() if run.agreement else ():
                sums.setdefault(key, []).append(amounts)
            worst.update(run.agreement.worst if run.agreement else ())
            print(f"[{number}/{count}] {job.name} is done", file=sys.stderr, flush=True)
    totals = {key: tuple(map(sum, zip(*sorted(each), strict=True))) for key, each in sums.items()}
    data: Any = options.inputs
    wants = functools.partial(_is_first_or_among, worst)
    return dataclasses.replace(
        options, inputs=data.but(wants=wants, sums=totals, seed=options.seed)
    )


def check_share(
    target: str,
    arguments: dict[str, Any],
    file: str,
    inputs: str,
    metric: str | None,
    options: dict[str, Any],
    index: int,
    count: int,
) -> Report:
    loaded, wants = targets.load(target, **arguments), functools.partial(_is_of, index, count)
    data = targets.input_sets(inputs).but(wants=wants, is_share=True, seed=options["seed"])
    own = {"inputs": data, "metric": targets.metric_named(metric), "reproductions": False}
    return check_target(loaded.against(file), Options(**options | own))


def _is_of(index: int, count: int, positions: range, batch: int) -> bool:
    return random.Random(positions.start // batch).randrange(count) == index


def _is_first_or_among(worst: Collection[int], positions: range, batch: int) -> bool:
    """Each with the rest of the batch that it is run in."""
    start, stop = positions.start // batch * batch, -(-positions.stop // batch) * batch
    return start < _FIRST or any(start <= each < stop for each in worst)
