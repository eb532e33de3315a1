"""A suite file as jobs, and what each of those jobs does."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, field

from opcheck.api import targets
from opcheck.api.launch import check_target, require_good_input
from opcheck.batch.jobs.job import Job
from opcheck.config.options import Options
from opcheck.config.toml import OptionTable, Table, blaming, read_toml, typed
from opcheck.report import Report
from opcheck.results.records import Run
from opcheck.support.errors import InputError

_DEFAULT_JOB_SECONDS = 3600.0
_Limit = Annotated[float, Meta(gt=0)]
_Text = Annotated[str, Meta(min_length=1)]

EachRuntime = Callable[[Options, Sequence[str]], list[Options]]
"""From a model's options and its list of runtimes, which may be empty, to those to check with."""


class Defaults(OptionTable, frozen=True, kw_only=True):
    """What holds for each model that does not say otherwise."""

    job_timeout: _Limit | None = None
    job_memory_gb: _Limit | None = None
    runtimes: tuple[str, ...] = ()


class ModelEntry(Defaults, frozen=True, kw_only=True):
    """One entry of ``[[models]]``."""

    target: _Text
    name: _Text | None = None
    arguments: dict[str, Any] = field(default_factory=dict)


class Suite(Table, frozen=True, kw_only=True):
    """A suite file."""

    defaults: Defaults = Defaults()
    models: tuple[ModelEntry, ...] = ()


def read_jobs(path: Path, base: Options, each_runtime: EachRuntime) -> list[Job]:
    data = read_toml(path)
    with blaming(path):
        suite = typed(data, Suite)
        if not suite.models:
            raise InputError("It lists no model. Add a [[models]] table with a target.")
        return list(_jobs(suite, path.absolute().parent, base, each_runtime))


def check_model(
    name: str, target: str, arguments: dict[str, Any], each_runtime: list[dict[str, Any]]
) -> Report:
    loaded = dataclasses.replace(targets.load(target, **arguments), name=name)
    report = check_target(loaded, *(Options(**options) for options in each_runtime))
    return require_good_input(report)


def _jobs(suite: Suite, folder: Path, base: Options, each_runtime: EachRuntime) -> Iterator[Job]:
    defaults, names = suite.defaults, set()
    with blaming("defaults"):
        base = defaults.over(base)
    for number, model in enumerate(suite.models, 1):
        with blaming(f"models: entry {number}"):
            target, file = targets.anchored(model.target, folder)
            name = model.name or targets.short_name(target)
            if name in names:
                raise InputError(f"Another model is called {name!r} too. Give each its own name.")
            names.add(name)
            runtimes = model.runtimes or (() if model.runtime else defaults.runtimes)
            options = each_runtime(model.over(base), runtimes)
        yield Job(
            name=name,
            function=f"{__name__}:{check_model.__name__}",
            arguments={
                "name": name,
                "target": target,
                "arguments": model.arguments,
                "each_runtime": list(map(dataclasses.asdict, options)),
            },
            timeout=model.job_timeout or defaults.job_timeout or _DEFAULT_JOB_SECONDS,
            memory_gb=model.job_memory_gb or defaults.job_memory_gb,
            blank_runs=tuple(Run(model=name, runtime=each.runtime) for each in options),
            sources=(str(file),) if file else (),
        )
