"""torch's private names that the rest of opcheck needs, so that a new release breaks one file.

It imports nothing of opcheck's, and any part may import it.
"""

import torch
from torch._C import DisableTorchFunction
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._sympy.functions import Mod, PythonMod
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.reference import PythonReferenceAnalysis

unfrozen_flags = getattr(torch.backends, "__allow_nonbracketed_mutation")

__all__ = [
    "DisableTorchFunction",
    "FakeTensor",
    "HigherOrderOperator",
    "Mod",
    "OpOverload",
    "OpOverloadPacket",
    "PythonMod",
    "PythonPrinter",
    "PythonReferenceAnalysis",
    "TorchDispatchMode",
    "pytree",
    "sympy_interp",
    "unfrozen_flags",
]
