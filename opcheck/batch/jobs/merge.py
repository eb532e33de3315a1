"""Several reports as one, in an order that does not depend on how the work was split."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from opcheck.batch.jobs.job import Job, failure
from opcheck.report import Report, joined
from opcheck.results.records import Result, Run
from opcheck.support.errors import InputError

MOST_SHARDS = 10_000


def merged(reports: Mapping[str, Report]) -> Report:
    """The keys say where the reports come from. A comparison with a baseline is dropped."""
    groups: dict[tuple[str, str], list[tuple[str, Run]]] = {}
    for source, report in reports.items():
        for run in report.runs:
            if not run.vanished:
                groups.setdefault((run.model, run.runtime), []).append((source, run.uncompared()))
    runs = [replace(_united(groups[key]), shard=None) for key in sorted(groups)]
    whole = joined(list(reports.values()))
    return Report((*runs, *_missing_shards(whole.runs)), whole.attachments)


def _united(parts: Sequence[tuple[str, Run]]) -> Run:
    first_source, first = parts[0]
    for source, run in parts[1:]:
        if run != first and not (run.sweep and first.sweep):
            raise InputError(
                f"{run.model} on {run.runtime} is in both {first_source} and {source}."
                " Leave one out, or give the models different names in a suite."
            )
    return _whole_sweep(parts) if first.sweep else first


def _whole_sweep(parts: Sequence[tuple[str, Run]]) -> Run:
    results: dict[tuple[str, str], list[Result]] = {}
    for source, run in parts:
        own: dict[tuple[str, str], list[Result]] = {}
        for result in run.results:
            own.setdefault((result.node or "", result.sample), []).append(result)
        for key, found in own.items():
            if results.setdefault(key, found) != found:
                raise InputError(
                    f"{source} and an earlier log disagree on {key[0] or key[1]} of {run.model}."
                    " Merge only the parts of one sweep."
                )
    runs = [run for _, run in parts]
    # A job that died knows no versions.
    fullest = max(runs, key=lambda run: len(run.versions))
    translated = {op for run in runs if run.sweep for op in run.sweep.translated}
    return replace(
        fullest,
        results=tuple(result for key in sorted(results) for result in results[key]),
        errors=tuple(sorted({error for run in runs for error in run.errors})),
        input_error=max(run.input_error for run in runs),
        sweep=fullest.sweep and replace(fullest.sweep, translated=tuple(sorted(translated))),
    )


def _missing_shards(runs: Sequence[Run]) -> list[Run]:
    """A machine of the matrix that gave no log must not look like a success."""
    seen = {run.shard for run in runs if run.shard}
    plans = {replace(shard, index=0) for shard in seen}
    if (count := sum(max(plan.count, 0) for plan in plans)) > MOST_SHARDS:
        raise InputError(f"The logs speak of {count:,} shards, and the limit is {MOST_SHARDS:,}.")
    expected = {replace(plan, index=index + 1) for plan in plans for index in range(plan.count)}
    names = sorted({f"shard {shard.index} of {shard.count}" for shard in expected - seen})
    cause = "its log was not among those merged"
    return [failure(Job(name=name, function=""), cause).runs[0] for name in names]
