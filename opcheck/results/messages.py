"""The sentences of a result, built from its data."""

from typing import Any

from msgspec.structs import replace

from opcheck.results.base import Number
from opcheck.results.records import Finding, Mismatch, Result, Scope
from opcheck.results.rules import (
    CRASH,
    EXPORT_FAILED,
    MISSING_KERNEL,
    TIMEOUT,
    UNTRANSLATABLE,
    Rule,
)

_PROBE_INPUTS = {
    "example": "the example inputs",
    "materialized": "made-up ordinary inputs",
    "shapes": "other sizes",
    "edge": "edge inputs",
    "user": "your inputs",
}
_WHATEVER_THE_INPUTS = (UNTRANSLATABLE.id, EXPORT_FAILED.id, MISSING_KERNEL.id)
# The SARIF Viewer shows escaped braces doubled.
_NO_BRACES = str.maketrans("{}", "()")


def finding(
    rule: Rule, symptom: str, detail: str = "", quoted_error: str = "", **fields: Any
) -> Finding:
    """Every finding is made here, so that its summary and its parts agree."""
    return Finding(
        rule_id=rule.id,
        summary=": ".join(filter(None, [symptom, detail, quoted_error])),
        symptom=symptom,
        detail=detail,
        quoted_error=quoted_error,
        **{"level": rule.level, **fields},
    )


def passed(rule: Rule, scope: Scope, detail: str = "", **fields: Any) -> Result:
    result = Result(scope=scope, verdict="pass", rule_id=rule.id, detail=detail, **fields)
    remark = " ".join(filter(None, [detail, result.quoted_error]))
    text = f"Pass: {subject(result)} matches PyTorch ({', '.join(result.compared_on)}). {remark}"
    return replace(result, message=_plain(text))


def bypassed(rule: Rule, scope: Scope, detail: str = "", **fields: Any) -> Result:
    result = Result(
        scope=scope, verdict="bypass", rule_id=rule.id, reason=rule.name, detail=detail, **fields
    )
    why = ": ".join(filter(None, [rule.title, detail, result.quoted_error]))
    text = f"Bypass: {subject(result)} was not compared. {sentence(why)} {rule.help}"
    return replace(result, message=_plain(text))


def failed(findings: list[Finding], scope: Scope, **fields: Any) -> Result:
    """A fail that reports the gravest finding. Equally grave ones keep their order."""
    ranked = tuple(sorted(findings, key=gravity))
    gravest = ranked[0]
    result = Result(
        scope=scope,
        verdict="fail",
        rule_id=gravest.rule_id,
        level=gravest.level,
        stage=gravest.stage,
        probe=gravest.probe,
        findings=ranked,
        **fields,
    )
    return replace(result, message=fail_message(result))


def gravity(finding: Finding) -> tuple[bool, bool]:
    """Sorts the gravest first."""
    return finding.level != "error", finding.rule_id not in (CRASH.id, TIMEOUT.id)


def fail_message(result: Result) -> str:
    gravest, *others = result.findings
    parts = [f"Fail: {subject(result)} {headline(gravest)}", *details(gravest)]
    for finding in others:
        parts.append(f"It also {headline(finding)}")
        if finding.reproduction not in ("", gravest.reproduction):
            parts.append(f"(Reproduction: {finding.reproduction})")
    return _plain(" ".join(parts))


def subject(result: Result) -> str:
    if result.scope == "model":
        return "the whole model"
    origin = f", from {result.called}" if result.called else ""
    return f"{result.op} (node {result.node}{origin})"


def headline(finding: Finding) -> str:
    """Completes a sentence whose subject is the node or the model."""
    what, _, cause = finding.summary.partition(": ")
    if finding.rule_id in _WHATEVER_THE_INPUTS:
        return sentence(finding.summary)
    inputs = _PROBE_INPUTS.get(finding.probe, f"the {finding.probe} probe")
    trigger = f" ({finding.trigger})" if finding.trigger else ""
    return sentence(f"{what} on {inputs}{trigger}" + (f": {cause}" if cause else ""))


def details(finding: Finding) -> list[str]:
    lines = [describe_mismatch(finding.mismatch)] if finding.mismatch else []
    lines.append(f"Stage: {finding.stage}. {finding.attribution}".strip())
    lines += filter(None, [finding.attribution_error])
    if sizes := finding.sizes:
        pattern = f"It works only {sizes.condition}. " if sizes.condition else ""
        passing, failing = (", ".join(map(str, each)) for each in (sizes.passing, sizes.failing))
        lines.append(f"{pattern}Right at {sizes.dimension} = {passing}; wrong at {failing}.")
    lines += filter(None, [finding.advice])
    lines += [f"Checked to be right with {cure.change}." for cure in finding.cures]
    if finding.workaround:
        lines.append(f"Checked to be right with {finding.workaround}.")
    if finding.reproduction:
        lines.append(f"Reproduction, beside the log: {finding.reproduction}")
    if finding.reproduction_note:
        lines.append(f"({finding.reproduction_note})")
    return lines


def describe_mismatch(mismatch: Mismatch) -> str:
    text = f"{mismatch.count:,} of {mismatch.total:,} elements of output {mismatch.output} differ"
    if (worst := mismatch.worst) is None:
        return f"{text}, by up to {_show(mismatch.max_error, 3)}."
    return (
        f"{text}; the worst, at {list(worst.index)}, is {_show(worst.actual)} instead of"
        f" {_show(worst.expected)}, where {_show(worst.allowed, 2)} was allowed."
    )


def sentence(text: str) -> str:
    return text if text.endswith((".", "?", "!")) else f"{text}."


def _show(value: Number, digits: int = 0) -> str:
    return f"{value:.{digits}g}" if digits and isinstance(value, float) else str(value)


def _plain(text: str) -> str:
    # The viewer would turn "[a](b)" into a link.
    return text.translate(_NO_BRACES).replace("](", "] (").strip()
