"""opcheck's own formulations, for ops that ONNX lacks or gets wrong."""

from collections.abc import Iterator

from opcheck.mend.formulations import formulations_for
from opcheck.mend.means.proposal import Fault, Proposal


def propose(fault: Fault) -> Iterator[Proposal]:
    for formulation in formulations_for(fault.call.target) if fault.is_op else ():
        yield Proposal(f"written as {formulation.name}", formulation.function)
