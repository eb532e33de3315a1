"""SARIF's locations, stacks and quick fixes."""

import functools
from collections.abc import Sequence
from typing import Any

import sarif_om as om

from opcheck.reporting import source
from opcheck.reporting.sarif.format import ROOT
from opcheck.reporting.sarif.objects import message, to_json
from opcheck.results.base import Location
from opcheck.results.cures import Cure
from opcheck.results.mending import Change
from opcheck.support import paths

# VS Code lists a result that has no location at line 1 of every file.
NOWHERE = {"physicalLocation": {"artifactLocation": {"uri": ""}}}


@functools.lru_cache(maxsize=4096)
def location(place: Location, root: str, *, captioned: bool = False) -> Any:
    """As JSON data already, since many nodes and stacks share each line."""
    snippet = om.ArtifactContent(text=place.code) if place.code else None
    function = om.LogicalLocation(name=place.function, kind="function")
    written = om.Location(
        physical_location=om.PhysicalLocation(
            artifact_location=_artifact(place.path, root),
            region=om.Region(start_line=place.line, snippet=snippet),
        ),
        logical_locations=[function] if place.function else None,
        message=message(place.code) if captioned and place.code else None,
    )
    return to_json(written)


def stack(frames: tuple[Location, ...], root: str) -> om.Stack:
    rows = [om.StackFrame(location=location(frame, root, captioned=True)) for frame in frames]
    return om.Stack(message=message("Python stack"), frames=rows)


def quick_fix(cure: Cure, root: str) -> om.Fix | None:
    if not (cure.line and cure.new_code and (lines := source.lines_of(cure.line))):
        return None
    indent = lines[cure.line.line - 1].index(cure.line.code)
    # Editors count columns in UTF-16.
    width = len(cure.line.code.encode("utf-16-le")) // 2
    region = om.Region(start_line=cure.line.line, start_column=indent + 1)
    region.end_column = indent + 1 + width
    edit = om.Replacement(
        deleted_region=region, inserted_content=om.ArtifactContent(text=cure.new_code)
    )
    change = om.ArtifactChange(
        artifact_location=_artifact(cure.line.path, root), replacements=[edit]
    )
    return om.Fix(description=message(f"Use {cure.change}"), artifact_changes=[change])


def rewrite(changes: Sequence[Change], root: str) -> om.Fix | None:
    """One fix for all, since the model exports only with all of them."""
    files: dict[str, list[om.Replacement]] = {}
    for edit in dict.fromkeys(edit for change in changes for edit in change.edits):
        end = edit.line + edit.code.count("\n")
        region = om.Region(start_line=edit.line, start_column=1, end_line=end, end_column=1)
        content = om.ArtifactContent(text=edit.new_code)
        if edit.code or edit.new_code:  # A redacted log has neither.
            replacement = om.Replacement(deleted_region=region, inserted_content=content)
            files.setdefault(edit.path, []).append(replacement)
    edited = [
        om.ArtifactChange(artifact_location=_artifact(path, root), replacements=replacements)
        for path, replacements in files.items()
    ]
    description = message("Rewrite the model so that it exports")
    return om.Fix(description=description, artifact_changes=edited) if edited else None


def _artifact(name: str, root: str) -> om.ArtifactLocation:
    if relative := paths.inside(name, root):
        return om.ArtifactLocation(uri=paths.to_uri(relative), uri_base_id=ROOT)
    return om.ArtifactLocation(uri=paths.to_uri(name))
