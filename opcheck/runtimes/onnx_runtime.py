"""ONNX Runtime. Only the worker imports this, with telemetry already switched off."""

import ctypes
import re
from collections.abc import Mapping

import numpy as np
import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors

from opcheck.runtimes.protocol import Array, Description, MissingKernelError, Optimization, Session
from opcheck.support.errors import unknown

_LEVELS: dict[Optimization, ort.GraphOptimizationLevel] = {
    "none": ort.GraphOptimizationLevel.ORT_DISABLE_ALL,
    "basic": ort.GraphOptimizationLevel.ORT_ENABLE_BASIC,
    "default": ort.GraphOptimizationLevel.ORT_ENABLE_ALL,
}
# ONNX element types that ORT's NumPy bridge does not know.
_EXTRA_TYPES = {
    16: "bfloat16",
    17: "float8_e4m3fn",
    18: "float8_e4m3fnuz",
    19: "float8_e5m2",
    20: "float8_e5m2fnuz",
}
_EXTRA_CODES = {name: code for code, name in _EXTRA_TYPES.items()}
_REPRODUCTION = """\
def run(program, inputs):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.{level}
    program.initialize_inference_session(
        lambda model: onnxruntime.InferenceSession(model, options, {providers!r})
    )
    return program(*(x.contiguous() if torch.is_tensor(x) else x for x in inputs))
"""
_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:"
    r"|/\S+\.(?:cc|h):\d+ [^(]*\(.*?\)(?: const)?(?: \[with .*?\])? "
)


class OnnxRuntime:
    def __init__(self, options: Mapping[str, str]) -> None:
        for key in options.keys() - {"providers", "custom_ops_library"}:
            raise unknown("onnxruntime option", key, ["providers", "custom_ops_library"])
        self._providers = options.get("providers", "CPUExecutionProvider").split(",")
        self._library = options.get("custom_ops_library")
        for provider in self._providers:
            if provider not in ort.get_available_providers():
                raise unknown("execution provider", provider, ort.get_available_providers())

    def describe(self) -> Description:
        return Description(
            versions={"onnxruntime": ort.__version__},
            settings={"providers": ",".join(self._providers)},
            lower_optimizations={
                "basic": "graph_optimization_level=ORT_ENABLE_BASIC",
                "none": "graph_optimization_level=ORT_DISABLE_ALL",
            },
            reproduction_code={
                name: _REPRODUCTION.format(level=level.name, providers=self._providers)
                for name, level in _LEVELS.items()
            },
        )

    def load(self, model: bytes | str, optimization: Optimization) -> Session:
        options = ort.SessionOptions()
        options.graph_optimization_level = _LEVELS[optimization]
        options.log_severity_level = 4
        # Hundreds of sessions stay loaded: they must not keep memory or spin on a core.
        options.enable_cpu_mem_arena = False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if self._library:
            options.register_custom_ops_library(self._library)
        try:
            session = ort.InferenceSession(
                model, options, providers=self._providers, enable_fallback=False
            )
        except ort_errors.NotImplemented as error:
            raise MissingKernelError(f"{', '.join(self._providers)}: {_text(error)}") from None
        except Exception as error:
            raise RuntimeError(_text(error)) from None

        def run(feeds: Mapping[str, Array]) -> list[Array]:
            values = {name: _to_ort(array) for name, array in feeds.items()}
            try:
                outputs = session.run_with_ort_values(None, values)
            except Exception as error:
                raise RuntimeError(_text(error)) from None
            return [_from_ort(value) for value in outputs]

        return run


def _text(error: Exception) -> str:
    return _NOISE.sub("", str(error))


def _to_ort(array: Array) -> ort.OrtValue:
    if array.dtype.name in _EXTRA_CODES:
        bits = array.view(f"u{array.itemsize}")
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, _EXTRA_CODES[array.dtype.name])
    return ort.OrtValue.ortvalue_from_numpy(array)


def _from_ort(value: ort.OrtValue) -> Array:
    name = _EXTRA_TYPES.get(value.element_type())
    if name is None:
        return np.asarray(value.numpy())
    import ml_dtypes  # Importing it takes longer than all the rest of the worker's start.

    dtype = getattr(ml_dtypes, name)
    content = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return np.frombuffer(content, dtype).reshape(value.shape())
