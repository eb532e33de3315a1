"""Marking the known failures in a report, and the entries of the settings that match nothing."""

import itertools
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
    levels = ("error", run.options.get("fail_on", "error"))

    def marked(result: Result, nodes: Sequence[Result] = ()) -> Result:
        """A fail is known only if each of its faults that counts is."""
        reasons: dict[tuple[str, ...], list[str]] = {}
        from_nodes: list[str] = []
        for finding in result.findings:
            if finding.level not in (*levels, result.level):
                continue
            # The same fault on a further probe is no new one.
            known = reasons.setdefault((finding.rule_id, finding.stage, finding.level), [])
            own = [entry.reason for entry in entries if entry.covers(result, finding)][:1]
            inherited = [node.suppression for node in _culprits(finding, nodes)]
            if own:
                known += own
            elif inherited and all(inherited):
                from_nodes += inherited
            elif not known:
                return result
        reason = "; ".join(dict.fromkeys(itertools.chain(*reasons.values(), from_nodes)))
        return replace(result, suppression=reason) if reason else result

    results = [marked(result) if result.scope == "node" else result for result in run.results]
    nodes = [result for result in results if result.scope == "node" and result.verdict == "fail"]
    results = [marked(result, nodes) if result.scope == "model" else result for result in results]
    return replace(run, results=tuple(results), stale_entries=())


def _culprits(finding: Finding, nodes: Sequence[Result]) -> list[Result]:
    """The failing nodes that the model's finding comes from, if it comes from such alone."""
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
        results = (result for run in concerned for result in run.results)
        unused = not any(entry.covers(r, finding) for r in results for finding in r.findings)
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
