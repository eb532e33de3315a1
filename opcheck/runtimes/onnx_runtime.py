"""ONNX Runtime. Only the worker imports this, with telemetry already switched off."""

import contextlib
import ctypes
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors
from onnxruntime.datasets import get_example

from opcheck.runtimes.protocol import (
    THREADS,
    Array,
    Description,
    MissingKernelError,
    Optimization,
    Placed,
    RuntimeFailure,
    Session,
)
from opcheck.runtimes.providers import CPU, Provider, Providers, clash_of_packages
from opcheck.support.errors import InputError, one_line, unknown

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
{library}\
    program.initialize_inference_session(
        lambda model: onnxruntime.InferenceSession(model, options, {providers!r})
    )
    return program(*(x.contiguous() if torch.is_tensor(x) else x for x in inputs))
"""
_PLAIN = """\
def infer(path, feeds):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.{level}
{library}\
    return onnxruntime.InferenceSession(path, options, {providers!r}).run(None, feeds)
"""
_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:"
    r"|/\S+\.(?:cc|h):\d+ [^(]*\(.*?\)(?: const)?(?:::<lambda\(\)>)?(?: \[with .*?\])? "
)
_PROBE_FEEDS = {"X": np.ones((3, 2), np.float32)}
_OPTIONS = ("providers", "custom_ops_library")


class OnnxRuntime:
    """Refuses a provider or a library that is not really there, before any node is blamed."""

    def __init__(self, options: Mapping[str, str]) -> None:
        for key in options:
            if key not in _OPTIONS and "." not in key:
                raise unknown("onnxruntime option", key, [*_OPTIONS, "PROVIDER.OPTION"])
        own = {key: value for key, value in options.items() if "." in key}
        self._providers = Providers(options.get("providers", CPU), own)
        self._library = options.get("custom_ops_library")
        try:
            self._session_options("none")
        except Exception as error:
            raise InputError(f"custom_ops_library cannot be loaded: {_text(error)}") from None
        self._probe = None
        if str(self._providers) != CPU:
            self._probe = self._providers.require_started(self._start_probe)

    def describe(self) -> Description:
        return Description(
            versions={"onnxruntime": ort.__version__},
            settings=self._providers.settings(),
            lower_optimizations={
                "basic": "graph_optimization_level=ORT_ENABLE_BASIC",
                "none": "graph_optimization_level=ORT_DISABLE_ALL",
            },
            reproduction_code=self._code(_REPRODUCTION),
            plain_code=self._code(_PLAIN),
            caveats=tuple(filter(None, [clash_of_packages()])),
        )

    def _code(self, template: str) -> dict[Optimization, str]:
        library = self._library and os.path.abspath(self._library)
        return {
            name: template.format(
                level=level.name,
                library=f"    options.register_custom_ops_library({library!r})\n" * bool(library),
                providers=[
                    (provider, found) if found else provider
                    for provider, found in self._providers.listed(exact=name == "none")
                ],
            )
            for name, level in _LEVELS.items()
        }

    def load(self, model: bytes | str, optimization: Optimization) -> Session:
        # A single node is held to its own dtype, whatever precision the model is run at.
        is_node = isinstance(model, bytes) and optimization == "none"
        providers = self._providers.listed(exact=is_node)
        session, ran_on = None, ""
        if optimization == "none" and not self._providers.prefers_cpu:
            session = self._without_cpu(model, providers)
            ran_on = "" if session else "CPU"
        try:
            session = session or self._start(model, self._session_options(optimization), providers)
        except ort_errors.NotImplemented as error:
            raise MissingKernelError(f"{self._providers}: {_text(error)}") from None
        except Exception as error:
            raise self._failure(error) from None

        has_containers = any(each.type.startswith(("seq", "map")) for each in session.get_outputs())

        def run(feeds: Mapping[str, Array]) -> list[Array]:
            values = {name: _to_ort(array) for name, array in feeds.items()}
            try:
                if has_containers:
                    return list(session.run(None, values))
                outputs = session.run_with_ort_values(None, values)
            except Exception as error:
                raise self._failure(error) from None
            return [_from_ort(value) for value in outputs]

        return Placed(run, ran_on)

    def _start(
        self, model: bytes | str, options: ort.SessionOptions, providers: list[Provider]
    ) -> ort.InferenceSession:
        session = ort.InferenceSession(model, options, providers=providers, enable_fallback=False)
        session.disable_fallback()  # Older releases do not know the argument.
        return session

    def _session_options(self, optimization: Optimization) -> ort.SessionOptions:
        options = ort.SessionOptions()
        options.graph_optimization_level = _LEVELS[optimization]
        options.log_severity_level = 4
        # Hundreds of sessions stay loaded: they must not keep memory or spin on a core.
        options.enable_cpu_mem_arena = False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.intra_op_num_threads = int(os.environ.get(THREADS, 0))
        if self._library:
            options.register_custom_ops_library(self._library)
        return options

    def _without_cpu(self, model: bytes | str, providers: list[Provider]) -> Any:
        """None if any of the model needs the CPU."""
        options = self._session_options("none")
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        with contextlib.suppress(Exception):
            return self._start(model, options, [each for each in providers if each[0] != CPU])
        return None

    def _start_probe(self) -> ort.InferenceSession:
        providers = self._providers.listed(exact=False)
        try:
            session = self._start(
                get_example("mul_1.onnx"), self._session_options("none"), providers
            )
            session.run(None, _PROBE_FEEDS)
        except Exception as error:
            raise RuntimeError(_text(error)) from None
        return session

    def _failure(self, error: Exception) -> Exception:
        """Some errors leave a GPU unusable for the process. As a crash, they get a new worker."""
        try:
            if self._probe:
                self._probe.run(None, _PROBE_FEEDS)
        except Exception:
            return RuntimeFailure("crash", one_line(f"the device stopped working: {_text(error)}"))
        return RuntimeError(_text(error))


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
