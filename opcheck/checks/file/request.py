"""What to compare with what."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opcheck.results.base import Location

if TYPE_CHECKING:
    from opcheck.models.hub.as_file import FilePart
    from opcheck.models.hub.pretrained import Pretrained

NEEDS_INPUTS = "An agreement is measured on real inputs. Give them as inputs."


@dataclass(frozen=True)
class FileCheck:
    """An ONNX file, and the reference and example inputs to hold it against."""

    reference: Any
    """A module, an ``ExportedProgram``, or the path of an ONNX file, which may be the same one."""
    args: Any
    kwargs: dict[str, Any] | None
    path: Path
    name: str
    origin: Location | None = None
    traced: bool = False
    """The TorchScript exporter has just written it, so nothing is reordered or left out."""
    pretrained: "Pretrained | None" = None
    """If that made the example."""
    part: "FilePart | None" = None
    """What the file computes of a transformers model, unless that is the call itself."""
    own: Mapping[Any, Any] = field(default_factory=dict)
    """What the files that run before it gave for the example, by the roles of its inputs."""

    @property
    def is_against_itself(self) -> bool:
        """Then the question is whether a runtime gives what plain ONNX Runtime does."""
        return isinstance(self.reference, Path) and self.reference == self.path
