"""An OpenVINO device with its properties, shared by both routes. Only the worker imports this."""

import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from opcheck.runtimes.protocol import Array, Description, Session
from opcheck.support.errors import InputError, one_line, unknown

# `import openvino` reports home at once, unless this package cannot be imported.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import openvino as ov  # noqa: E402
from openvino import opset13  # noqa: E402

_PRECISION = "INFERENCE_PRECISION_HINT"
_PLACES = "EXECUTION_DEVICES"
_VIRTUAL = ("AUTO", "HETERO", "MULTI", "BATCH")
_NOISE = re.compile(r"(Exception from|Check '.*' failed at) \S+:\d+:|FrontEnd API failed with \w+:")


class Device:
    """A real device, such as ``GPU`` or ``GPU.1``, or a virtual one, such as ``AUTO:GPU,CPU``."""

    def __init__(self, options: Mapping[str, str]) -> None:
        self.core = ov.Core()
        self.properties = dict(options)
        self.name = self.properties.pop("device", "CPU")
        writable = {
            owner: [key for key, access in self._supported(owner).items() if "W" in access]
            for owner in _owners(self.name, self.core.available_devices)
        }
        known = {key for keys in writable.values() for key in keys}
        for key, value in self.properties.items():
            if key not in known and key != _PRECISION:
                raise unknown(f"property of {self.name}", key, ["device", *known])
            for owner in (owner for owner, keys in writable.items() if key in keys):
                try:
                    self.core.set_property(owner, {key: value})
                except RuntimeError as error:
                    raise InputError(f"{owner} refuses {key}={value}: {text_of(error)}") from None
        if "AUTO" in writable:  # Or its first runs are on the CPU, while the device compiles.
            self.properties.setdefault("ENABLE_STARTUP_FALLBACK", "NO")
        self._runs_on = self._choose_precision()

    def _supported(self, owner: str) -> Mapping[str, str]:
        supported: Mapping[str, str] = self.core.get_property(owner, "SUPPORTED_PROPERTIES")
        return supported

    def _choose_precision(self) -> str:
        """The user's, else the best that the device compiles a model at. Says where that ran."""
        # Left alone, OpenVINO picks bfloat16 on processors that have it. An NPU has no float32.
        given = self.properties
        tries = [{}] if _PRECISION in given else [{_PRECISION: "f32"}, {_PRECISION: "f16"}, {}]
        x = opset13.parameter([1, 8], ov.Type.f32)
        for precision in tries:
            self.properties = {**precision, **given}
            try:
                places = self.compile(ov.Model([opset13.relu(x)], [x])).get_property(_PLACES)
            except RuntimeError as error:
                cause = error
            else:
                return places if isinstance(places, str) else ",".join(places)
        raise InputError(f"{self.name} cannot compile any model: {cause}")

    def describe(self) -> Description:
        chosen = {} if self._runs_on == self.name else {_PLACES: self._runs_on}
        return Description(
            versions={"openvino": ov.get_version()},
            settings={"device": self.name, **self.properties, **chosen},
        )

    def compile(self, model: ov.Model) -> ov.CompiledModel:
        try:
            return self.core.compile_model(model, self.name, self.properties)
        except RuntimeError as error:
            raise RuntimeError(text_of(error)) from None

    def import_blob(self, path: Path) -> ov.CompiledModel:
        return self.core.import_model(path.read_bytes(), self.name, self.properties)


def _owners(name: str, available: Sequence[str]) -> list[str]:
    """The devices whose properties apply: a real one, or a virtual one and those that it uses."""
    kind, _, listed = name.partition(":")
    # A member may have a batch size, as in GPU(4), or be left out, as in -CPU.
    members = [each.partition("(")[0] for each in listed.split(",") if each and each[0] != "-"]
    owners = [kind, *(members or available)] if kind in _VIRTUAL else [name]
    for device in owners[kind in _VIRTUAL :]:
        # With several GPUs, they are listed as GPU.0 and GPU.1, and GPU means the first.
        if not {device, f"{device}.0", device.removesuffix(".0")} & set(available):
            raise unknown("OpenVINO device", device, available)
    return owners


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
    if array.dtype.name != "bfloat16":
        return ov.Tensor(array)
    tensor = ov.Tensor(ov.Type.bf16, ov.Shape(array.shape))
    tensor.data.view(np.uint16)[...] = array.view(np.uint16)
    return tensor


def _to_array(tensor: ov.Tensor) -> Array:
    array = np.asarray(tensor.data)
    if tensor.element_type != ov.Type.bf16:
        return array
    import ml_dtypes  # Another environment needs it only for such a model.

    return np.asarray(array.view(ml_dtypes.bfloat16))
