"""Every headline and count. The terminal, the page and the CI formats all take theirs from here."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from opcheck.reporting import summary
from opcheck.reporting.summary import counted, mark_of
from opcheck.results import rules
from opcheck.results.records import Result, Run
from opcheck.results.statuses import gravest_status
from opcheck.support.paths import pure

_NO_ANSWER = {2: "The input is bad", 3: "The check is incomplete", 4: "Too little was checked"}


class Standing(NamedTuple):
    """A run's badge."""

    mark: str
    word: str


def name_of(run: Run) -> str:
    """A run of ``fix`` is named after its file, which may not have been written."""
    return run.made_from if _wrote_nothing(run) and run.made_from else run.model


def subject(runs: Sequence[Run]) -> str:
    if not runs:
        return "An empty log"
    names = list(dict.fromkeys(map(name_of, runs)))
    what, first = names[0], runs[0]
    if any(run.sweep for run in runs):
        what = "Operator sweep"
    elif len(names) > 1:
        what = counted(len(names), "model")
    elif first.file and not _wrote_nothing(first):
        what = first.file if pure(first.file).stem == what else f"{what} ({first.file})"
        what += f", from {first.made_from}," if first.made_from else ""
    return f"{what} on {', '.join(dict.fromkeys(run.runtime for run in runs))}"


def conclusion(run: Run) -> str:
    """The answer to "is the export right?", or with a baseline "is it worse?"."""
    return f"{_verdict(run)}. {run.input_error}".strip()


def headline(runs: Sequence[Run]) -> str:
    """The answer for a whole report. For one run, it is that run's conclusion."""
    if len(runs) == 1:
        verdict = _verdict(runs[0])
        return verdict if verdict.startswith("opcheck") else verdict[0].upper() + verdict[1:]
    status = gravest_status(run.status for run in runs)
    if status == 0:
        return _no_fault(runs)
    if status == 1:
        return _faults([run for run in runs if run.status == 1], runs)
    anything = status != 4 or any(run.coverage for run in runs)
    return _NO_ANSWER[status] if anything else "Nothing was checked"


def safety(run: Run) -> str:
    """A known failure or a baseline changes the exit status, but not what the file does."""
    errors = (r for r in run.results if r.verdict == "fail" and r.level == "error")
    if run.status == 1 or any(errors):
        return "no"
    is_compared = run.whole_model and run.whole_model.verdict != "bypass"
    return "yes" if is_compared and not run.status else "unknown"


def shipping(runs: Sequence[Run]) -> str:
    """Whether to ship, for one model's runs. Other reports answer another question."""
    if len({run.model for run in runs}) != 1 or any(run.sweep or run.baseline for run in runs):
        return ""
    safe = ", ".join(run.runtime for run in runs if safety(run) == "yes")
    rest = [run for run in runs if safety(run) != "yes"]
    if not rest:
        return f"It is safe to ship on {safe}."
    if safe:
        return f"It is safe to ship on {safe}, but not on {', '.join(r.runtime for r in rest)}."
    if all(safety(run) == "unknown" for run in rest):
        return "Do not ship it yet: nothing shows that the whole model is right."
    if any(map(_wrote_nothing, rest)):
        return "There is no file to ship."
    if any(run.status for run in rest):
        return "Do not ship it."
    return "Ship it only if you accept its known failures."


def standing(run: Run) -> Standing:
    """Never a pass for a model that is wrong, whatever a baseline or the settings excuse."""
    if run.status == 1:
        return Standing("fail", "regressed" if run.baseline else "fail")
    if summary.has_errors(run):
        return Standing("fail", "still wrong")
    if run.status:
        return Standing("bypass", "not checked")
    marks = set(map(mark_of, run.results))
    mark = next((mark for mark in ("warning", "known") if mark in marks), "pass")
    return Standing(mark, mark)


def whole_model(run: Run) -> str:
    """Completes "The whole model"."""
    model = run.whole_model
    if model and model.rule_id == rules.MODEL_ERROR.id:
        return _does_not_run(model)
    if model is None or not model.compared_on:
        return "was not compared"
    if model.verdict != "pass":
        return "has warnings" if model.level == "warning" else "fails"
    if any(node.verdict == "fail" for node in run.nodes):
        return "hides what is wrong with its nodes, on the inputs tried"
    return f"is close enough for {run.precision.kind}" if run.precision else "matches"


def title_of(result: Result, rule_id: str) -> str:
    """What kind of result it is, in a few words."""
    if rule_id == rules.MODEL_ERROR.id:
        return f"The whole model {_does_not_run(result)}"
    return rules.RULES[rule_id].title if rule_id in rules.RULES else result.reason or rule_id


def node_counts(runs: Sequence[Run]) -> dict[str, int]:
    """By mark, the gravest first."""
    counts = Counter(mark_of(result) for run in runs for result in run.nodes)
    # A compact baseline counts its passes without listing them.
    counts["pass"] = sum(run.node_counts["pass"] for run in runs)
    return summary.tally(counts)


