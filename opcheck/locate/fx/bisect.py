"""From a wrong output to the first FX nodes where the values part."""

import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.fx import Node

from opcheck.checks.model.compare import Comparison
from opcheck.fx import tensors
from opcheck.fx.graph import Site
from opcheck.fx.program import Program
from opcheck.fx.trace import Trace, values_at, without_assertions
from opcheck.judge.outcome import Differs
from opcheck.models.candidates import Candidate

MOST_SUSPECTS = 4
_SECONDS = 60.0
_NARROW_EPSILONS = 16


def empty_trace(program: Program, output: int | None) -> Trace:
    """One that takes two values for the same if the coarsest float on the way may part them."""
    computed = tensors.tensors_in([s.call.output for s in program.sites_behind_output(output)])
    narrow = [torch.finfo(t.dtype).eps for t in computed if t.dtype in tensors.HALVES]
    return Trace(max([1e-3, *(_NARROW_EPSILONS * eps for eps in narrow)]))


def in_graph(
    program: Program, inputs: Sequence[Any], output: int | None, trace: Trace
) -> list[Site]:
    """The earliest nodes, behind a wrong output, from which on no value occurs in the right run."""
    strange: set[Node] = set()
    current: list[Site] = []
    deadline = time.monotonic() + _SECONDS

    def evaluate(site: Site, values: list[Any]) -> Any:
        if time.monotonic() > deadline:
            raise TimeoutError
        current[:] = [site]
        result = without_assertions(site, values)
        if not trace.holds(result):
            strange.add(site.node)
        return result

    try:
        program.run(inputs, evaluate)
    except TimeoutError:
        return []
    except Exception:
        return current

    def is_strange(node: Node) -> bool:
        site = program.graph.site_of(node)
        return site is not None and site.node in strange

    region = program.graph.upstream(_ends(program, output), is_strange)
    sites = [site for node, site in program.graph.sites.items() if node in region]
    varying = [site for site in sites if site.node in program.varying] or sites
    return varying[:2]


def in_runtime(
    program: Program, comparison: Comparison, output: int | None, candidate: Candidate, fuses: bool
) -> list[Site]:
    """Bisect over models cut off at one value. Exposing all values at once would undo fusions."""
    inputs, named = comparison.case.inputs, candidate.computed
    deadline = time.monotonic() + _SECONDS

    def is_wrong(node: Node, *also: Node) -> bool:
        with candidate.cut_at([node, *also]) as cut:
            actual = cut.run(inputs)
        if isinstance(actual, Differs):
            return True
        expected = values_at(program, inputs, [node])
        judge = comparison.judge_of(expected, lambda how: values_at(program, inputs, [node], how))
        return isinstance(judge.compare(actual[:1]), Differs)

    wrong = _first_wrong(program, named, output, is_wrong, deadline)
    if wrong is None:
        return []
    # Nodes whose values are gone from the model were merged into this one, or dropped.
    involved = program.graph.upstream([wrong], lambda node: node not in named)
    if fuses and wrong in named:
        fused = (n for n in wrong.all_input_nodes if n in named and time.monotonic() < deadline)
        involved.update(node for node in fused if not is_wrong(wrong, node))
    found = (program.graph.site_of(node) for node in program.graph.nodes if node in involved)
    sites = [site for site in dict.fromkeys(found) if site]
    return ([site for site in sites if site.node in program.varying] or sites)[-MOST_SUSPECTS:]


def _first_wrong(
    program: Program,
    named: Collection[Node],
    output: int | None,
    is_wrong: Callable[[Node], bool],
    deadline: float,
) -> Node | None:
    graph, ends = program.graph, _ends(program, output)
    wrong = ends[0] if len(ends) == 1 else None
    open_nodes = graph.upstream(ends) - {wrong}
    while time.monotonic() < deadline:
        candidates = [node for node in graph.nodes if node in open_nodes and node in named]
        if not candidates:
            break
        middle = candidates[len(candidates) // 2]
        if is_wrong(middle):
            wrong = middle
            open_nodes &= graph.upstream([middle]) - {middle}
        else:
            open_nodes -= graph.upstream([middle])
    return wrong


def _ends(program: Program, output: int | None) -> list[Node]:
    return program.outputs if output is None else program.outputs[output : output + 1]
