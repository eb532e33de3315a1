"""Runs to SARIF 2.1.0."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePath
from typing import Any
from urllib.parse import quote

import attrs
import msgspec
import sarif_om as om
from msgspec.structs import replace

from opcheck.reporting.sarif import format as sarif_format
from opcheck.results.base import Location
from opcheck.results.identity import KEY, fault_of, fingerprints, place_of
from opcheck.results.records import Result, Run
from opcheck.results.rules import RULES, Rule
from opcheck.version import __version__


@sarif_format.collector_paused()
def encode(runs: Iterable[Run]) -> bytes:
    return encode_log([_run(run) for run in runs])


def encode_log(runs: list[om.Run]) -> bytes:
    log = om.SarifLog(version="2.1.0", schema_uri=sarif_format.SCHEMA, runs=runs)
    return msgspec.json.encode(log_to_json(log)) + b"\n"


def log_to_json(value: Any) -> Any:
    """sarif-om objects as JSON data. Dictionaries are taken to be JSON data already."""
    if isinstance(value, list):
        return [log_to_json(item) for item in value]
    cls: Any = type(value)
    if cls in (str, dict, int) or not attrs.has(cls):
        return value
    return {
        key: log_to_json(item)
        for name, key, default in _fields(cls)
        if (item := getattr(value, name)) is not None
        # Readers disagree on the defaults of these two, so they are always written.
        and (item != default or key in ("kind", "level"))
    }


@functools.cache
def _fields(cls: Any) -> list[tuple[str, str, Any]]:
    return [
        (
            field.name,
            field.metadata["schema_property_name"],
            field.default.factory() if hasattr(field.default, "factory") else field.default,
        )
        for field in attrs.fields(cls)
    ]


def tool(results: Iterable[Result]) -> om.Tool:
    rule_ids = sorted({result.rule_id for result in results} & RULES.keys())
    driver = om.ToolComponent(
        name=sarif_format.TOOL,
        version=__version__,
        semantic_version=__version__,
        rules=[_rule(RULES[rule_id]) for rule_id in rule_ids],
    )
    return om.Tool(driver=driver)


def _run(run: Run) -> om.Run:
    results = (*run.results, *(run.baseline.fixed if run.baseline else ()))
    invocation = om.Invocation(
        execution_successful=not (run.errors or run.input_error or run.unfinished),
        tool_execution_notifications=notifications(run.errors),
        tool_configuration_notifications=notifications(filter(None, [run.input_error])),
    )
    baseline = run.baseline and replace(run.baseline, fixed=())
    properties = msgspec.to_builtins(
        replace(run, results=(), errors=(), input_error="", root="", baseline=baseline)
    )
    root = {"uri": Path(run.root).as_uri().removesuffix("/") + "/"} if run.root else None
    return om.Run(
        tool=tool(results),
        automation_details=om.RunAutomationDetails(id=f"opcheck/{run.model}/{run.runtime}/"),
        invocations=[invocation],
        original_uri_base_ids={sarif_format.ROOT: root} if root else None,
        results=list(_results(results, run)),
        properties={"formatVersion": sarif_format.FORMAT_VERSION, **properties, "seed": run.seed},
    )


def _rule(rule: Rule) -> om.ReportingDescriptor:
    return om.ReportingDescriptor(
        id=rule.id,
        name=rule.name.title().replace("-", ""),
        short_description=om.MultiformatMessageString(text=f"{rule.title}."),
        # The viewer never shows help, so the full description repeats it.
        full_description=om.MultiformatMessageString(text=f"{rule.title}. {rule.help}"),
        help=om.MultiformatMessageString(text=rule.help),
        default_configuration=om.ReportingConfiguration(level=rule.level),
    )


def notifications(texts: Iterable[str]) -> list[om.Notification] | None:
    return [om.Notification(level="error", message=message(text)) for text in texts] or None


def _results(results: Sequence[Result], run: Run) -> Iterator[om.Result]:
    # The format wants suppressions, and baseline states, on every result of a run or on none.
    any_suppressed = any(result.suppression for result in results)
    identities = ((run.model, run.runtime, *fault_of(r), *place_of(r)) for r in results)
    for result, fingerprint in zip(results, fingerprints(identities), strict=True):
        written = _result(result, run.root)
        written.partial_fingerprints = {KEY: fingerprint}
        if run.baseline:
            written.baseline_state = sarif_format.BASELINE_STATES.get(result.change, "unchanged")
        if result.suppression:
            known = om.Suppression(kind="external", justification=result.suppression)
            written.suppressions = [known]
        elif any_suppressed:
            written.suppressions = []
        yield written


def _result(result: Result, root: str) -> om.Result:
    properties = msgspec.to_builtins(replace(result, location=None, stack=(), message=""))
    del properties["ruleId"]
    properties.pop("level", None)
    details = {key: properties.pop(key) for key in sarif_format.DETAIL_KEYS if key in properties}
    if details:
        properties[sarif_format.DETAILS] = details

    frames = [om.StackFrame(location=_location(frame, root)) for frame in result.stack]
    suspects = result.findings[0].suspect_locations if result.findings else ()
    return om.Result(
        rule_id=result.rule_id,
        kind=sarif_format.KINDS[result.verdict],
        level=result.level,
        message=message(result.message),
        locations=[_location(result.location, root)] if result.location else None,
        related_locations=[_location(place, root) for place in dict.fromkeys(suspects)] or None,
        stacks=[om.Stack(message=message("Python stack"), frames=frames)] if frames else None,
        properties=properties,
    )


@functools.lru_cache(maxsize=4096)
def _location(location: Location, root: str) -> Any:
    """As JSON data already, since many nodes and stacks share each line."""
    snippet = om.ArtifactContent(text=location.code) if location.code else None
    function = om.LogicalLocation(name=location.function, kind="function")
    written = om.Location(
        physical_location=om.PhysicalLocation(
            artifact_location=_artifact(location.path, root),
            region=om.Region(start_line=location.line, snippet=snippet),
        ),
        logical_locations=[function] if location.function else None,
    )
    return log_to_json(written)


def _artifact(name: str, root: str) -> om.ArtifactLocation:
    path = PurePath(name)
    if root and path.is_relative_to(root):
        relative = quote(path.relative_to(root).as_posix())
        return om.ArtifactLocation(uri=relative, uri_base_id=sarif_format.ROOT)
    return om.ArtifactLocation(uri=Path(path).as_uri() if path.is_absolute() else quote(name))


def message(text: str) -> om.Message:
    return om.Message(text=text.replace("{", "{{").replace("}", "}}"))
