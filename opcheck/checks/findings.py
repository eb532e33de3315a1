"""The parts of a run, gathered as the checks go, so that an error of opcheck's loses nothing."""

from dataclasses import dataclass, field

from opcheck.results.records import GraphNode, Result


@dataclass
class Findings:
    versions: dict[str, str]
    runtime_settings: dict[str, str] = field(default_factory=dict)
    results: list[Result] = field(default_factory=list)
    graph: tuple[GraphNode, ...] = ()
    errors: list[str] = field(default_factory=list)
    input_error: str = ""
    attachments: dict[str, bytes] = field(default_factory=dict)
