"""The sentences of a result, built from its data."""

from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from msgspec.structs import replace

from opcheck.results import rules
from opcheck.results.base import Number
from opcheck.results.records import Finding, Mismatch, Result, Scope
from opcheck.results.rules import RULES, Rule
from opcheck.results.stages import STAGES

_PROBE_INPUTS = {
    "example": "the example inputs",
    "materialized": "made-up ordinary inputs",
    "shapes": "other sizes",
    "edge": "edge inputs",
    "user": "your inputs",
    "steps": "a run with its state",
}
_WHATEVER_THE_INPUTS = {
    rule.id
    for rule in (
        *(rules.UNTRANSLATABLE, rules.EXPORT_FAILED, rules.MISSING_KERNEL, rules.WRONG_WEIGHTS),
        *(rules.STATE_FORGOTTEN, rules.VALUE_BAKED_IN, rules.TRAINING_MODE, rules.RANDOMNESS_LOST),
        *(
            rules.SYMBOLIC_IGNORED,
            rules.OPSET_NOT_REACHED,
            rules.UNREADABLE,
            rules.CROSSED_NAMES,
            rules.OTHER_INTERFACE,
        ),
    )
}
# These name a symptom alone, so what to do depends on the stage.
_OF_ANY_STAGE = {
    rule.id
    for rule in (
        *(rules.WRONG_VALUES, rules.WRONG_SHAPE, rules.RUNTIME_ERROR),
        *(rules.MODEL_MISMATCH, rules.MODEL_ERROR, rules.EXPORT_FAILED),
    )
}
_PARTIES = {
    "pytorch": "PyTorch",
    "onnxscript": "onnxscript",
    "model": "the model's own code",
    "file": "a tool that wrote the file",
    "pytorch-or-model": "PyTorch, or the model's own code",
    "onnxscript-or-translation": "onnxscript, or your own translation if you gave one",
}
_RUNTIMES = {
    "": "the runtime",
    "onnxruntime": "ONNX Runtime",
    "reference": "ONNX's reference evaluator",
    "openvino": "OpenVINO",
    "openvino-fx": "OpenVINO",
    "opencv": "OpenCV",
    "web": "ONNX Runtime Web",
    "webgpu": "ONNX Runtime's WebGPU provider",
}
# The SARIF Viewer shows escaped braces doubled.
_NO_BRACES = str.maketrans("{}", "()")


def finding(
    rule: Rule, symptom: str, detail: str = "", quoted_error: str = "", **fields: Any
) -> Finding:
    """Every finding is made here, so that its summary and its parts agree."""
    parts = {"symptom": symptom, "detail": detail, "quoted_error": quoted_error}
    fields = {"level": rule.level, **parts, **fields}
    return summarized(Finding(rule_id=rule.id, summary="", **fields))


def summarized(found: Finding) -> Finding:
    return replace(found, summary=_joined(found.symptom, found.detail, found.quoted_error))


def passed(rule: Rule, scope: Scope, detail: str = "", **fields: Any) -> Result:
    return worded(Result(scope=scope, verdict="pass", rule_id=rule.id, detail=detail, **fields))


def bypassed(rule: Rule, scope: Scope, detail: str = "", **fields: Any) -> Result:
    fields.update(reason=rule.name, detail=detail)
    return worded(Result(scope=scope, verdict="bypass", rule_id=rule.id, **fields))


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
    return worded(result)


def gravity(finding: Finding) -> tuple[bool, bool]:
    """Sorts the gravest first."""
    return finding.level != "error", finding.rule_id not in (rules.CRASH.id, rules.TIMEOUT.id)


def worded(result: Result) -> Result:
    """The result with the message that its other fields give."""
    if result.findings:
        return replace(result, message=fail_message(result))
    if result.verdict == "pass":
        mended = result.mended and f"Mended: {sentence(result.mended)}"
        remark = " ".join(filter(None, [result.detail, result.quoted_error, mended]))
        text = f"matches PyTorch ({', '.join(result.compared_on)}). {remark}"
    else:
        text = f"was not compared. {why_bypassed(result)}"
    return replace(result, message=plain(f"{result.verdict.title()}: {subject(result)} {text}"))


def why_bypassed(result: Result) -> str:
    rule = RULES.get(result.rule_id)
    title = rule.title if rule else result.reason or result.rule_id
    why = sentence(_joined(title, result.detail, result.quoted_error))
    return f"{why} {rule.help}" if rule else why


def fail_message(result: Result) -> str:
    first, *later = each_blocker(result)
    lines = list(account(first, f"Fail: {subject(result)}"))
    for blocker in later:
        line = blocker.location
        place = f"At {PurePath(line.path).name}:{line.line}, it" if line else "It"
        lines += account(blocker, f"{place} also")
    return plain("\n".join(lines))


def each_blocker(result: Result) -> list[Result]:
    """Several things that stop an export are told apart, each with its own line and cure."""
    if not result.findings[1:] or not is_blocked(result):
        return [result]
    return [
        replace(result, findings=(each,), stage=each.stage, location=line)
        for each in result.findings
        for line in [next(iter(each.suspect_locations), result.location)]
    ]


def is_blocked(result: Result) -> bool:
    """Whether the export raised before it had a graph."""
    early = (each.stage in ("capture", "decomposition") for each in result.findings)
    return result.scope == "model" and result.rule_id == rules.EXPORT_FAILED.id and all(early)


