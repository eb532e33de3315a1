"""Tells you whether a PyTorch to ONNX export is right, and if not, which op and which line.

The names in ``__all__`` are the public API. Submodules are private.
"""

from opcheck.api.compiling import CompileError, compile_openvino
from opcheck.api.drawing import draw
from opcheck.api.flag import export
from opcheck.api.functions import check, compare, fix, register_container
from opcheck.api.legacy import ExportOptions, dynamo_export
from opcheck.api.scripts.watching import watch
from opcheck.config.options import Options
from opcheck.report import Report
from opcheck.results.records import Result, Run
from opcheck.support.errors import InputError
from opcheck.version import __version__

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
    "compare",
    "compile_openvino",
    "draw",
    "dynamo_export",
    "export",
    "fix",
    "register_container",
    "watch",
]
