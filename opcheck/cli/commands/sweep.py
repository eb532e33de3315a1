"""``opcheck sweep``"""

from dataclasses import replace
from typing import Annotated

import typer

from opcheck.cli.delivery import Delivery
from opcheck.cli.flags.checking import CheckFlags
from opcheck.cli.flags.groups import flag
from opcheck.cli.flags.jobs import JobFlags
from opcheck.cli.flags.outputs import OutputFlags
from opcheck.cli.flags.review import RegressionFlags
from opcheck.report import default_log
from opcheck.runtimes.registry import OPENVINO_FX
from opcheck.support.errors import InputError


def sweep(
    outputs: OutputFlags,
    running: JobFlags,
    regression: RegressionFlags,
    checking: CheckFlags,
    op: Annotated[
        list[str] | None,
        flag("Operators to take, such as gelu or 'linalg.*'. Repeatable.", metavar="PATTERN"),
    ] = None,
    dtype: Annotated[
        list[str] | None, flag("A dtype (default float32). Repeatable.", metavar="NAME")
    ] = None,
    opset: Annotated[
        list[int] | None, flag("An opset (default: the exporter's). Repeatable.", metavar="N")
    ] = None,
    samples: Annotated[
        int, flag("The most samples of each operator (default 12).", metavar="N")
    ] = 12,
    fix: Annotated[bool, flag("Show which failing nodes opcheck fix mends.", "--fix")] = False,
) -> None:
    """Check PyTorch's own operator samples. No model is needed."""
    if samples < 1:
        raise InputError(f"--samples must be 1 or more, not {samples}.")
    log = outputs.output or default_log(running.default_name("sweep"))
    delivery = Delivery(outputs, regression, log)
    each_runtime = checking.options(replace(delivery.options, probes=("example",), fix=fix))
    if any(options.runtime == OPENVINO_FX for options in each_runtime):
        raise InputError(f"The sweep checks translations to ONNX, and {OPENVINO_FX} has none.")

    from opcheck.batch.sweep.plan import plan

    chosen = (op or (), dtype or ["float32"], opset or (), samples)
    jobs = [job for options in each_runtime for job in plan(*chosen, options)]
    with running.run(jobs, log) as report:
        status = delivery.finish(report, partial=bool(running.shard or op))
    raise typer.Exit(status if report.runs else 0)
