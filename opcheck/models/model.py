"""Something that runs: a module, a program, a file in a runtime, or a blob."""

from typing import Any, Protocol

from opcheck.judge.case import Inputs
from opcheck.judge.outcome import Differs
from opcheck.results import rules
from opcheck.runtimes.protocol import RuntimeFailure

TIMES_NODE_TIMEOUT = 5
"""A whole model gets this many times the seconds of a node."""

_FAILURES = {
    "error": (rules.RUNTIME_ERROR, "is rejected by the runtime"),
    "missing-kernel": (rules.MISSING_KERNEL, "has no kernel in the runtime"),
    "untranslatable": (rules.UNTRANSLATABLE, "cannot be converted by OpenVINO"),
    "crash": (rules.CRASH, "crashes the runtime"),
    "timeout": (rules.TIMEOUT, "does not finish in the runtime"),
}


class Model(Protocol):
    def run(self, inputs: Inputs) -> list[Any] | Differs:
        """One call: its outputs, or why there are none."""


def as_difference(failure: RuntimeFailure) -> Differs:
    if failure.kind in ("crash", "timeout"):
        return Differs(*_FAILURES[failure.kind], failure.text)
    return Differs(*_FAILURES[failure.kind], quoted_error=failure.text)
