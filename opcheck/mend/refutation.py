"""Testing another translation of one node: on the inputs that it failed on, and on fresh ones."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy

from opcheck.checks.nodes.activations import walk
from opcheck.checks.nodes.examination import NodeExamination
from opcheck.checks.nodes.observations import Observed
from opcheck.checks.nodes.runner import NodeRunner
from opcheck.checks.nodes.synthetic import MadeUpProbes
from opcheck.checks.record import RunRecord
from opcheck.fx.graph import Site, run_call
from opcheck.fx.program import Program
from opcheck.inputs.program_axes import DynamicAxes
from opcheck.inputs.symbols import Sizes, symbols_in
from opcheck.judge.case import Case
from opcheck.judge.node import NodeCase
from opcheck.judge.outcome import Differs, Outcome

_SIZES_AGAINST_GUARDS = (*range(1, 18), 31, 33, 64, 65, 129, 257, 1025, 4097)
_MOST_BYTES = 200_000_000


@dataclass(frozen=True)
class Evidence:
    """Inputs that some translation of a call has failed on."""

    case: NodeCase
    is_edge: bool = False


@dataclass(frozen=True)
class FailingNode:
    """A node to mend, with what is known about it."""

    site: Site
    program: Program
    axes: DynamicAxes
    observed: Observed
    example: NodeCase
    """On ordinary values of the exported sizes."""
    evidence: list[Evidence]
    only_on_edges: bool = False


class _Refuted(Exception):
    """Ends the probes at their first failure."""


class _Trial(NodeExamination):
    """Notes failures without asking whose fault they are, which takes longer than finding them."""

    def __init__(self, program: Program, runner: NodeRunner, only: Sequence[Site] | None) -> None:
        super().__init__(program, runner, RunRecord("trial", runner.options), only)
        self.failed: dict[Site, list[Evidence]] = {}
        self.stops_at_first = only is not None

    def enter(
        self,
        sites: Sequence[Site],
        probe: str,
        outcome: Outcome,
        case: NodeCase | None = None,
        trigger: str = "",
        made_up: bool = False,
        is_ordinary: bool = False,
    ) -> None:
        if isinstance(outcome, Differs):
            found = self.failed.setdefault(sites[0], [])
            found += [Evidence(case, probe == "edge")] if case else []
            if self.stops_at_first:
                raise _Refuted

    @contextlib.contextmanager
    def guard(self, sites: Sequence[Site]) -> Iterator[None]:
        yield


def counterexample(node: FailingNode, runner: NodeRunner, guards: Sequence[Any]) -> Evidence | None:
    """The first fresh inputs that the runner's translation fails on."""
    trial = _Trial(node.program, runner, [node.site])
    trial.observed[node.site] = replace(node.observed, failures=[], compared_on={})
    other, empty = (
        [sizes for candidates in aims for sizes in candidates[:2]]
        for aims in (node.axes.other_sizes(), node.axes.empty_sizes())
    )
    other += _breaking(guards, node)
    other += [node.axes.example.with_data_dependent(size) for size in (1, 7)]
    with contextlib.suppress(_Refuted):
        MadeUpProbes(trial, node.axes).run(other, empty)
    return next(iter(trial.failed.get(node.site, ())), None)


def failing_nodes(
    program: Program, runner: NodeRunner, input_sets: Sequence[Sequence[Any]]
) -> Iterator[FailingNode]:
    """Of a stand-in's own program. The first inputs have the sizes that it was traced with."""
    trial = _Trial(program, runner, None)
    trial.find_untranslatable()
    for inputs in input_sets:
        walk(trial, Case("example", [inputs], "real"))
    axes = DynamicAxes(program, {})
    examples = example_cases(trial, axes, input_sets[0], list(trial.failed))
    for site, example in examples.items():
        yield FailingNode(site, program, axes, trial.observed[site], example, trial.failed[site])


def example_cases(
    nodes: NodeExamination, axes: DynamicAxes, inputs: Sequence[Any] | None, sites: Sequence[Site]
) -> dict[Site, NodeCase]:
    """Real activations where the inputs reach a site, else made-up ones. Some sites get none."""
    cases: dict[Site, NodeCase] = {}

    def evaluate(site: Site, values: list[Any]) -> Any:
        output = run_call(site.call, values, evaluate)
        if site in sites and site not in cases:
            cases[site] = NodeCase(site.call, values, output, nodes.tolerance_at(site))
        return output

    if inputs is not None:
        with contextlib.suppress(Exception):  # The check has reported what PyTorch raises.
            nodes.program.run(inputs, evaluate)
    for site, draw in itertools.product(sites, range(3)):
        if site not in cases and nodes.materializer.knows_domain(site.call):
            with contextlib.suppress(Exception):
                evaluate(site, nodes.materializer.draw(site.call, axes.example, draw))
    return {site: cases[site] for site in sites if site in cases}


def _breaking(guards: Sequence[Any], node: FailingNode) -> Iterator[Sizes]:
    """For each thing that tracing assumed: a small and a large size at which it is false."""
    example, call = node.axes.example, node.site.call
    usual = {s: example.values.get(s, example.data_dependent) for s in symbols_in(call.inputs)}

    def is_allowed(symbol: sympy.Symbol, size: int) -> bool:
        bounds = example.ranges.get(symbol)
        return bounds is None or bool(bounds.lower <= size <= bounds.upper)

    for guard in dict.fromkeys(guards):
        for symbol in sorted(guard.free_symbols, key=str):
            changed = (
                replace(example, values={**example.values, **usual, symbol: size})
                for size in _SIZES_AGAINST_GUARDS
                if is_allowed(symbol, size)
            )
            false = [
                sizes
                for sizes in changed
                if _is_false(guard, sizes) and sizes.byte_size(call.inputs) <= _MOST_BYTES
            ]
            yield from false[:3] + false[3:][-1:]


def _is_false(guard: Any, sizes: Sizes) -> bool:
    try:
        return not guard.xreplace({key: sympy.Integer(n) for key, n in sizes.values.items()})
    except (ZeroDivisionError, TypeError):
        return True
