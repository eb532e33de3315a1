"""An OpenVINO device with its properties, shared by both routes. Only the worker imports this."""

import re
import sys
from collections.abc import Mapping
from pathlib import Path

import ml_dtypes
import numpy as np

from opcheck.runtimes.protocol import Array, Description, Session
from opcheck.support.errors import InputError, one_line, unknown

# `import openvino` reports home at once, unless this package cannot be imported.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import openvino as ov  # noqa: E402

_PRECISION = "INFERENCE_PRECISION_HINT"
_NOISE = re.compile(r"(Exception from|Check '.*' failed at) \S+:\d+:|FrontEnd API failed with \w+:")


class Device:
    def __init__(self, options: Mapping[str, str]) -> None:
        self.core = ov.Core()
        # Left alone, OpenVINO picks bfloat16 on processors that have it.
        self.properties = {_PRECISION: "f32", **options}
        self.name = self.properties.pop("device", "CPU")
        if self.name not in self.core.available_devices:
            raise unknown("OpenVINO device", self.name, self.core.available_devices)
        supported = self.core.get_property(self.name, "SUPPORTED_PROPERTIES")
        writable = [key for key, access in supported.items() if "W" in access]
        if _PRECISION not in options and _PRECISION not in writable:
            del self.properties[_PRECISION]
        for key, value in self.properties.items():
            if key not in writable:
                raise unknown(f"property of {self.name}", key, ["device", *writable])
            try:
                self.core.set_property(self.name, {key: value})
            except RuntimeError as error:
                raise InputError(f"{self.name} refuses {key}={value}: {text_of(error)}") from None

    def describe(self) -> Description:
        return Description(
            versions={"openvino": ov.get_version()},
            settings={"device": self.name, **self.properties},
        )

    def compile(self, model: ov.Model) -> ov.CompiledModel:
        try:
            return self.core.compile_model(model, self.name)
        except RuntimeError as error:
            raise RuntimeError(text_of(error)) from None

    def import_blob(self, path: Path) -> ov.CompiledModel:
        return self.core.import_model(path.read_bytes(), self.name)


def session_of(compiled: ov.CompiledModel, *, by_name: bool) -> Session:
    request = compiled.create_infer_request()

    def run(feeds: Mapping[str, Array]) -> list[Array]:
        in_order = list(feeds.values())
        try:
            for index, port in enumerate(compiled.inputs):
                # The ONNX front end drops unused inputs, and may give one input several names.
                named = [feeds[name] for name in port.get_names() if name in feeds]
                array = named[0] if by_name else in_order[index]
                request.set_input_tensor(index, _to_tensor(array))
            request.infer(share_outputs=True)
        except RuntimeError as error:
            raise RuntimeError(text_of(error)) from None
        return [_to_array(request.get_output_tensor(i)) for i in range(len(compiled.outputs))]

    return run


def text_of(error: Exception) -> str:
    return one_line(" ".join(_NOISE.sub("", str(error)).split()))


def _to_tensor(array: Array) -> ov.Tensor:
    if array.dtype != ml_dtypes.bfloat16:
        return ov.Tensor(array)
    tensor = ov.Tensor(ov.Type.bf16, ov.Shape(array.shape))
    tensor.data.view(np.uint16)[...] = array.view(np.uint16)
    return tensor


def _to_array(tensor: ov.Tensor) -> Array:
    array = np.asarray(tensor.data)
    return array.view(ml_dtypes.bfloat16) if tensor.element_type == ov.Type.bf16 else array
