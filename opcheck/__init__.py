"""Tells you whether a PyTorch to ONNX export is right, and if not, which op and which line.

The names in ``__all__`` are the public API. Submodules are private.
"""

from opcheck.api import check, export
from opcheck.compiling import CompileError, compile_openvino
from opcheck.drawing import draw
from opcheck.errors import InputError
from opcheck.old_flag import ExportOptions, dynamo_export
from opcheck.options import Options
from opcheck.report import Report
from opcheck.results import Result, Run
from opcheck.version import __version__
from opcheck.watching import watch

__all__ = [
    "CompileError",
    "ExportOptions",
    "InputError",
    "Options",
    "Report",
    "Result",
    "Run",
    "__version__",
    "check",
    "compile_openvino",
    "draw",
    "dynamo_export",
    "export",
    "watch",
]
