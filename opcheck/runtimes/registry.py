"""The runtimes that can be asked for by name: opcheck's own, and other packages'."""

import importlib.util
import pkgutil
from collections.abc import Mapping
from typing import TYPE_CHECKING

from opcheck.support.errors import InputError, root_cause, unknown

if TYPE_CHECKING:
    from opcheck.runtimes.protocol import Runtime

ENTRY_POINT_GROUP = "opcheck.runtimes"
OPENVINO_FX = "openvino-fx"
"""The one runtime that takes FX graphs instead of ONNX."""

_BUILT_IN = {
    "onnxruntime": "opcheck.runtimes.onnx_runtime:OnnxRuntime",
    "reference": "opcheck.runtimes.onnx_reference:OnnxReference",
    "openvino": "opcheck.runtimes.openvino.onnx:OpenVinoOnnx",
    OPENVINO_FX: "opcheck.runtimes.openvino.fx:OpenVinoFx",
}


def require_known(name: str) -> str:
    """Where the runtime's class is, as ``module:name``."""
    if name in ("openvino", OPENVINO_FX) and importlib.util.find_spec("openvino") is None:
        raise InputError(
            f"The runtime {name} needs OpenVINO. Install opcheck's openvino extra, or run:"
            " pip install openvino"
        )
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    from importlib.metadata import entry_points

    added = {entry.name: entry.value for entry in entry_points(group=ENTRY_POINT_GROUP)}
    if name not in added:
        raise unknown("runtime", name, [*_BUILT_IN, *added])
    return added[name]


def create(name: str, options: Mapping[str, str]) -> "Runtime":
    place = require_known(name)
    try:
        runtime_class = pkgutil.resolve_name(place)
    except (ImportError, AttributeError) as error:
        raise InputError(f"The runtime {name} cannot be loaded: {root_cause(error)}") from error
    runtime: Runtime = runtime_class(options)
    return runtime
