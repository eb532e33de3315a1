"""Marking the known failures in a report, and the entries of the settings that match nothing."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from opcheck.config.options import matches
from opcheck.config.project import KnownFailure, Settings
from opcheck.report import Report
from opcheck.results import rules
from opcheck.results.records import Finding, Result, Run


def suppressed(
    report: Report, settings: Settings, *, partial: bool = False, every_model: bool = False
) -> Report:
    """Only a report on every model makes an entry stale by lacking the model that it names."""
    if settings == Settings():
        return report
    runs = [_suppressed_run(run, settings.known_failures) for run in report.runs]
    # What one shard lacks, another may have.
    if runs and not any(run.shard for run in runs):
        # A sweep of a few operators cannot judge the entries for the others.
        entries = [e for e in settings.known_failures if not (partial and e.sample)]
        stale = (*_stale_failures(runs, entries, every_model), *_stale_tolerances(runs, settings))
        runs[-1] = replace(runs[-1], stale_entries=stale)
    return Report(tuple(runs), report.attachments)


def _suppressed_run(run: Run, entries: Sequence[KnownFailure]) -> Run:
    entries = [entry for entry in entries if entry.concerns(run)]

    def marked(result: Result) -> Result:
        reason = next((entry.reason for entry in entries if entry.covers(result)), "")
        return replace(result, suppression=reason) if reason else result

    results = list(map(marked, run.results))
    nodes = [result for result in results if result.scope == "node" and result.verdict == "fail"]
    for index, result in enumerate(results):
        if result.scope == "model" and result.findings and not result.suppression:
            results[index] = replace(result, suppression=_inherited_reason(result, nodes))
    return replace(run, results=tuple(results), stale_entries=())


def _inherited_reason(model: Result, nodes: Sequence[Result]) -> str:
    """The model's fail is known if it comes from known nodes alone."""
    culprits = [_culprits(f, nodes) for f in model.findings if f.level == model.level]
    if not all(found and all(node.suppression for node in found) for found in culprits):
        return ""
    return "; ".join(dict.fromkeys(node.suppression for found in culprits for node in found))


def _culprits(finding: Finding, nodes: Sequence[Result]) -> list[Result]:
    if finding.rule_id == rules.EXPORT_FAILED.id and finding.stage == "translation":
        return [node for node in nodes if node.rule_id == rules.UNTRANSLATABLE.id]
    found = [node for node in nodes if node.node in finding.suspects]
    same_stage = any(each.stage == finding.stage for node in found for each in node.findings)
    return found if same_stage and len(found) == len(finding.suspects) else []


def _stale_failures(
    runs: Sequence[Run], entries: Sequence[KnownFailure], every_model: bool
) -> Iterator[str]:
    for entry in entries:
        # Sweeps and models share the settings, but neither can judge the other's entries.
        peers = [run for run in runs if bool(run.sweep) == (entry.sample is not None)]
        concerned = [run for run in peers if entry.concerns(run)]
        if not (concerned or (peers and every_model)):
            continue
        unused = not any(entry.covers(result) for run in concerned for result in run.results)
        if unused and all(_is_complete(run, entry.probe) for run in concerned):
            yield f"known failure ({entry.selection()}): {entry.reason}"


def _stale_tolerances(runs: Sequence[Run], settings: Settings) -> Iterator[str]:
    if any(run.sweep or run.omitted_passes or not _is_complete(run) for run in runs):
        return
    for kind, table in (("op", settings.op_tolerances), ("module", settings.module_tolerances)):
        names = {getattr(result, kind) or "" for run in runs for result in run.nodes}
        for pattern in table:
            if not any(matches(name, pattern) for name in names):
                yield f"tolerance for the {kind} {pattern}"


def _is_complete(run: Run, probe: str | None = None) -> bool:
    probed = probe is None or probe in run.options.get("probes", [probe])
    return probed and bool(run.coverage) and not run.unfinished and not run.errors
