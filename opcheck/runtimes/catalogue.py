"""The runtimes that can be asked for by name."""

import pkgutil
from collections.abc import Mapping
from typing import TYPE_CHECKING

from opcheck.errors import unknown

if TYPE_CHECKING:
    from opcheck.runtimes.protocol import Runtime

_RUNTIMES = {
    "onnxruntime": "opcheck.runtimes.onnx_runtime:OnnxRuntime",
    "reference": "opcheck.runtimes.reference:Reference",
}


def require_known(name: str) -> None:
    if name not in _RUNTIMES:
        raise unknown("runtime", name, _RUNTIMES)


def create(name: str, options: Mapping[str, str]) -> "Runtime":
    require_known(name)
    runtime: Runtime = pkgutil.resolve_name(_RUNTIMES[name])(options)
    return runtime
