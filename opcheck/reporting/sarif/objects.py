"""What every log that opcheck writes is made of, and sarif-om's objects as JSON."""

import functools
from collections.abc import Iterable
from typing import Any

import attrs
import sarif_om as om

from opcheck.reporting.sarif import format as sarif_format
from opcheck.results.records import Result
from opcheck.results.rules import RULES, Rule
from opcheck.support import json_text
from opcheck.version import __version__


def encode_log(runs: list[om.Run]) -> bytes:
    log = om.SarifLog(version="2.1.0", schema_uri=sarif_format.SCHEMA, runs=runs)
    return json_text.encode(to_json(log)) + b"\n"


def to_json(value: Any) -> Any:
    """sarif-om objects as JSON data. Dictionaries are taken to be JSON data already."""
    if isinstance(value, list):
        return [to_json(item) for item in value]
    cls: Any = type(value)
    if cls in (str, dict, int) or not attrs.has(cls):
        return value
    return {
        key: to_json(item)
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


def notifications(texts: Iterable[str], level: str = "error") -> list[om.Notification] | None:
    return [om.Notification(level=level, message=message(text)) for text in texts] or None


def message(text: str) -> om.Message:
    return om.Message(text=text.replace("{", "{{").replace("}", "}}"))
