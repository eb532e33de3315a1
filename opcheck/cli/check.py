"""``opcheck check``"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from opcheck import api, targets
from opcheck.cli import check_flags as flags
from opcheck.errors import InputError
from opcheck.files import require_writable
from opcheck.options import Options
from opcheck.runtimes import catalogue


def check(
    target: Annotated[
        str,
        typer.Argument(
            metavar="TARGET",
            help="file.py:function, package.module:function or model.pt2. The function returns"
            " (model, args) or (model, args, export_kwargs).",
        ),
    ],
    output: Annotated[
        Path | None,
        typer.Option("-o", "--output", help="The SARIF log (default reports/<name>.sarif)."),
    ] = None,
    inputs: Annotated[
        str | None,
        typer.Option(metavar="FILE.py:FUNCTION", help="Returns a list of further input sets."),
    ] = None,
    thorough: flags.Thorough = False,
    probes: flags.Probes = None,
    fail_on: flags.FailOn = None,
    min_coverage: flags.MinCoverage = None,
    runtime: flags.Runtime = None,
    providers: flags.Providers = None,
    rtol: flags.Rtol = None,
    atol: flags.Atol = None,
    tolerances: flags.Tolerances = None,
    seed: flags.Seed = None,
    timeout: flags.Timeout = None,
    memory_limit_gb: flags.MemoryLimit = None,
    no_reproductions: flags.NoReproductions = False,
) -> None:
    """Export a model, and check every node and the whole of it."""
    from opcheck.reporting import terminal

    options = Options(
        **flags.given_options(
            thorough=thorough,
            probes=probes,
            fail_on=fail_on,
            min_coverage=min_coverage,
            runtime=runtime,
            providers=providers,
            rtol=rtol,
            atol=atol,
            tolerances=tolerances,
            seed=seed,
            timeout=timeout,
            memory_limit_gb=memory_limit_gb,
            no_reproductions=no_reproductions,
        )
    )
    catalogue.require_known(options.runtime)
    require_writable(output or api.default_log("model"))
    loaded = targets.load(target)
    if inputs:
        options = replace(options, inputs=targets.call(inputs)[1])

    report = api.check_target(loaded, options)
    for run in report.runs:
        if run.input_error:
            raise InputError(run.input_error)
    log = output or api.default_log(report.runs[0].model)
    try:
        report.save(log)
    except OSError as error:
        terminal.print_summary(report.runs)
        raise InputError(f"Cannot write {log}: {error.strerror}.") from error
    terminal.print_summary(report.runs, log)
    raise typer.Exit(report.status)
