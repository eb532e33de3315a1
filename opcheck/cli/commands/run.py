"""``opcheck run``"""

import contextlib
import os
import runpy
import sys
import traceback
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from opcheck.api.scripts import following, watching
from opcheck.cli.delivery import Delivery
from opcheck.cli.flags.checking import CheckFlags
from opcheck.cli.flags.groups import flag
from opcheck.cli.flags.outputs import OutputFlags
from opcheck.cli.flags.review import RegressionFlags
from opcheck.report import default_log
from opcheck.support.errors import InputError, root_cause

# As with python, everything after the script is the script's.
CONTEXT = {"allow_interspersed_args": False}


def run(
    script: Annotated[str, typer.Argument(metavar="SCRIPT.py")],
    outputs: OutputFlags,
    regression: RegressionFlags,
    checking: CheckFlags,
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[ARGS]...")] = None,
    is_module: Annotated[bool, flag("SCRIPT is a module's name, as in python -m.", "-m")] = False,
    fix: Annotated[bool, flag("Mend each export that is wrong.", "--fix")] = False,
) -> None:
    """Run a script, and check every export that it makes, and the ONNX files that it derives.

    opcheck's options go before the script, and the script's own after it.
    """
    name = script if is_module else Path(script).stem
    delivery = Delivery(outputs, regression, default_log(name), reads=[script])
    options, *more = checking.options(replace(delivery.options, fix=fix or delivery.options.fix))
    if more:
        raise InputError("opcheck run takes one --runtime. Use opcheck check for several.")
    if not is_module and not Path(script).is_file():
        raise InputError(f"There is no file {script}.")

    settings = delivery.settings
    with following.followed(options, settings) as follower:
        with contextlib.chdir(Path.cwd()), watching.intercepted(options, settings) as watched:
            failure = _execute(script, arguments or [], is_module)
        for further in follower.further_reports():
            watched.add(further)
    delivery.protect(*(exported.path for exported in follower.exports))
    report = follower.with_caveats(watched.report)
    if not report.runs:
        nothing = f"{script} made no torch.onnx.export, so nothing was checked."
        print("opcheck:", failure or nothing, *follower.caveats, file=sys.stderr)
    if failure and not report.runs:
        raise typer.Exit(2)
    status = delivery.finish(
        report, default_log(report.runs[0].model if len(report.runs) == 1 else name)
    )
    # A script that stops at a wrong export has shown a wrong export, not bad input.
    if failure and status != 1:
        raise InputError(failure)
    raise typer.Exit(status)


def _execute(script: str, arguments: list[str], is_module: bool) -> str:
    """Run it as python would. Gives the way in which it failed, if it did."""
    before = sys.argv
    sys.argv = [script, *arguments]
    sys.path.insert(0, os.getcwd() if is_module else str(Path(script).resolve().parent))
    try:
        if is_module:
            runpy.run_module(script, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(os.path.abspath(script), run_name="__main__")
    except SystemExit as leaving:
        return f"{script} exits with {leaving.code!r}." if leaving.code else ""
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return f"{script} raises {root_cause(error)}"
    finally:
        sys.argv = before
    return ""
