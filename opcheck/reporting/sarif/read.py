"""SARIF logs that opcheck wrote, back to runs."""

import functools
import json
from pathlib import Path
from typing import Any

import msgspec

from opcheck.reporting.sarif import format as sarif_format
from opcheck.reporting.sarif.older import migrated, with_exclusion
from opcheck.results.records import Run
from opcheck.support import paths
from opcheck.support.errors import InputError
from opcheck.support.files import read_within

_path = functools.lru_cache(maxsize=1024)(paths.from_uri)


class _Options(msgspec.Struct):
    """Those of a run's options that its status, and a comparison, depend on."""

    probes: tuple[str, ...] = ()
    fail_on: str = "error"
    min_coverage: float = 0.0


@sarif_format.collector_paused()
def read(path: Path) -> tuple[Run, ...]:
    try:
        return _runs(path)
    except MemoryError:
        raise InputError(f"{path} is too large for the memory that there is.") from None


def _runs(path: Path) -> tuple[Run, ...]:
    content = read_within(path, sarif_format.MOST_MEGABYTES)
    try:
        log = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is truncated or not JSON: {error}.") from error
    if not isinstance(log, dict) or not isinstance(log.get("runs"), list):
        raise InputError(f"{path} is not a SARIF log: it has no list of runs.")
    try:
        return tuple(_run(run, path) for run in log["runs"])
    except KeyError as error:
        raise InputError(f"{path} is damaged: the key {error} is missing.") from error
    except InputError:
        raise
    except (msgspec.ValidationError, ValueError, TypeError, AttributeError, IndexError) as error:
        raise InputError(f"{path} is damaged: {error}.") from error


def _run(run: dict[str, Any], path: Path) -> Run:
    tool = run["tool"]["driver"]["name"]
    if tool != sarif_format.TOOL:
        raise InputError(f"{path} was written by {tool}, not by opcheck.")
    if "properties" not in run:
        raise InputError(f"{path} lacks opcheck's own data, as a log for code scanning does.")
    version = run["properties"]["formatVersion"]
    if not isinstance(version, int | float):
        raise InputError(f"{path} is damaged: its formatVersion, {version!r}, is not a number.")
    if version > sarif_format.FORMAT_VERSION:
        raise InputError(
            f"{path} has log format {version}, which is newer than this opcheck's"
            f" ({sarif_format.FORMAT_VERSION}). Upgrade opcheck to read it."
        )
    base = run.get("originalUriBaseIds", {}).get(sarif_format.ROOT, {})
    root = _path(base["uri"]) if "uri" in base else run["properties"].get("root", "")
    invocation = run["invocations"][0]
    results = [_result(result, root) for result in run["results"]]
    fields = {
        **run["properties"],
        "root": root,
        "results": [result for result in results if result.get("change") != "fixed"],
        "errors": [_text(note) for note in invocation.get("toolExecutionNotifications", ())],
        "inputError": " ".join(map(_text, invocation.get("toolConfigurationNotifications", ()))),
    }
    if "baseline" in fields:
        fields["baseline"]["fixed"] = [each for each in results if each.get("change") == "fixed"]
    loaded = msgspec.convert(fields, Run)
    msgspec.convert(loaded.options, _Options)
    # Format 1 gained fields for its facts without a new number, and marked that by a key.
    loaded = loaded if version > 1 or fields.get("structured") else migrated(loaded)
    return loaded if version > 1 else with_exclusion(loaded)


def _result(result: dict[str, Any], root: str) -> dict[str, Any]:
    fields: dict[str, Any] = result["properties"]
    unseen = result["message"].get("properties", {})
    fields.update(unseen.get(sarif_format.DETAILS) or fields.get(sarif_format.DETAILS, {}))
    text = _text(result).replace(unseen.get("label", ""), "", 1)
    fields.update(
        ruleId=result["ruleId"],
        level=fields.get(sarif_format.FAIL_LEVEL, result["level"]),
        message=text.removesuffix(unseen.get("links", "")),
    )
    if result.get("locations") and "region" in result["locations"][0]["physicalLocation"]:
        fields["location"] = _location(result["locations"][0], root)
    if result.get("stacks"):
        frames = result["stacks"][0]["frames"]
        fields["stack"] = [_location(frame["location"], root) for frame in frames]
    return fields


def _location(location: dict[str, Any], root: str) -> dict[str, Any]:
    physical = location["physicalLocation"]
    return {
        "path": _path(physical["artifactLocation"]["uri"], root),
        "line": physical["region"]["startLine"],
        "code": physical["region"].get("snippet", {}).get("text", ""),
        "function": location.get("logicalLocations", [{}])[0].get("name", ""),
    }


def _text(holder: dict[str, Any]) -> str:
    text: str = holder["message"]["text"]
    return text.replace("{{", "{").replace("}}", "}")