def coverage(counts: dict[str, int]) -> str:
    total = sum(counts.values())
    return summary.percent(total - counts.get("bypass", 0), total)


def coverage_sentence(run: Run) -> str:
    counts = node_counts([run])
    marks = summary.in_words({"pass": 0, "bypass": 0, "fail": 0} | counts)
    nodes = f"{counted(sum(counts.values()), 'node')}: {marks}; coverage {coverage(counts)}."
    return nodes if run.sweep else f"{nodes} The whole model {whole_model(run)}."


def fault_counts(run: Run) -> Counter[str]:
    """By change since the baseline, with one for each fault, however many nodes have it."""
    shown = [group.shown for group in summary.faults(run) if not group.shown.suppression]
    counts = Counter(r.change for r in shown if r.verdict == "fail" or r.change == "lost")
    counts["fixed"] = len(summary.fixed_faults(run))
    return counts


def regression_count(runs: Sequence[Run]) -> int:
    return sum(len(summary.regressions(run)) for run in runs if run.baseline)


def _verdict(run: Run) -> str:
    match run.status:
        case 0:
            return _no_fault_in(run)
        case 1:
            return _fault_in(run)
        case 2:
            return "bad input"
        case 3:
            return "the check is incomplete, because opcheck itself failed"
    if run.interrupted:
        return "interrupted, with no fault found so far"
    if run.unfinished:
        return "the check did not finish"
    if run.not_compared:
        return "the whole model could not be compared"
    return "too little was checked" if run.coverage else "nothing was checked"


def _no_fault_in(run: Run) -> str:
    if run.baseline:
        return "no regression" + ", but it is still wrong" * summary.has_errors(run)
    if any(mark_of(result) == "warning" for result in run.results):
        return "no error found, but see the warnings"
    if any(result.suppression for result in run.results):
        return "no fault found but the known ones"
    is_mended = run.mending and run.mending.changes
    return "mended, and no fault is left" if is_mended else "no fault found"


def _fault_in(run: Run) -> str:
    counting = [result for result in run.results if run.counts_against(result)]
    if all(result.change == "lost" for result in counting):
        return "coverage was lost"
    if run.baseline:
        return _since_the_baseline([run])
    if all(result.level != "error" for result in counting):
        return "there are warnings, and they count"
    if run.sweep:
        return "some operators export wrongly"
    if run.mending:
        return "not every fault could be mended"
    if any(result.rule_id == rules.EXPORT_FAILED.id for result in counting):
        return "the export fails"
    found = {
        each.rule_id for result in counting for each in result.findings if each.level == "error"
    }
    if found - {rules.COSTLY_LAYER.id} == {rules.ANSWERS_CHANGE.id}:
        return "the file changes too many answers to ship"
    wrong = f"the {'file' if run.file else 'export'} is wrong"
    is_late = bool(run.steps and run.steps.first_wrong)
    is_late &= all(each.probe == "steps" for result in counting for each in result.findings)
    return f"{wrong} from step {run.steps.first_wrong} on" if run.steps and is_late else wrong


def _no_fault(runs: Sequence[Run]) -> str:
    if wrong := len({run.model for run in runs if summary.has_errors(run)}):
        verb = "is" if wrong == 1 else "are"
        return f"No regression, but {counted(wrong, 'model')} {verb} still wrong"
    return headline([min(runs, key=lambda run: summary.MARKS.index(standing(run).mark))])


def _faults(wrong: Sequence[Run], runs: Sequence[Run]) -> str:
    if regression_count(runs):
        return _since_the_baseline(runs)
    if any(run.sweep for run in runs):
        ops = {result.op for run in runs for result in run.nodes}
        faulty = {r.op for run in wrong for r in run.results if run.counts_against(r)}
        return f"Faults in {len(faulty):,} of {counted(len(ops), 'op')}"
    if len(models := {run.model for run in runs}) > 1:
        count = len({run.model for run in wrong})
        return f"{count} of {len(models)} exports {'is' if count == 1 else 'are'} wrong"
    where = f" on {', '.join(sorted(run.runtime for run in wrong))}" * (len(wrong) < len(runs))
    return headline([max(wrong, key=summary.has_errors)]) + where


def _since_the_baseline(runs: Sequence[Run]) -> str:
    return f"{counted(regression_count(runs), 'regression')} since the baseline"


def _does_not_run(model: Result) -> str:
    probes = {each.probe for each in model.findings if each.rule_id == rules.MODEL_ERROR.id}
    if "example" in probes or "example" not in model.compared_on:
        return "does not run"
    return "fails at some sizes" if probes == {"shapes"} else "fails on some inputs"


def _wrote_nothing(run: Run) -> bool:
    return run.mending is not None and not run.mending.written
