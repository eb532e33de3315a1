"""Python's branches, loops and numbers in a form that ``torch.export`` can keep.

Outside an export, each of these does what plain Python does. The package needs only torch, and a
patch from ``opcheck fix`` brings a copy of it, so it imports nothing of opcheck's.
"""

from .arrays import from_numpy, np, to_numpy
from .branching import branches
from .calls import (
    all,
    allclose,
    any,
    cat,
    chunk,
    enumerate,
    equal,
    first,
    float,
    hstack,
    int,
    item,
    len,
    math,
    max,
    min,
    pad_sequence,
    pick,
    range,
    reversed,
    round,
    split,
    stack,
    sum,
    tensor,
    times,
    tolist,
    unbind,
    unzip,
    vstack,
    zip,
)  # fmt: skip
from .forms import UNSET
from .looping import BREAK, collect, loop, loop_while
from .packed import pack_padded_sequence, pad_packed_sequence, recurrent

__all__ = [
    "BREAK", "UNSET", "all", "allclose", "any", "branches", "cat", "chunk", "collect", "enumerate",
    "equal", "first", "float", "from_numpy", "hstack", "int", "item", "len", "loop", "loop_while",
    "math", "max", "min", "np", "pack_padded_sequence", "pad_packed_sequence", "pad_sequence",
    "pick", "range", "recurrent", "reversed", "round", "split", "stack", "sum", "tensor", "times",
    "to_numpy", "tolist", "unbind", "unzip", "vstack", "zip",
]  # fmt: skip
