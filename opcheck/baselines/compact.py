"""A log cut down to what a later comparison needs, so that it can live in a repository."""

import re
from collections import Counter

from msgspec.structs import replace

from opcheck.report import Report
from opcheck.results import messages
from opcheck.results.identity import part_of
from opcheck.results.records import Finding, Result, Run
from opcheck.results.rules import RULES
from opcheck.support.paths import pure, short_path


def encode_baseline(report: Report) -> bytes:
    from opcheck.reporting.sarif import write as sarif_writer

    log = sarif_writer.encode(_compact(run.uncompared()) for run in report.runs if not run.vanished)
    # A line for each result, so that a change of the baseline can be reviewed.
    return re.sub(rb'(?<=[\[,])(?=\{"(?:message|tool)":)', b"\n", log)


def brief(result: Result, root: str) -> Result:
    """The result without what differs between machines: paths, error texts and numbers."""
    location = result.location
    findings = tuple(
        Finding(
            rule_id=finding.rule_id,
            level=finding.level,
            stage=finding.stage,
            probe=finding.probe,
            summary=finding.symptom,
            symptom=finding.symptom,
            explained_by_nodes=finding.explained_by_nodes,
        )
        for finding in result.findings
    )
    message = result.message
    if findings:
        message = f"Fail: {messages.subject(result)} {messages.sentence(findings[0].summary)}"
    elif result.verdict == "bypass" and result.rule_id in RULES:
        title = RULES[result.rule_id].title
        message = f"Bypass: {messages.subject(result)} was not compared. {title}."
    elif result.verdict == "pass":
        message = f"Pass: {messages.subject(result)} matches PyTorch."
    return replace(
        result,
        message=message,
        location=location and replace(location, path=_portable(location.path, root)),
        findings=findings,
        detail="",
        quoted_error="",
        stack=(),
        onnx="",
        onnx_ops=(),
        suppression="",
    )


def _compact(run: Run) -> Run:
    passes = {op: dict(parts) for op, parts in run.omitted_passes.items()}
    counts = Counter((str(r.op), part_of(r)) for r in run.nodes if r.verdict == "pass")
    for (op, part), count in sorted(counts.items()):
        passes.setdefault(op, {})[part] = count
    kept = (result for result in run.results if result.verdict != "pass" or result.scope == "model")
    return Run(
        model=run.model,
        runtime=run.runtime,
        results=tuple(brief(result, run.root) for result in kept),
        versions=run.versions,
        options={key: run.options[key] for key in ("probes", "fail_on") if key in run.options},
        seed=run.seed,
        sweep=run.sweep,
        omitted_passes=passes,
    )


def _portable(name: str, root: str) -> str:
    path = pure(short_path(name, root))
    return path.name if path.is_absolute() else path.as_posix()
