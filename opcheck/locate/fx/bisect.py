"""From a wrong output to the first FX nodes where the values part."""

import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.fx import Node

from opcheck.fx import tensors
from opcheck.fx.graph import Site
from opcheck.fx.program import Program
from opcheck.fx.trace import values_at, without_assertions
from opcheck.judge.outcome import Differs
from opcheck.locate.fx.on_case import OnCase
from opcheck.models.candidates import Candidate

MOST_SUSPECTS = 4
_SECONDS = 60.0
_NARROW_EPSILONS = 16
_SAMPLE_SIZE = 512
_GLANCE = 8


class RightValues:
    """A sample of every tensor that a right run computes."""

    def __init__(self, program: Program, output: int | None) -> None:
        """Two values are taken for the same if the coarsest float on the way may part them."""
        computed = tensors.tensors_in([s.call.output for s in program.sites_behind_output(output)])
        narrow = [torch.finfo(t.dtype).eps for t in computed if t.dtype in tensors.HALVES]
        self._relative = max([1e-3, *(_NARROW_EPSILONS * eps for eps in narrow)])
        self._samples: dict[tuple[int, ...], list[torch.Tensor]] = {}
        self._glances: dict[tuple[int, ...], torch.Tensor] = {}

    def evaluate(self, site: Site, values: list[Any]) -> Any:
        return self.add(without_assertions(site, values))

    def holds(self, output: Any) -> bool:
        return all(map(self._holds, tensors.tensors_in(output)[:1]))

    def add(self, output: Any) -> Any:
        for tensor in tensors.tensors_in(output) if tensors.has_data(output) else ():
            self._samples.setdefault(_shape(tensor), []).append(_sample(tensor))
        return output

    def _holds(self, tensor: torch.Tensor) -> bool:
        """A glance at a few elements of all samples at once leaves few to read in full."""
        shape, sample = _shape(tensor), _sample(tensor)
        if shape not in self._samples:
            return False
        if shape not in self._glances:
            self._glances[shape] = torch.stack([each[:_GLANCE] for each in self._samples[shape]])
        sizes = sample.abs().where(sample.abs() < 1e30, 0)
        allowed = self._relative * (sizes + sizes.square().mean().sqrt())
        near = ((self._glances[shape] - sample[:_GLANCE]).abs() <= allowed[:_GLANCE]).all(1)
        seen = (self._samples[shape][index] for index in near.nonzero().flatten().tolist())
        return any(bool(((each - sample).abs() <= allowed).all()) for each in seen)


def _shape(tensor: torch.Tensor) -> tuple[int, ...]:
    return (*tensor.shape, *[2] * tensor.is_complex())


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    """With NaN and the infinities as numbers that only equal themselves."""
    flat = tensors.as_real(tensor).flatten()
    sample = flat[:: max(1, len(flat) // _SAMPLE_SIZE) | 1].to(torch.float64, copy=True)
    return sample.nan_to_num_(nan=1e300, posinf=1e301, neginf=-1e301)


def in_graph(
    program: Program, inputs: Sequence[Any], output: int | None, right: RightValues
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
        if not right.holds(result):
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
    program: Program, comparison: OnCase, output: int | None, candidate: Candidate, fuses: bool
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
