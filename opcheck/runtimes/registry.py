"""The runtimes that can be asked for by name: opcheck's own, and other packages'.

To add one of opcheck's own, write a ``protocol.Runtime`` in a file here and list it in
``BUILT_IN``. ``onnx_reference.py`` is the shortest example.

- Import the runtime at the top of the file. If that fails, the user gets the ``pip`` command.
- The worker may be another environment's Python 3.10, so import only the standard library, NumPy,
  the runtime, and ``opcheck.runtimes`` and ``opcheck.support`` modules that do the same.
- List nothing that the runtime can or cannot do. opcheck finds that out by trying.
- For reproductions, fill ``Description.plain_code``, and put ``standalone.reproduction`` of it in
  ``reproduction_code``, as ``opencv.py`` does.
- Processes that it starts end with the worker.
"""

import pkgutil
import shlex
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING

from opcheck.support.errors import InputError, root_cause, unknown

if TYPE_CHECKING:
    from opcheck.runtimes.protocol import Runtime

ENTRY_POINT_GROUP = "opcheck.runtimes"
OPENVINO_FX = "openvino-fx"
"""The one runtime that takes FX graphs instead of ONNX."""

BUILT_IN = {
    "onnxruntime": ("onnx_runtime:OnnxRuntime", "onnxruntime"),
    "web": ("web:Web", "onnx"),
    "webgpu": ("webgpu:WebGpu", "onnxruntime onnxruntime-ep-webgpu"),
    "opencv": ("opencv:OpenCv", "opencv-python-headless"),
    "openvino": ("openvino.onnx:OpenVinoOnnx", "openvino"),
    OPENVINO_FX: ("openvino.fx:OpenVinoFx", "openvino torch"),
    "reference": ("onnx_reference:ReferenceRuntime", "onnx"),
}
"""Each one's class in this package, and what pip must install for it."""


def require_known(name: str) -> str:
    """Where the runtime's class is, as ``module:name``."""
    if name in BUILT_IN:
        return f"{__package__}.{BUILT_IN[name][0]}"
    from importlib.metadata import entry_points

    added = {entry.name: entry.value for entry in entry_points(group=ENTRY_POINT_GROUP)}
    if name not in added:
        raise unknown("runtime", name, [*BUILT_IN, *added])
    return added[name]


def create(name: str, options: Mapping[str, str]) -> "Runtime":
    place = require_known(name)
    try:
        runtime_class = pkgutil.resolve_name(place)
    except (ImportError, AttributeError) as error:
        cure = f". {how_to_install(BUILT_IN[name][1])}" if name in BUILT_IN else ""
        raise InputError(
            f"The runtime {name} cannot be loaded: {root_cause(error)}{cure}"
        ) from None
    runtime: Runtime = runtime_class(options)
    return runtime


def how_to_install(packages: str, python: str = sys.executable) -> str:
    return f"Run: {shlex.quote(python)} -m pip install {packages}"
