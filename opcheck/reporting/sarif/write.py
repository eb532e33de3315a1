"""Runs to SARIF 2.1.0."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import msgspec
import sarif_om as om
from msgspec.structs import replace

from opcheck.reporting.sarif import format as sarif_format
from opcheck.reporting.sarif import places
from opcheck.reporting.sarif.objects import encode_log, message, notifications, tool
from opcheck.reporting.summary import shortened
from opcheck.results.base import Location
from opcheck.results.identity import KEY, fault_of, fingerprints, place_of
from opcheck.results.messages import plain
from opcheck.results.records import Result, Run

_LONGEST_DETAIL = 72
_PROSE = {
    *("onnx", "summary", "detail", "quotedError", "advice"),
    *("attribution", "attributionError", "reproductionNote"),
}
_ROOT = {"description": {"text": "The working directory of the check."}}


@sarif_format.collector_paused()
def encode(runs: Iterable[Run], scripts: Mapping[str, str] | None = None) -> bytes:
    """``scripts`` has the path of each reproduction's script, by its folder."""
    runs = list(runs)
    return encode_log([_run(run, len(runs) > 1, scripts or {}) for run in runs])


def _run(run: Run, is_one_of_many: bool, scripts: Mapping[str, str]) -> om.Run:
    results = (*run.results, *(run.baseline.fixed if run.baseline else ()))
    invocation = om.Invocation(
        execution_successful=not (run.errors or run.input_error or run.unfinished),
        tool_execution_notifications=notifications(run.errors),
        tool_configuration_notifications=notifications(filter(None, [run.input_error])),
    )
    baseline = run.baseline and replace(run.baseline, fixed=())
    properties = msgspec.to_builtins(
        replace(run, results=(), errors=(), input_error="", baseline=baseline)
    )
    return om.Run(
        tool=tool(results),
        automation_details=om.RunAutomationDetails(id=f"opcheck/{run.model}/{run.runtime}/"),
        invocations=[invocation],
        # With no uri, an editor opens the files of its own workspace, not the original's.
        original_uri_base_ids={sarif_format.ROOT: _ROOT} if run.root else None,
        column_kind="utf16CodeUnits",
        results=list(_results(results, run, is_one_of_many, scripts)),
        properties={"formatVersion": sarif_format.FORMAT_VERSION, **properties, "seed": run.seed},
    )


def _results(
    results: Sequence[Result], run: Run, is_one_of_many: bool, scripts: Mapping[str, str]
) -> Iterator[om.Result]:
    # The format wants suppressions, and baseline states, on every result of a run or on none.
    any_suppressed = any(result.suppression for result in results)
    identities = ((run.model, run.runtime, *fault_of(r), *place_of(r)) for r in results)
    whose = f"{run.model} on {run.runtime}" if is_one_of_many else ""
    for result, fingerprint in zip(results, fingerprints(identities), strict=True):
        written = _result(result, run.root, whose, scripts)
        written.partial_fingerprints = {KEY: fingerprint}
        if result.mended and result.scope == "model" and run.mending:
            rewrite = places.rewrite(run.mending.changes, run.root)
            written.fixes = [rewrite] if rewrite else written.fixes
        if run.baseline:
            written.baseline_state = sarif_format.BASELINE_STATES.get(result.change, "unchanged")
        if result.suppression:
            known = om.Suppression(kind="external", justification=result.suppression)
            written.suppressions = [known]
        elif any_suppressed:
            written.suppressions = []
        yield written


def _result(result: Result, root: str, whose: str, scripts: Mapping[str, str]) -> om.Result:
    properties = msgspec.to_builtins(replace(result, location=None, stack=(), message=""))
    del properties["ruleId"]
    level = properties.pop("level", "none")
    if result.verdict == "fail" and (result.suppression or result.change == "fixed"):
        # An editor marks by level alone, and these must not stay red.
        properties[sarif_format.FAIL_LEVEL], level = level, "note"

    suspects = result.findings[0].suspect_locations if result.findings else ()
    related = [places.location(place, root) for place in dict.fromkeys(suspects)]
    folders = dict.fromkeys(f.reproduction for f in result.findings if f.reproduction in scripts)
    links = ""
    for number, folder in enumerate(folders, 1):
        related.append({"id": number, **places.location(Location(scripts[folder], 1), root)})
        links += f"\n[Open {folder}/repro.py]({number})"

    label = _label(result, whose)
    verdict, colon, rest = result.message.partition(":")
    text = message(f"{verdict}{label}{colon}{rest}{links}")
    unseen: dict[str, Any] = {"label": label, "links": links}
    details = {key: properties.pop(key) for key in sarif_format.DETAIL_KEYS if key in properties}
    if details:
        properties[sarif_format.DETAILS] = shown = _narrow(details)
        unseen[sarif_format.DETAILS] = details if shown != details else None
    text.properties = {key: value for key, value in unseen.items() if value} or None
    cures = dict.fromkeys(cure for finding in result.findings for cure in finding.cures)
    return om.Result(
        rule_id=result.rule_id,
        kind=sarif_format.KINDS[result.verdict],
        level=level,
        message=text,
        locations=[places.location(result.location, root) if result.location else places.NOWHERE],
        related_locations=related or None,
        stacks=[places.stack(result.stack, root)] if result.stack else None,
        fixes=[fix for cure in cures if (fix := places.quick_fix(cure, root))] or None,
        properties=properties,
    )


def _label(result: Result, whose: str) -> str:
    """An editor lists the results of all runs together, and shows nothing but their messages."""
    change = "" if result.change == "unchanged" else result.change
    words = ", ".join(filter(None, ["known" if result.suppression else change, whose]))
    return f" ({plain(words)})" if words and result.verdict != "pass" else ""


def _narrow(value: Any, key: str = "") -> Any:
    """VS Code does not wrap a text inside an object, and widens its whole tab instead."""
    if isinstance(value, dict):
        return {name: _narrow(item, name) for name, item in value.items()}
    if isinstance(value, tuple | list):
        return type(value)(map(_narrow, value))
    return shortened(value, _LONGEST_DETAIL) if key in _PROSE else value
