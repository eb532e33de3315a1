"""What to compare with what."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opcheck.results.base import Location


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

    @property
    def is_against_itself(self) -> bool:
        """Then the question is whether a runtime gives what plain ONNX Runtime does."""
        return isinstance(self.reference, Path) and self.reference == self.path
