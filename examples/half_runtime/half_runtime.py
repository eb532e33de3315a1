"""A runtime from another package. It imitates a device that stores its results in float16."""

import numpy
import onnx.reference

from opcheck.runtimes.protocol import Description


class HalfRuntime:
    def __init__(self, options):
        """Gets --runtime-option as a dict. Raise opcheck.InputError for a bad one."""

    def describe(self):
        return Description(versions={"half-runtime": "1.0"})

    def load(self, model, optimization):
        """The model is ONNX bytes, or a path. Returns a function from feeds to outputs."""
        evaluator = onnx.reference.ReferenceEvaluator(model)

        def run(feeds):
            outputs = map(numpy.asarray, evaluator.run(None, feeds))
            return [
                x.astype("float16").astype(x.dtype) if x.dtype.kind == "f" else x for x in outputs
            ]

        return run
