"""Graphviz, in a process of its own: a layout in this one could be neither stopped nor survived."""

import base64
import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from opcheck.support.errors import InputError

SECONDS: float = 90
_MAIN = Path(__file__).with_name("engine_main.py")


class LayoutError(InputError):
    """Graphviz passed its time limit, or gave up."""


def render(sources: Sequence[str], file_format: str) -> list[bytes]:
    if not sources:
        return []
    job = {"path": list(map(str, sys.path)), "format": file_format, "sources": sources}
    try:
        finished = subprocess.run(
            [sys.executable, "-P", _MAIN, str(2 * SECONDS)],
            input=json.dumps(job).encode(),
            capture_output=True,
            timeout=SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise LayoutError(f"Graphviz did not finish the layout in {SECONDS:g} s.") from None
    if finished.returncode:
        said = finished.stderr.decode(errors="replace").strip().splitlines()
        cause = said[-1] if said else f"exit status {finished.returncode}"
        raise LayoutError(f"Graphviz could not lay out the graph ({cause}).")
    return [base64.b64decode(line) for line in finished.stdout.splitlines()[-len(sources) :]]
