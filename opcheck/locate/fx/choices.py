"""Settling a discrete choice that rounding flips, such as an argmax, at the node that makes it."""

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.fx import Node

from opcheck.fx import tensors
from opcheck.fx.graph import Evaluate, Site, eager, run_call
from opcheck.fx.program import Program
from opcheck.judge import limits, op_traits
from opcheck.judge.compare import align, distance
from opcheck.judge.excuses import Excuse
from opcheck.judge.model import OutputJudge
from opcheck.judge.outcome import Differs, Inconclusive, Match, Outcome
from opcheck.judge.ties import settle_ties
from opcheck.models.candidates import Candidate
from opcheck.results import rules

_NOTHING_TO_FOLLOW = Inconclusive(rules.ILL_CONDITIONED)


def follow_choices(
    program: Program,
    inputs: Sequence[Any],
    candidate: Candidate,
    judge_of: Callable[..., OutputJudge],
    skipped: Collection[int] = (),
) -> Outcome:
    """Compare the outputs with those of a graph that makes the candidate's choices.

    A choice is followed if it is right for the candidate's own inputs to that node. Those inputs
    are then judged like outputs, so they must be within rounding of PyTorch's.
    """
    deciding = [
        site
        for site in program.graph.sites.values()
        if site in program.live and op_traits.decides(site.call)
    ]
    seen = _values_in(candidate, inputs, deciding)
    choices: dict[Site, Any] = {}
    flipped: list[Site] = []

    def choose(site: Site, values: list[Any]) -> Any:
        output = eager(site, values)
        if site in deciding and (choice := _right_choice(site, values, seen)) is not None:
            choices[site] = choice
            if not _same_choice(choice, output):
                flipped.append(site)
        return choices.get(site, output)

    if seen:
        program.run(inputs, choose)
    if not flipped or isinstance(actual := candidate.run(inputs), Differs):
        return _NOTHING_TO_FOLLOW
    sources = [node for site in choices for node in _float_sources(site) if node in seen]

    def run(evaluate: Evaluate) -> list[Any]:
        found: dict[Node, Any] = {}

        def following(site: Site, values: list[Any]) -> Any:
            if site not in choices:
                return evaluate(site, values)
            found.update(zip(site.sources, values, strict=True))
            return choices[site]

        return [*program.run(inputs, following), *(found[node] for node in sources)]

    outcome = judge_of(run(eager), run, skipped).compare([*actual, *(seen[n] for n in sources)])
    if not isinstance(outcome, Match):
        return outcome
    Excuse.FLIPPED_CHOICE.use()
    names = ", ".join(site.name for site in flipped[:3]) + ", ..." * (len(flipped) > 3)
    return Match(f"Rounding flips a choice at {names}. The runtime's is right too.")


def _values_in(
    candidate: Candidate, inputs: Sequence[Any], sites: Sequence[Site]
) -> dict[Node, torch.Tensor]:
    wanted = (node for site in sites for node in (*_float_sources(site), *_outputs(site).values()))
    nodes = [node for node in dict.fromkeys(wanted) if node in candidate.computed]
    if not nodes:
        return {}
    with candidate.cut_at(nodes) as cut:
        values = cut.run(inputs)
    return {} if isinstance(values, Differs) else dict(zip(nodes, values, strict=True))


def _float_sources(site: Site) -> list[Node]:
    values = ((node, node.meta["val"]) for node in site.sources)
    return [node for node, value in values if torch.is_tensor(value) and value.is_floating_point()]


def _outputs(site: Site) -> dict[int, Node]:
    """By position among the op's outputs."""
    if site.call.used is None:
        return {0: site.node}
    items: list[Any] = [user for user in site.node.users if user.target is operator.getitem]
    return {item.args[1]: item for item in items}


def _right_choice(site: Site, values: list[Any], seen: dict[Node, torch.Tensor]) -> Any:
    """The candidate's output at this node, or None if that is wrong for its inputs."""
    call, floats, outputs = site.call, _float_sources(site), _outputs(site)
    theirs = [
        seen[node] if node in floats and node in seen else value
        for node, value in zip(site.sources, values, strict=True)
    ]
    if not call.fits(theirs):
        return None
    output = run_call(call, theirs)
    positions = (0,) if call.used is None else call.used
    if not all(outputs.get(position) in seen for position in positions):
        return output
    got = [seen[outputs[position]] for position in positions]
    if isinstance(align(call.select(output), got), Differs):
        return None
    settled = settle_ties(call, theirs, got, output)
    wrong = [distance(g, w) > 0 for g, w in zip(settled, call.select(output), strict=True)]
    for direction in (1, -1) if any(each.any() for each in wrong) else ():
        # The op itself may round on its way, as fake quantization does.
        near = call.select(run_call(call, [_pushed(theirs[0], direction), *theirs[1:]]))
        if not isinstance(align(near, got), Differs):
            wrong = [w & (distance(g, n) > 0) for w, g, n in zip(wrong, got, near, strict=True)]
    if any(each.any() for each in wrong):
        return None
    if call.used is None:
        return got[0]
    chosen = dict(zip(positions, got, strict=True))
    return tuple(chosen.get(position, value) for position, value in enumerate(output))


def _pushed(value: Any, direction: int) -> Any:
    if not tensors.is_inexact(value):
        return value
    return value * (1 + direction * limits.CHOICE_EPS * torch.finfo(value.dtype).eps)


def _same_choice(one: Any, other: Any) -> bool:
    """Of an op that gives values and indices, only the indices are a choice."""
    pairs = list(zip(tensors.tensors_in(one), tensors.tensors_in(other), strict=True))
    whole = [pair for pair in pairs if not pair[0].is_floating_point()] or pairs
    return all(a.shape == b.shape and not distance(a, b).any() for a, b in whole)