def account(result: Result, opening: str = "It", runtime: str = "") -> Iterator[str]:
    """A fail, line by line. Each kind of fault is told in full once."""
    told: set[tuple[str, str, bool]] = set()
    last = ""
    for each in in_reading_order(result):
        kind = (each.rule_id, each.stage, each.explained_by_nodes)
        if kind in told and each.probe == "materialized":
            continue
        if kind not in told or headline(each) != last:
            yield f"{'It also' if told else opening} {headline(each)}"
        last = headline(each)
        if kind not in told:
            yield from details(each, runtime)
        elif each.sizes:
            yield describe_sizes(each)
        told.add(kind)


def in_reading_order(result: Result) -> list[Finding]:
    """What failing nodes explain is no news, so it comes after the rest of its level."""
    return sorted(result.findings, key=lambda f: (f.level != "error", f.explained_by_nodes))


def subject(result: Result) -> str:
    if result.scope == "model":
        is_operator = result.sample and result.reason == rules.MODEL_VANISHED.name
        return result.sample if is_operator else "the whole model"
    origin = f", from {result.called}" if result.called else ""
    module = f", in {result.module}" if result.module else ""
    return f"{result.op} (node {result.node}{origin}{module})"


def headline(finding: Finding) -> str:
    """Completes a sentence whose subject is the node or the model."""
    what = finding.symptom or finding.summary
    if finding.rule_id not in _WHATEVER_THE_INPUTS:
        what += f" on {_PROBE_INPUTS.get(finding.probe, f'the {finding.probe} probe')}"
        what += f" ({finding.trigger})" if finding.trigger else ""
    quoted = "" if late_quote(finding) else finding.quoted_error
    return sentence(_joined(what, finding.detail, quoted))


def late_quote(finding: Finding) -> str:
    """Where an export raises, torch's text comes after what it means and what to do."""
    is_explained = finding.rule_id == rules.EXPORT_FAILED.id and (finding.detail or finding.advice)
    return finding.quoted_error if is_explained else ""


def details(finding: Finding, runtime: str = "") -> list[str]:
    evidence = f"{finding.attribution} {finding.attribution_error}".strip()
    if finding.explained_by_nodes:
        lines = [f"Stage: {finding.stage}. {evidence}".strip(), describe_sizes(finding)]
        return [*filter(None, [*lines, finding.advice]), *cures(finding)]
    blame = f" At fault: {party}." if (party := party_of(finding, runtime)) else ""
    lines = [
        describe_mismatch(finding.mismatch) if finding.mismatch else "",
        describe_sizes(finding),
        f"Stage: {finding.stage}.{blame} {evidence}".strip(),
        advice(finding),
        *cures(finding),
        late_quote(finding) and f"The error: {finding.quoted_error}",
        finding.reproduction and f"Reproduction, beside the log: {finding.reproduction}",
        finding.reproduction_note and f"({finding.reproduction_note})",
    ]
    return list(filter(None, lines))


def party_of(finding: Finding, runtime: str = "") -> str:
    """Whose fault it is, in words."""
    stage = STAGES.get(finding.stage)
    party = finding.party or (stage.party if stage else "")
    if party == "translation":
        name = f" `{finding.translation}`" if finding.translation else ""
        return f"your translation{name} in custom_translation_table"
    return _RUNTIMES.get(runtime, runtime) if party == "runtime" else _PARTIES.get(party, party)


def advice(finding: Finding) -> str:
    """What to change. General advice gives way to a cure that was checked."""
    if finding.advice or cures(finding):
        return finding.advice
    if finding.explained_by_nodes:
        return "Mend the failing nodes first, then check again."
    if finding.party == "translation":
        return "Mend that translation, or leave it out to get the stock one."
    if finding.rule_id in _OF_ANY_STAGE and (finding.stage, finding.party) == ("file", "pytorch"):
        return "The TorchScript exporter is at fault. Try dynamo=True, or run opcheck fix."
    if finding.rule_id in _OF_ANY_STAGE and finding.stage in STAGES:
        return STAGES[finding.stage].advice
    return RULES[finding.rule_id].help if finding.rule_id in RULES else ""


def cures(finding: Finding) -> list[str]:
    changes = dict.fromkeys([*(cure.change for cure in finding.cures), finding.workaround])
    return [f"Checked to be right with {change}." for change in changes if change]


def describe_sizes(finding: Finding) -> str:
    if (sizes := finding.sizes) is None:
        return ""
    tried = [
        f"{word} at {sizes.dimension} = {', '.join(map(str, found))}."
        for word, found in (("Right", sizes.passing), ("Wrong", sizes.failing))
        if found
    ]
    return " ".join([*([f"It works only {sizes.condition}."] if sizes.condition else []), *tried])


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


def plain(text: str) -> str:
    # The viewer would turn "[a](b)" into a link.
    return text.translate(_NO_BRACES).replace("](", "] (").strip()


def _joined(*parts: str) -> str:
    *first, last = [*filter(None, parts)] or [""]
    return ": ".join([*(part.removesuffix(".") for part in first), last])


def _show(value: Number, digits: int = 0) -> str:
    return f"{value:.{digits}g}" if digits and isinstance(value, float) else str(value)
