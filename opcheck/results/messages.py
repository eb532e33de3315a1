"""The sentences of a result, built from its data."""

from typing import Any

from msgspec.structs import replace

from opcheck.results.records import Finding, Mismatch, Number, Result, Scope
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


def passed(rule: Rule, scope: Scope, remark: str = "", **fields: Any) -> Result:
    result = Result(scope=scope, verdict="pass", rule_id=rule.id, **fields)
    text = f"Pass: {subject(result)} matches PyTorch ({', '.join(result.compared_on)}). {remark}"
    return replace(result, message=_plain(text))


def bypassed(rule: Rule, scope: Scope, detail: str = "", **fields: Any) -> Result:
    result = Result(scope=scope, verdict="bypass", rule_id=rule.id, reason=rule.name, **fields)
    why = f"{rule.title}: {detail}" if detail else rule.title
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
