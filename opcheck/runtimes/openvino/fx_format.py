"""An FX graph as picklable data, for the worker. Fake tensors and ops cannot be pickled."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Ref:
    """Stands in arguments for the value of an earlier node."""

    name: str


@dataclass(frozen=True)
class MemoryFormat:
    """Stands for a ``torch.memory_format``, which ``torch.save`` cannot pickle."""

    name: str


@dataclass(frozen=True)
class TensorSpec:
    dtype: Any
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dynamic: tuple[bool, ...]


@dataclass(frozen=True)
class NodeSpec:
    name: str
    opcode: str
    target: Any
    """An op's dotted name, or for ``get_attr`` a tensor or a subgraph's list of nodes."""
    args: Any
    kwargs: Any
    value: Any
