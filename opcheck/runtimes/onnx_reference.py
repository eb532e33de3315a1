"""ONNX's reference evaluator: slow, but the nearest thing to the specification."""

from collections.abc import Mapping

import numpy as np
import onnx
import onnx.reference

from opcheck.runtimes.protocol import Array, Description, MissingKernelError, Optimization, Session
from opcheck.support.errors import InputError


class ReferenceRuntime:
    def __init__(self, options: Mapping[str, str]) -> None:
        if options:
            raise InputError(f"The reference runtime takes no options, but got {sorted(options)}.")

    def describe(self) -> Description:
        code = "def run(program, inputs):\n    return program.call_reference(*inputs)\n"
        return Description({"onnx": onnx.__version__}, {}, {}, {"none": code, "default": code})

    def load(self, model: bytes | str, optimization: Optimization) -> Session:
        proto = onnx.load_from_string(model) if isinstance(model, bytes) else onnx.load(model)
        try:
            evaluator = onnx.reference.ReferenceEvaluator(proto)
        except NotImplementedError as error:
            raise MissingKernelError(f"the reference evaluator: {error}") from None

        def run(feeds: Mapping[str, Array]) -> list[Array]:
            with np.errstate(all="ignore"):
                return [np.asarray(output) for output in evaluator.run(None, dict(feeds))]

        return run
