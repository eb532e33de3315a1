"""Ops that ONNX lacks or gets wrong, written again in PyTorch ops that export well.

A formulation never calls its own op, except on the parts of complex numbers, and never branches on
a size that may be dynamic. Importing a family's module registers its formulations.
"""

from opcheck.fixes.formulations import (  # noqa: F401
    attention,
    complex_numbers,
    convolution,
    creation,
    distances,
    division,
    elementary,
    layout,
    linear_algebra,
    losses,
    normalization,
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
from opcheck.fixes.formulations.registry import Formulation, formulations_for

__all__ = ["Formulation", "formulations_for"]
