"""torch's private names that the rest of opcheck needs, so that a new release breaks one file.

It imports nothing of opcheck's, and any part may import it.
"""

from typing import Any

import torch
from torch._C import DisableTorchFunction
from torch._decomp import decomposition_table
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
    "decomposition_table",
    "pytree",
    "sympy_interp",
    "unfrozen_flags",
]

MODULE_CONVERSION = torch.nn.Module._apply
"""What ``to``, ``half`` and their like call."""
# Seconds of imports, which each child would otherwise pay again.
SLOW_IMPORTS = ("torch._dynamo", "torch.export._trace")


def schema_of(op: Any) -> Any:
    return op._schema


def short_name_of(op: Any) -> str:
    """Without its namespace and its overload."""
    return str(op._opname)


def base_of(view: torch.Tensor) -> torch.Tensor | None:
    return view._base


def writes_to(tensor: torch.Tensor) -> int:
    """How often it has been changed in place."""
    return tensor._version


def forget_container(kind: type) -> None:
    pytree._deregister_pytree_node(kind)


def decomposition_of(op: Any) -> Any:
    from torch._decomp import decomposition_table

    return decomposition_table.get(op)


def is_composite(op: Any) -> bool:
    """Whether PyTorch defines it by other ops."""
    return bool(op._can_decompose())


def python_code_of(op: Any) -> Any:
    """The function behind a custom op, or None."""
    from torch._library import custom_ops

    definition = custom_ops._maybe_get_opdef(op)
    return definition and definition._init_fn


def dynamo() -> Any:
    import torch._dynamo

    return torch._dynamo


def jit_trace(function: Any, args: tuple[Any, ...]) -> Any:
    """torch 2.16 keeps the tracer for its exporter, but under no public name."""
    return torch.jit._trace.trace(function, args, check_trace=False)


def own_tensors(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The very dicts in which it keeps its buffers and its parameters."""
    return module._buffers, module._parameters


def operator_samples() -> Any:
    """Importing them takes seconds, and seeds the generators."""
    from torch.testing._internal.common_methods_invocations import op_db

    return op_db


def storage_id_of(tensor: torch.Tensor) -> int:
    """Equal for all views of one storage, also an empty one."""
    return int(tensor.untyped_storage()._cdata)
