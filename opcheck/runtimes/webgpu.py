"""ONNX Runtime's WebGPU provider, which computes float16 in float16."""

import os
from collections.abc import Mapping
from dataclasses import replace
from importlib import metadata

import onnxruntime as ort
import onnxruntime_ep_webgpu as plugin

from opcheck.runtimes import standalone
from opcheck.runtimes.onnx_runtime import OnnxRuntime
from opcheck.runtimes.protocol import Description
from opcheck.runtimes.providers import Provider
from opcheck.support.errors import InputError, one_line

_SOFTWARE = "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"
_PLAIN = """\
def infer(path, feeds):
    import os

    os.environ.setdefault("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")
    import onnxruntime
    import onnxruntime_ep_webgpu as plugin

    onnxruntime.register_execution_provider_library("webgpu", plugin.get_library_path())
    devices = [d for d in onnxruntime.get_ep_devices() if d.ep_name == plugin.get_ep_name()]
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.{level}
    options.add_provider_for_devices(devices[:1], {providers[0][1]!r})
    return onnxruntime.InferenceSession(path, options).run(None, feeds)
"""
_NO_ADAPTER = (
    "On Linux, WebGPU needs Vulkan's loader and a recent driver. Without a GPU, run:"
    " micromamba create -p ./vulkan -c conda-forge mesa-lavapipe libvulkan-loader"
    " && export LD_LIBRARY_PATH=$PWD/vulkan/lib"
)


class WebGpu(OnnxRuntime):
    """The options are the provider's own, such as ``preferredLayout``."""

    def __init__(self, options: Mapping[str, str]) -> None:
        os.environ.setdefault(_SOFTWARE, "1")
        name = plugin.get_ep_name()
        try:
            ort.register_execution_provider_library("webgpu", plugin.get_library_path())
            self._devices = [each for each in ort.get_ep_devices() if each.ep_name == name][:1]
        except Exception as error:
            raise InputError(f"The WebGPU provider does not load: {one_line(str(error))}") from None
        if not self._devices:
            raise InputError(f"ONNX Runtime finds no WebGPU adapter. {_NO_ADAPTER}")
        # Left alone, one bad shader is only logged, and its output is whatever the buffer held.
        own = {"validationMode": "full", **options}
        try:
            super().__init__({"providers": name, **{f"{name}.{k}": v for k, v in own.items()}})
        except InputError as error:
            raise InputError(f"{error} {_NO_ADAPTER * (not options)}".strip()) from None

    def describe(self) -> Description:
        found, plain = super().describe(), self._code(_PLAIN)
        package = "onnxruntime-ep-webgpu"
        return replace(
            found,
            versions={**found.versions, package: metadata.version(package)},
            reproduction_code={
                level: standalone.reproduction(code) for level, code in plain.items()
            },
            plain_code=plain,
        )

    def _start(
        self, model: bytes | str, options: ort.SessionOptions, providers: list[Provider]
    ) -> ort.InferenceSession:
        options.add_provider_for_devices(self._devices, providers[0][1])
        return ort.InferenceSession(model, options, enable_fallback=False)
