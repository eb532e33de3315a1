"""OpenVINO, by way of ONNX."""

from collections.abc import Mapping
from dataclasses import replace

from opcheck.runtimes.openvino.device import Device, session_of, text_of
from opcheck.runtimes.protocol import Description, MissingKernelError, Optimization, Session

_REPRODUCTION = """\
def run(program, inputs):
    sys.modules["openvino_telemetry"] = None
    import openvino

    core = openvino.Core()
    onnx_model = core.read_model(program.model_proto.SerializeToString())
    compiled = core.compile_model(onnx_model, {device!r}, {properties!r})
    values = (torch.as_tensor(x) for x in inputs)
    arrays = ((torch.view_as_real(x) if x.is_complex() else x).numpy() for x in values)
    feeds = dict(zip((value.name for value in program.model.graph.inputs), arrays))
    used = {{name: feeds[name] for port in compiled.inputs for name in port.names & feeds.keys()}}
    return [torch.as_tensor(output) for output in compiled(used).to_tuple()]
"""
_PLAIN = """\
def infer(path, feeds):
    import sys

    sys.modules["openvino_telemetry"] = None
    import openvino

    compiled = openvino.Core().compile_model(path, {device!r}, {properties!r})
    used = {{name: feeds[name] for port in compiled.inputs for name in port.names & feeds.keys()}}
    return compiled(used).to_tuple()
"""


class OpenVinoOnnx:
    def __init__(self, options: Mapping[str, str]) -> None:
        self._device = Device(options)

    def describe(self) -> Description:
        code = _REPRODUCTION.format(device=self._device.name, properties=self._device.properties)
        plain = _PLAIN.format(device=self._device.name, properties=self._device.properties)
        return replace(
            self._device.describe(),
            reproduction_code={"none": code, "default": code},
            plain_code={"none": plain, "default": plain},
        )

    def load(self, model: bytes | str, optimization: Optimization) -> Session:
        try:
            converted = self._device.core.read_model(model)
        except Exception as error:
            _, missing, ops = str(error).partition("No conversion rule found for operations:")
            if missing:
                raise MissingKernelError(f"OpenVINO: it cannot convert {ops.split()[0]}") from None
            raise RuntimeError(text_of(error)) from None
        return session_of(self._device.compile(converted), by_name=True)
