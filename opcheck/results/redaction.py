"""A run without tensor values or source text, for sharing."""

import math
import re

from msgspec.structs import replace

from opcheck.results import messages, rules
from opcheck.results.base import Location, Number
from opcheck.results.records import Finding, Mismatch, Result, Run

REDACTED = "redacted"
"""The key in a run's options that says so."""

# What follows the colon in these is opcheck's own: shapes, dtypes, op names, sizes.
_OWN_CAUSES = (rules.WRONG_SHAPE.id, rules.WRONG_DTYPE.id)
_OWN_DETAILS = (rules.SUBGRAPH_FAILS.id, rules.TOO_LARGE.id, rules.MODEL_VANISHED.id)
_NAMED_OPS = "there is no working translation for "
_EXCEPTION_CLASS = re.compile(r"[A-Z]\w*(?:Error|Exception|Node|Unsupported)(?=:|$)")
_QUOTED_ERROR = re.compile(r"(?:(?<=rejects the translation):|(?<=\braises) ).*", re.DOTALL)
_LEFT_OUT = "(text left out)"


def redacted(run: Run) -> Run:
    """Errors lose their text too, since one can quote an index, a constant or a line of code."""
    baseline = run.baseline
    return replace(
        run,
        results=tuple(map(_result, run.results)),
        graph=tuple(
            replace(node, arguments="", location=node.location and _location(node.location))
            for node in run.graph
        ),
        options={**run.options, REDACTED: True},
        errors=tuple(map(_error, run.errors)),
        input_error=run.input_error and _error(run.input_error),
        baseline=baseline and replace(baseline, fixed=tuple(map(_result, baseline.fixed))),
    )


def _result(result: Result) -> Result:
    bare = replace(
        result,
        location=result.location and _location(result.location),
        stack=tuple(map(_location, result.stack)),
        onnx="",
        detail="",
        findings=tuple(map(_finding, result.findings)),
    )
    return replace(bare, message=_message(bare))


def _message(result: Result) -> str:
    if result.findings:
        return messages.fail_message(result)
    if result.verdict == "pass" or result.rule_id in _OWN_DETAILS:
        return result.message
    if result.verdict == "bypass" and (rule := rules.RULES.get(result.rule_id)):
        names = {"node": result.node, "op": result.op, "called": result.called}
        return messages.bypassed(rule, result.scope, "", **names).message
    return f"{result.verdict.title()}: {messages.subject(result)} {_LEFT_OUT}."


def _finding(finding: Finding) -> Finding:
    what, _, cause = finding.summary.partition(": ")
    is_own = not cause or finding.rule_id in _OWN_CAUSES or cause.startswith(_NAMED_OPS)
    return replace(
        finding,
        summary=finding.summary if is_own else f"{what}: {_error(cause)}",
        mismatch=finding.mismatch and _mismatch(finding.mismatch),
        attribution=_QUOTED_ERROR.sub(f" {_LEFT_OUT}.", finding.attribution),
        suspect_locations=tuple(map(_location, finding.suspect_locations)),
        reproduction="",
        reproduction_note="",
    )


def _mismatch(mismatch: Mismatch) -> Mismatch:
    # Where the runtime gives 0, the exact difference is the value itself.
    return replace(
        mismatch,
        elements=(),
        max_error=_next_power_of_ten(mismatch.max_error),
        excess=_next_power_of_ten(mismatch.excess),
    )


def _next_power_of_ten(value: Number) -> Number:
    if isinstance(value, str) or not 0 < value < 1e308:
        return value
    return float(f"1e{math.ceil(math.log10(value))}")


def _error(text: str) -> str:
    """Keeps the exception's class, after opcheck's own words on what it was checking."""
    doing = re.match(r"while checking (?:the whole model|[\w.]+): ", text)
    start = doing[0] if doing else ""
    named = _EXCEPTION_CLASS.match(text.removesuffix(f" {_LEFT_OUT}"), len(start))
    return f"{start}{named[0]} {_LEFT_OUT}" if named else start + _LEFT_OUT


def _location(location: Location) -> Location:
    return replace(location, code="")
