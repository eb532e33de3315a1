"""A report against an earlier one: what is new, fixed, unchanged, and no longer checked."""

from collections import Counter
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from opcheck.baselines.compact import brief
from opcheck.baselines.matching import ResultMatcher
from opcheck.report import Report
from opcheck.results import messages, rules
from opcheck.results.identity import fault_of, operator_of, part_of
from opcheck.results.records import Baseline, Result, Run
from opcheck.support.paths import pure

_UNUSUAL_PROBES = ("shapes", "edge")


def compared(old: Report, new: Report, *, partial: bool = False) -> Report:
    """``new``, with every change marked. A partial report does not miss what it left out."""
    earlier = {(run.model, run.runtime): run.uncompared() for run in old.runs if not run.vanished}
    later = [run.uncompared() for run in new.runs if not run.vanished]
    runs = [
        _compared_run(earlier.get((run.model, run.runtime)), run, partial=partial) for run in later
    ]
    gone = earlier.keys() - {(run.model, run.runtime) for run in later}
    # With nothing in common, the model was renamed or the baseline is another's.
    is_shard = not later or any(run.shard for run in later)
    if not partial or (len(gone) == len(earlier) and not is_shard):
        runs += [_vanished(run) for key, run in earlier.items() if key in gone and _is_real(run)]
    return Report(tuple(runs), new.attachments)


def _compared_run(old: Run | None, new: Run, *, partial: bool) -> Run:
    old = old or Run(model=new.model, runtime=new.runtime)
    matcher = ResultMatcher.between(old, new)
    old_fails, new_fails = _having(old, "fail"), _having(new, "fail")
    old_bypasses, new_bypasses = _having(old, "bypass"), _having(new, "bypass")

    changes = {
        index: "new" if _has_worsened(before, new.results[index]) else "unchanged"
        for index, before in matcher.take_pairs(old_fails, new_fails, fault_of).items()
    }
    changes |= dict.fromkeys(new_fails, "new")
    changes |= dict.fromkeys(matcher.take_pairs(old_bypasses, new_bypasses, _gap_of), "unchanged")
    changes |= _new_gaps(old, new, new_bypasses)

    # A node that now fails in another way, or is no longer compared, has not been fixed.
    matcher.take_pairs(old_fails, new_bypasses, lambda result: (result.scope, result.op))
    matcher.take_pairs(old_fails, new_fails, lambda r: (r.scope, r.op, r.level))
    worse = {index: result for index, result in new_fails.items() if result.level == "error"}
    matcher.take_pairs(old_fails, worse, lambda result: (result.scope, result.op))
    fixed = [_fixed(result, old, new) for result in _checked_again(old_fails.values(), new)]

    results = [
        replace(result, change=changes[index]) if index in changes else result
        for index, result in enumerate(new.results)
    ]
    if new.sweep and not partial:
        results += _vanished_operators(old, new)
    versions = {
        name: (old.versions[name], version)
        for name, version in new.versions.items()
        if old.versions.get(name, version) != version
    }
    baseline = Baseline(versions=versions, fixed=tuple(fixed))
    return replace(new, results=tuple(results), baseline=baseline)


def _having(run: Run, verdict: str) -> dict[int, Result]:
    return {index: result for index, result in enumerate(run.results) if result.verdict == verdict}


def _gap_of(result: Result) -> tuple[object, ...]:
    return result.scope, result.op, result.reason == rules.JOB_FAILED.name


def _has_worsened(old: Result, new: Result) -> bool:
    """A known fault must not hide a second one, nor its own spread to ordinary inputs."""

    def faults(result: Result) -> set[object]:
        grave = [finding for finding in result.findings if finding.level == result.level]
        kinds = {(f.rule_id, f.stage if result.scope == "model" else "") for f in grave}
        return {*kinds, *("ordinary" for f in grave if f.probe not in _UNUSUAL_PROBES)}

    return not faults(new) <= faults(old)


def _new_gaps(old: Run, new: Run, bypasses: dict[int, Result]) -> dict[int, str]:
    """A new bypass is lost coverage if a node like it was compared, and now is not."""
    if not bypasses:
        return {}
    missing, remaining = _compared_counts(old), _compared_counts(new)
    blacked_out = bool(missing) and (new.unfinished or not remaining)
    missing.subtract(remaining)

    changes = {}
    for index, result in bypasses.items():
        keys = _kinships(new, result.op, part_of(result))
        lost = any(missing[key] > 0 for key in keys) or (blacked_out and result.scope == "model")
        missing.subtract(keys)
        # The failing node inside speaks for its control flow.
        changes[index] = "lost" if lost and result.reason != rules.SUBGRAPH_FAILS.name else "new"
    return changes


def _compared_counts(run: Run) -> Counter[object]:
    counts = Counter((r.op, part_of(r)) for r in run.results if r.verdict != "bypass")
    for op, parts in run.omitted_passes.items():
        counts.update({(op, part): count for part, count in parts.items()})
    totals: Counter[object] = Counter()
    for (each_op, part), count in counts.items():
        totals.update(dict.fromkeys(_kinships(run, each_op, part), count))
    return totals


def _kinships(run: Run, op: str | None, part: str) -> list[object]:
    """A node that turns into a bypass may change its op (dropout), or its module's name."""
    if op is None:
        return ["whole model"]
    return [(op, part), (None, part), *([] if run.sweep else [(op, None)])]


def _checked_again(fails: Iterable[Result], new: Run) -> Iterator[Result]:
    """The fails that the new run would have found again, if they were still there."""
    reached = {(result.scope, operator_of(result)) for result in new.results}
    had_edges = "edge" in new.options.get("probes", ["edge"])
    # An export that raises shows only a part of the model.
    stopped = [r for r in new.results if r.rule_id == rules.EXPORT_FAILED.id]
    seen = {r.op for r in new.nodes if r.verdict == "pass"} | set(new.omitted_passes)
    for result in fails if new.coverage else ():
        probed = (had_edges or result.probe != "edge") and (not stopped or result.op in seen)
        if probed and (result.scope, operator_of(result)) in reached:
            yield result


def _fixed(result: Result, old: Run, new: Run) -> Result:
    result = brief(result, old.root)
    location = result.location
    if location:
        location = replace(location, path=str(pure(new.root) / location.path))
    return replace(result, location=location, change="fixed")


def _is_real(run: Run) -> bool:
    """A run that only says that a job or a shard failed had no coverage to lose."""
    return bool(run.coverage) or not run.unfinished


def _vanished(run: Run) -> Run:
    result = messages.bypassed(rules.MODEL_VANISHED, "model", change="lost")
    return Run(model=run.model, runtime=run.runtime, results=(result,), baseline=Baseline())


def _vanished_operators(old: Run, new: Run) -> list[Result]:
    before = {operator_of(result) for result in old.nodes if result.verdict != "bypass"}
    before.update(part for parts in old.omitted_passes.values() for part in parts)
    return [
        messages.bypassed(rules.MODEL_VANISHED, "model", change="lost", sample=name)
        for name in sorted(before - set(map(operator_of, new.results)))
    ]
