"""What the SARIF writer and reader agree on."""

import contextlib
import gc
from collections.abc import Iterator

TOOL = "opcheck"
FORMAT_VERSION = 2
FAIL_LEVEL = "failLevel"
MOST_MEGABYTES = 500
ROOT = "SRCROOT"
SCHEMA = (
    "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
)
KINDS = {"pass": "pass", "bypass": "notApplicable", "fail": "fail"}
BASELINE_STATES = {"new": "new", "lost": "updated", "fixed": "absent"}

# The viewer prints a list of objects as "[object Object]", but an object as JSON.
DETAILS = "details"
DETAIL_KEYS = ("findings", "onnx")


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """A log has no cycles, and looking for them takes longer than reading or writing it."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()
