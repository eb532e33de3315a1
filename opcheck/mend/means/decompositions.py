"""What PyTorch itself knows about writing the op in other ops."""

from collections.abc import Iterator

import torch
from torch._library import custom_ops

from opcheck.mend.means.proposal import Fault, Proposal


def propose(fault: Fault) -> Iterator[Proposal]:
    if not fault.is_op:
        return
    op = fault.call.target
    if decomposition := torch._decomp.decomposition_table.get(op):
        yield Proposal("replaced with PyTorch's decomposition", decomposition)
    if op._can_decompose():
        yield Proposal("replaced with the ops that PyTorch defines it by", op, decomposes=True)
    if definition := custom_ops._maybe_get_opdef(op):
        yield Proposal("replaced with the ops of its own Python code", definition._init_fn)
