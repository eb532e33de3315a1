"""An elementwise op, corrected where an operand is zero, infinite or NaN."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from opcheck.judge.compare import distance
from opcheck.mend.means.proposal import FailingCall, Proposal, apply, on_inputs, returns_soon

Kind = tuple[tuple[float, ...], Callable[[Tensor], Tensor]]
"""Some values of a kind, and the test for that kind."""
Answer = Callable[[Sequence[Tensor]], Any]

_SPECIAL: tuple[Kind, ...] = (
    ((math.nan,), torch.isnan),
    ((math.inf,), lambda x: x == math.inf),
    ((-math.inf,), lambda x: x == -math.inf),
    ((0.0,), lambda x: x.reciprocal().where(x == 0, 0) > 0),
    ((-0.0,), lambda x: x.reciprocal().where(x == 0, 0) < 0),
)
_ORDINARY: tuple[Kind, ...] = (
    ((0.003, 0.7, 1.0, 2.0, 3.0, 4100.0), lambda x: (x > 0) & (x < math.inf)),
    ((-0.003, -0.7, -1.0, -2.0, -3.0, -4100.0), lambda x: (x < 0) & (x > -math.inf)),
)
_WRONG = 1e-2


def propose(fault: FailingCall) -> Iterator[Proposal]:
    call = fault.call
    if not fault.gives_tensors or torch.Tag.pointwise not in call.target.tags or call.used:
        return
    floats = [torch.is_tensor(each) and each.is_floating_point() for each in call.inputs]
    if not (0 < len(floats) <= 2 and all(floats)) or fault.run_exported(fault.example) is None:
        return
    mixes = itertools.product(_SPECIAL + _ORDINARY, repeat=len(floats))
    special = [kinds for kinds in mixes if any(kind in _SPECIAL for kind in kinds)]
    # Each pass makes its own samples, which are as large as the example.
    samples = (inputs for kinds in special for inputs in _samples(fault, kinds))
    if not returns_soon(lambda: all(apply(call, inputs) for inputs in samples)):
        return
    corrections = [(kinds, answer) for kinds in special if (answer := _correction(fault, kinds))]

    def compute(inputs: list[Tensor]) -> list[Tensor]:
        [output] = apply(call, inputs)
        for kinds, answer in corrections:
            tests = [test(value) for (_, test), value in zip(kinds, inputs, strict=True)]
            there = tests[0] if len(tests) == 1 else tests[0] & tests[1]
            output = torch.where(there, answer(inputs), output)
        return [output]

    if corrections:
        yield Proposal("guarded at zeros, infinities and NaN", on_inputs(call, compute))


def _samples(fault: FailingCall, kinds: Sequence[Kind]) -> list[list[Tensor]]:
    return [
        [torch.full_like(like, x) for like, x in zip(fault.example, point, strict=True)]
        for point in itertools.product(*(values for values, _ in kinds))
    ]


def _correction(fault: FailingCall, kinds: Sequence[Kind]) -> Answer | None:
    """If the runtime is wrong on these kinds: a constant or an operand that is right on all."""
    samples = _samples(fault, kinds)
    wanted = [apply(fault.call, inputs)[0] for inputs in samples]

    def is_wrong(inputs: list[Tensor], want: Tensor) -> bool:
        got = fault.run_exported(inputs)
        allowed = _WRONG * want.double().abs().nan_to_num(0, 0, 0)
        return got is None or bool((distance(got[0], want) > allowed).any())

    if not wanted[0].numel() or not any(map(is_wrong, samples, wanted)):
        return None
    constant = wanted[0].flatten()[0].clone()
    answers: list[Answer] = [lambda inputs: constant]
    answers += [lambda inputs, slot=slot: inputs[slot] for slot in range(len(kinds))]
    for answer in answers:
        given = (answer(inputs).to(constant.dtype) for inputs in samples)
        if not any(distance(g.expand_as(w), w).any() for g, w in zip(given, wanted, strict=True)):
            return answer
    return None
