"""Putting a script that shows a failure into the report."""

from collections.abc import Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from opcheck.checks.record import RunRecord
from opcheck.config.options import Tolerance
from opcheck.locate.failure import key_of
from opcheck.repro import folder
from opcheck.repro.script import Script
from opcheck.results import messages, rules
from opcheck.results.records import Finding, Result
from opcheck.runtimes.protocol import Optimization

PRIVATE = "Only values from your model show it, so the folder holds some: look before sharing."
FROZEN = "It runs the saved ONNX, so it shows a mended runtime but not a mended exporter."


@dataclass(frozen=True)
class Reproduction:
    """A folder beside the log, or only a note on why there is none."""

    folder: str = ""
    note: str = ""


def keep(
    record: RunRecord,
    title: str,
    finding: Finding,
    script: Script,
    level: Optimization,
    tolerance: Tolerance,
    notes: list[str],
) -> Reproduction:
    name, files = folder.render(
        title,
        finding,
        script.code,
        script.files,
        runner=record.runtime.reproduction_code[level],
        tolerance=tolerance,
        versions=record.versions,
        notes=notes,
        seconds=record.options.timeout if finding.rule_id == rules.TIMEOUT.id else None,
    )
    record.attachments.update({f"{name}/{file}": data for file, data in files.items()})
    return Reproduction(name, " ".join(notes))


def attach(written: Mapping[tuple[object, ...], Reproduction], record: RunRecord) -> None:
    """``written`` is by the key of the failures that each stands for."""

    def completed(result: Result) -> Result:
        findings = tuple(
            replace(finding, reproduction=found.folder, reproduction_note=found.note)
            if (found := written.get(key_of(result.op, finding)))
            else finding
            for finding in result.findings
        )
        result = replace(result, findings=findings)
        return replace(result, message=messages.fail_message(result)) if findings else result

    record.results[:] = map(completed, record.results)
