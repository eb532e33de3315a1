"""What is to be checked."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from opcheck.exporter.steps import Exporter
from opcheck.results.base import Location


@dataclass(frozen=True)
class Subject:
    model: Any
    """A module, or an exported program where there is none."""
    args: Any
    exporter: Exporter
    origin: Location | None
    """Where to point when a result has no line of its own."""
    exported: torch.onnx.ONNXProgram | Exception | None
    """What the export returned or raised. None if no runtime needs ONNX."""
    file: Path | None = None
    """Where it was saved, weights included."""
