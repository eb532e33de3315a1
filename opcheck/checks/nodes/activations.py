"""Checking every node on the activations that eager PyTorch computes from whole-model inputs."""

import contextlib
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from opcheck.checks.nodes.examination import NodeExamination
from opcheck.fx import tensors
from opcheck.fx.graph import Site, run_call
from opcheck.judge import limits, op_traits
from opcheck.judge.case import Case
from opcheck.judge.node import NodeCase
from opcheck.judge.outcome import Differs, Inconclusive, Outcome
from opcheck.results import rules
from opcheck.support.errors import root_cause


class _Unknown:
    """The value of a node that eager PyTorch could not compute, and of each of its items."""

    def __getitem__(self, index: int) -> "_Unknown":
        return self


_UNKNOWN = _Unknown()


class _Abandoned(Exception):
    """Leaves a subgraph that holds an unknown value."""


def walk(
    nodes: NodeExamination, whole: Case, on_node: Callable[[], None] = lambda: None
) -> set[Site]:
    """Enter each node's outcome, and return the nodes that failed.

    Every node gets eager's values, never the runtime's, so a fault stays at its node.
    """
    probe, failed = whole.probe, set[Site]()
    turns: Counter[Site] = Counter()

    def run_eager(site: Site, values: list[Any]) -> Any:
        why = Inconclusive(rules.NO_VALID_INPUTS, "PyTorch could not compute its inputs")
        if not any(value is _UNKNOWN for value in values):
            try:
                with contextlib.suppress(_Abandoned):
                    return run_call(site.call, values, evaluate)
            except Exception as error:
                why = Inconclusive(rules.NO_VALID_INPUTS, "PyTorch raises", root_cause(error))
        nodes.enter([site] if site in nodes.observed else [], probe, why)
        if site.node not in nodes.program.graph.sites:
            raise _Abandoned
        return _UNKNOWN

    def evaluate(site: Site, values: list[Any]) -> Any:
        output = run_eager(site, values)
        turns[site] += 1
        is_done = turns[site] > limits.LOOP_TURNS or site in failed or site not in nodes.observed
        if output is _UNKNOWN or is_done:
            return output
        with nodes.guard([site]):
            _remember(nodes, site, values)
            case = NodeCase(site.call, values, output, nodes.tolerance_at(site), whole.may_overflow)
            outcome = _check(nodes, case)
            nodes.enter(
                [site], probe, outcome, case, whole.trigger, is_ordinary=whole.level == "error"
            )
            failed.update([site] if isinstance(outcome, Differs) else [])
        on_node()
        return output

    nodes.program.run(whole.inputs, evaluate)
    return failed


def _check(nodes: NodeExamination, case: NodeCase) -> Outcome:
    if not case.call.fits(case.values):
        # An earlier node broke the recorded shapes; the whole-model check answers for that.
        return Inconclusive(rules.NO_VALID_INPUTS, "its inputs do not have the recorded shapes")
    if op_traits.is_uninitialised(case.call):
        case.output.zero_()
    size = tensors.byte_size([case.values, case.output])
    return nodes.runner.too_large(size) or nodes.runner.attempt(case)


def _remember(nodes: NodeExamination, site: Site, values: list[Any]) -> None:
    """What made-up inputs should keep of the real ones."""
    observed = nodes.observed[site]
    fixed = {
        slot: value
        for slot, (node, value) in enumerate(zip(site.sources, values, strict=True))
        if isinstance(value, torch.Tensor) and node not in nodes.program.varying
    }
    observed.constants = {slot: value for slot, value in fixed.items() if value.ndim == 0}
    for slot, value in fixed.items():
        if tensors.is_integer(value) and value.dtype.is_signed:
            was_negative = observed.negative_in.get(slot, False)
            observed.negative_in[slot] = was_negative or bool((value < 0).any())
    if observed.example is None and not nodes.materializer.knows_domain(site.call):
        observed.example = values
