"""Ops that ONNX lacks or gets wrong, written again in PyTorch ops that export well.

To add one, register a function with ``@formulates("what was done", "op.overload")`` in a module
that is imported below. It calls ``require`` for the arguments that it does not serve, never calls
its own op except in another dtype, and never branches on a size that may be dynamic. It takes
Python floats through ``like``, since the exporter rounds them to float32.

Add a call of the op to ``tests/mend/formulations/``. The quick tests hold it against the op on
drawn sizes, ties, NaN and infinities, and the slow ones also export it with dynamic sizes.
"""

from opcheck.mend.formulations import (  # noqa: F401
    activations,
    alignment,
    attention,
    bits,
    comparisons,
    complex_numbers,
    convolution,
    creation,
    distances,
    division,
    elementary,
    embedding,
    layout,
    linear_algebra,
    ordering,
    pooling,
    products,
    recurrent,
    reductions,
    resizing,
    sampling,
    scans,
    scattering,
    searching,
    special,
)
from opcheck.mend.formulations.registry import Formulation, formulations_for

__all__ = ["Formulation", "formulations_for"]
