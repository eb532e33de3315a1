"""What PyTorch itself knows about writing the op in other ops."""

from collections.abc import Iterator

from opcheck.exporter.private import decomposition_of, is_composite, python_code_of
from opcheck.mend.means.proposal import FailingCall, Proposal


def propose(fault: FailingCall) -> Iterator[Proposal]:
    if not fault.is_op:
        return
    op = fault.call.target
    if decomposition := decomposition_of(op):
        yield Proposal("replaced with PyTorch's decomposition", decomposition)
    if is_composite(op):
        yield Proposal("replaced with the ops that PyTorch defines it by", op, decomposes=True)
    if code := python_code_of(op):
        yield Proposal("replaced with the ops of its own Python code", code)
