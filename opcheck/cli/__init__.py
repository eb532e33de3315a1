"""The ``opcheck`` command. Torch is imported only by the commands that need it."""

import io
import signal
import sys
import traceback
from typing import Annotated

import typer

from opcheck.cli.commands import check, compare, compile, diff, fix, merge, run, show, suite, sweep
from opcheck.cli.flags.groups import with_flag_groups
from opcheck.support import debug
from opcheck.support.errors import InputError
from opcheck.version import __version__

app = typer.Typer(
    name="opcheck",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    epilog="Exit status: 0 right, 1 wrong, 2 bad input, 3 own error, 4 too little checked.",
)
_COMMANDS = (
    check.check,
    compare.compare,
    fix.fix,
    show.show,
    diff.diff,
    suite.suite,
    sweep.sweep,
    merge.merge,
    compile.compile,
)
for command in _COMMANDS:
    app.command()(with_flag_groups(command))
app.command(context_settings=run.CONTEXT)(with_flag_groups(run.run))


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"opcheck {__version__}")
        raise typer.Exit


@app.callback()
def _opcheck(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Tells you whether a PyTorch to ONNX export is right, and if not, which op and which line."""


def main() -> None:
    # Leave through the clean-up, as on Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name that the terminal's encoding lacks must not cost the summary.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="opcheck")
    except InputError as error:
        print(f"opcheck: {error}", file=sys.stderr)
        sys.exit(2)
    except Exception as error:
        debug.note_error("running the command", error)
        # Python's own status, 1, would say that the export is wrong.
        traceback.print_exc()
        sys.exit(3)
