"""The flags that become ``Options``, shared by the commands that check models."""

from collections.abc import Sequence
from typing import Annotated, Any

import typer

from opcheck.errors import InputError
from opcheck.options import THOROUGH_PROBES, Tolerance


def _flag(help: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, show_default=False)


Thorough = Annotated[bool, _flag("Also try edge values: NaN, ties, size 0...", "--thorough")]
Probes = Annotated[
    str | None, _flag("Run just these, of example, materialized, shapes, edge.", metavar="A,B")
]
Seed = Annotated[int | None, _flag("Seed of the made-up inputs (default 0).")]
Rtol = Annotated[float | None, _flag("With --atol, replaces opcheck's own judgement of floats.")]
Atol = Annotated[float | None, _flag("See --rtol.")]
Tolerances = Annotated[
    list[str] | None,
    _flag("A tolerance for one op. Repeatable.", "--tolerance", metavar="OP=RTOL,ATOL"),
]
Providers = Annotated[
    list[str] | None,
    _flag("An execution provider of ONNX Runtime. Repeatable.", "--provider", metavar="NAME"),
]
Runtime = Annotated[str | None, _flag("What runs the ONNX (default onnxruntime).", metavar="NAME")]
Timeout = Annotated[float | None, _flag("Time limit for a node (default 60).", metavar="SECONDS")]
MemoryLimit = Annotated[
    float | None, _flag("Bypass a node whose tensors are larger (default 4).", metavar="GB")
]
FailOn = Annotated[
    str | None, _flag("The level that gives exit status 1: error or warning.", metavar="LEVEL")
]
MinCoverage = Annotated[
    float | None, _flag("Exit with 4 if a smaller share of nodes is checked.", metavar="0..1")
]
NoReproductions = Annotated[bool, _flag("Write no reproduction folders.", "--no-reproductions")]


def given_options(
    *,
    thorough: bool = False,
    probes: str | None = None,
    tolerances: Sequence[str] | None = None,
    no_reproductions: bool = False,
    **plain: Any,
) -> dict[str, Any]:
    """Fields of ``Options``, for just the flags that were given."""
    if thorough and probes:
        raise InputError("Give --thorough or --probes, not both.")
    fields = {
        **plain,
        "probes": THOROUGH_PROBES if thorough else probes and probes.replace(" ", "").split(","),
        "op_tolerances": dict(map(_tolerance, tolerances)) if tolerances else None,
        "reproductions": False if no_reproductions else None,
    }
    return {name: value for name, value in fields.items() if value is not None}


def _tolerance(text: str) -> tuple[str, Tolerance]:
    op, _, numbers = text.partition("=")
    try:
        rtol, atol = map(float, numbers.split(","))
    except ValueError:
        raise InputError(f"--tolerance takes OP=RTOL,ATOL, not {text!r}.") from None
    return op, (rtol, atol)
