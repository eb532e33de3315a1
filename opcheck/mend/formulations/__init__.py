"""Ops that ONNX lacks or gets wrong, written again in PyTorch ops that export well.

A formulation never calls its own op, except in another dtype, and never branches on a size
that may be dynamic. Importing a family's module registers its formulations.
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
