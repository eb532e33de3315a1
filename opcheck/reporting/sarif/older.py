"""Logs of format 1. Only here are sentences taken apart, for those with no fields for facts."""

import re

from msgspec.structs import replace

from opcheck.reporting.outcomes import costliest
from opcheck.results import rules
from opcheck.results.precision import Exclusion
from opcheck.results.records import Finding, Result, Run

_OWN_CAUSES = (rules.WRONG_SHAPE.id, rules.WRONG_DTYPE.id)
_OWN_REASONS = (rules.SUBGRAPH_FAILS.id, rules.TOO_LARGE.id)
_NAMED_OPS = "there is no working translation for "
_EXPLAINED = re.compile(r"(A failing node explains|\d+ failing nodes explain) it\.")
_BEFORE_A_QUOTE = re.compile(r"(?:(?<=rejects the translation:)|(?<=\braise[sd])) ")


def migrated(run: Run) -> Run:
    """Messages stay as they were written."""
    baseline = run.baseline and replace(run.baseline, fixed=tuple(map(_result, run.baseline.fixed)))
    return replace(run, results=tuple(map(_result, run.results)), baseline=baseline)


def with_exclusion(run: Run) -> Run:
    """Format 1 kept no list of the nodes to leave wide. Its costliest layers stood for one."""
    if not (loss := run.precision):
        return run
    noisy = (layer for layer in costliest(loss) if layer.snr_db != "inf")
    names = tuple(dict.fromkeys(name for layer in noisy for name in layer.onnx_nodes))
    return replace(
        run, precision=replace(loss, exclusion=Exclusion(nodes=names) if names else None)
    )


def _result(result: Result) -> Result:
    if result.findings:
        return replace(result, findings=tuple(map(_finding, result.findings)))
    if result.verdict == "pass":
        detail, quoted = _own_and_quoted(result.message.partition("). ")[2])
        return replace(result, detail=detail, quoted_error=quoted) if detail else result
    if (rule := rules.RULES.get(result.rule_id)) is None:
        return result
    cause = result.message.partition(f"{rule.title}: ")[2].removesuffix(f" {rule.help}")
    field = "detail" if result.rule_id in _OWN_REASONS else "quoted_error"
    return replace(result, **{field: cause})


def _finding(finding: Finding) -> Finding:
    symptom, _, cause = finding.summary.partition(": ")
    names_ops = cause.startswith(_NAMED_OPS)
    is_own = names_ops or finding.rule_id in _OWN_CAUSES
    attribution, attribution_error = _own_and_quoted(finding.attribution)
    return replace(
        finding,
        symptom=symptom,
        detail=cause if is_own else "",
        quoted_error="" if is_own else cause,
        attribution=attribution,
        attribution_error=attribution_error,
        explained_by_nodes=names_ops or bool(_EXPLAINED.match(attribution)),
    )


def _own_and_quoted(text: str) -> tuple[str, str]:
    own, *quoted = _BEFORE_A_QUOTE.split(text, maxsplit=1)
    return own, "".join(quoted)
