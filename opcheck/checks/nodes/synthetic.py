"""Checking nodes on made-up inputs, once for each signature."""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from opcheck.checks.nodes.examination import NodeExamination
from opcheck.fx import tensors
from opcheck.fx.call import Call
from opcheck.fx.graph import Site, run_call, subgraphs_of
from opcheck.inputs import crash_guard, edge
from opcheck.inputs.assumptions import divide_evenly
from opcheck.inputs.materialized import ImpossibleSizes, bytes_needed
from opcheck.inputs.narrowed import narrowed
from opcheck.inputs.program_axes import DynamicAxes
from opcheck.inputs.resampled import resampled
from opcheck.inputs.symbols import Sizes, symbols_in
from opcheck.judge import limits
from opcheck.judge.excuses import Excuse
from opcheck.judge.node import NodeCase
from opcheck.judge.outcome import Differs, Inconclusive, Match, Outcome
from opcheck.results import rules
from opcheck.support.errors import root_cause
from opcheck.support.progress import OnProgress, no_progress

_TO_FLOAT32 = dict.fromkeys(tensors.HALVES, torch.float32)
_WHATEVER_THE_INPUTS = (rules.UNTRANSLATABLE, rules.MISSING_KERNEL, rules.TIMEOUT)
_UNKNOWN_DOMAIN = Inconclusive(
    rules.NO_VALID_INPUTS, "it differs on made-up values, which its author may exclude"
)


class MadeUpProbes:
    """The probes that need no weights: materialized, shapes and edge."""

    def __init__(
        self, nodes: NodeExamination, axes: DynamicAxes, progress: OnProgress = no_progress
    ) -> None:
        self._nodes = nodes
        self._axes = axes
        self._progress = progress
        self._materializer = nodes.materializer

    def run(self, other_sizes: Sequence[Sizes] = (), empty_sizes: Sequence[Sizes] = ()) -> None:
        """The probes that the options ask for."""
        probes = self._nodes.options.probes
        if "materialized" in probes:
            self._for_each_group("Checking made-up inputs", self._check_materialized, sound=False)
        if "shapes" in probes and other_sizes:
            check = functools.partial(self._check_sizes, "shapes", other_sizes)
            self._for_each_group("Checking other sizes", check)
        if "edge" in probes:
            check = functools.partial(self._check_edges, empty_sizes)
            self._for_each_group("Checking edge values", check, self._edge_identity)

    def _for_each_group(
        self,
        activity: str,
        check: Callable[[list[Site]], None],
        key: Callable[[Site], Hashable] = lambda site: None,
        sound: bool = True,
    ) -> None:
        """With ``sound``, a node that is wrong on ordinary inputs gets no list of unusual ones."""
        groups: dict[Hashable, list[Site]] = {}
        for site, seen in self._nodes.observed.items():
            is_settled = any(f.difference.rule in _WHATEVER_THE_INPUTS for f in seen.failures)
            if not (is_settled or (sound and seen.has_error) or _loops(site.call)):
                tolerance = self._nodes.tolerance_at(site)
                identity = (site.call.signature, tolerance, seen.never_negative, key(site))
                groups.setdefault(identity, []).append(site)
        for done, group in enumerate(groups.values()):
            self._progress(activity, done, len(groups))
            with self._nodes.guard(group):
                check(group)

    def _check_materialized(self, sites: list[Site]) -> None:
        """Half precision hides small faults, so such a call is checked in float32 too."""
        call, sizes = sites[0].call, self._axes.example
        outcome = self._check_ordinary(sites, "materialized", call, sizes)
        is_half = bool(call.dtypes & _TO_FLOAT32.keys()) and call.op != "aten.view.dtype"
        has_twin = is_half and not call.is_control_flow and not self._nodes.tolerance_at(sites[0])
        if isinstance(outcome, Match) and has_twin:
            twin = call.retyped(_TO_FLOAT32)
            self._check_ordinary(sites, "materialized", twin, sizes, "in float32")

    def _check_sizes(self, probe: str, choices: Sequence[Sizes], sites: list[Site]) -> None:
        call = sites[0].call
        symbols = symbols_in(call.inputs)

        def relevant(sizes: Sizes) -> Hashable:
            return tuple(sizes.values.get(symbol, sizes.data_dependent) for symbol in symbols)

        seen = {relevant(self._axes.example)}
        for sizes in (each for each in choices if each.defines([call.inputs, call.output])):
            if relevant(sizes) not in seen and not self._is_rounded_to_empty(call, sizes):
                seen.add(relevant(sizes))
                emptied = "a data-dependent size of 0" if sizes.data_dependent == 0 else ""
                trigger = emptied or self._axes.describe(sizes, symbols)
                self._check_ordinary(sites, probe, call, sizes, trigger)

    def _is_rounded_to_empty(self, call: Call, sizes: Sizes) -> bool:
        """Half of 1 is no size that the node ever gets, in a graph that assumes even sizes."""
        is_empty = any(sizes.byte_size(each) == 0 for each in tensors.tensors_in(call.inputs))
        return is_empty and not divide_evenly(self._nodes.program, self._axes.example, sizes)

    def _check_ordinary(
        self, sites: list[Site], probe: str, call: Call, sizes: Sizes, trigger: str = ""
    ) -> Outcome:
        """Enter the outcome on ordinary values of these sizes."""
        nodes, seen = self._nodes, self._nodes.observed[sites[0]]
        is_twin = call is not sites[0].call
        call, remark = narrowed(call, sizes)
        if refusal := nodes.runner.too_large(bytes_needed(call, sizes)):
            nodes.enter(sites, probe, refusal)
            return refusal
        cases = functools.partial(self._valid_cases, sites[0], call, sizes, probe)
        outcome, case = self._confirmed(cases(()))
        if isinstance(outcome, Differs) and seen.never_negative:
            # A fault that needs a negative position cannot harm a model that counts from zero.
            outcome, case = self._confirmed(cases(seen.never_negative))
            if not isinstance(outcome, Differs):
                Excuse.NEVER_NEGATIVE.use()
        is_guess = seen.example is None and not self._materializer.knows_domain(call)
        if isinstance(outcome, Differs) and is_guess and outcome.rule not in _WHATEVER_THE_INPUTS:
            Excuse.UNKNOWN_DOMAIN.use()
            outcome = _UNKNOWN_DOMAIN
        if remark and isinstance(outcome, Match):
            outcome = Match(remark)
        if not is_twin or (isinstance(outcome, Differs) and outcome.rule is rules.WRONG_VALUES):
            nodes.enter(sites, probe, outcome, case, trigger, made_up=seen.example is None)
        return outcome

    def _valid_cases(
        self, site: Site, call: Call, sizes: Sizes, probe: str, never_negative: Sequence[int]
    ) -> Iterator[NodeCase | Inconclusive]:
        example = self._nodes.observed[site].example
        is_risky = probe == "edge" or self._materializer.may_crash_eager(call)
        for number, size in enumerate(limits.DATA_DEPENDENT_SIZES * 2):
            drawn_sizes = sizes.with_data_dependent(sizes.data_dependent and size)
            try:
                if example is None:
                    values = self._materializer.draw(call, drawn_sizes, number, never_negative)
                else:
                    self._materializer.reseed(call.signature, number)
                    values = resampled(call, example, drawn_sizes)
            except ImpossibleSizes:
                yield Inconclusive(rules.NO_VALID_INPUTS, "no made-up inputs fit its sizes")
                continue
            if is_risky and not self._survivors(call, [values])[0]:
                yield Inconclusive(rules.NO_VALID_INPUTS, "PyTorch fails on the made-up inputs")
                if number:
                    return
            else:
                yield self._eager_case(site, call, values)

    def _confirmed(
        self, cases: Iterator[NodeCase | Inconclusive]
    ) -> tuple[Outcome, NodeCase | None]:
        """An ill-conditioned draw fails by chance, so fresh ones are tried after wrong values."""
        failures: list[tuple[Outcome, NodeCase]] = []
        doubt = Inconclusive(rules.NO_VALID_INPUTS)
        for case in cases:
            outcome = case if isinstance(case, Inconclusive) else self._nodes.runner.attempt(case)
            if isinstance(outcome, Inconclusive) and outcome.rule is rules.NO_VALID_INPUTS:
                doubt = outcome
                continue
            assert isinstance(case, NodeCase)
            wrong_values = isinstance(outcome, Differs) and outcome.rule is rules.WRONG_VALUES
            if not wrong_values or not any(map(tensors.is_inexact, case.values)):
                if failures and isinstance(outcome, Match):
                    if not self._is_chance(*failures[0]):
                        return failures[0]
                    Excuse.UNREPEATED.use()
                return outcome, case
            failures.append((outcome, case))
            if len(failures) > limits.CONFIRMING_DRAWS:
                return failures[0]
        return doubt, None

    def _is_chance(self, wrong: Outcome, case: NodeCase) -> bool:
        """Or else a fault that needs a rare value."""
        assert isinstance(wrong, Differs)
        if wrong.slight or not tensors.is_inexact(case.call.select(case.output)[wrong.output or 0]):
            return True
        again = self._nodes.runner.attempt(replace(case, may_be_ill_conditioned=True))
        return not isinstance(again, Differs)

    def _free_slots(self, site: Site) -> tuple[int, ...]:
        varying = self._nodes.program.varying
        return tuple(slot for slot, node in enumerate(site.sources) if node in varying)

    def _edge_identity(self, site: Site) -> Hashable:
        return self._free_slots(site), str(self._nodes.observed[site].constants)

    def _check_edges(self, empty_sizes: Sequence[Sizes], sites: list[Site]) -> None:
        call = sites[0].call
        if self._materializer.knows_domain(call):
            self._check_edge_values(sites)
            if not call.is_control_flow:
                no_hits = self._axes.example.with_data_dependent(0)
                self._check_sizes("edge", [*empty_sizes, no_hits], sites)

    def _check_edge_values(self, sites: list[Site]) -> None:
        nodes, site, sizes = self._nodes, sites[0], self._axes.example
        call, seen = site.call, nodes.observed[site]
        confined = self._materializer.confined_slots(call)
        free = [slot for slot in self._free_slots(site) if slot not in confined]
        if not free or nodes.runner.too_large(bytes_needed(call, sizes)):
            return

        def draw(kind: edge.EdgeClass, number: int) -> list[Any]:
            values = self._materializer.draw(call, sizes, (kind.name, number), seen.never_negative)
            kept = [seen.constants.get(slot, value) for slot, value in enumerate(values)]
            return kind.overwrite(kept, free, number)

        try:
            sample = [self._materializer.draw(call, sizes, 0)[slot] for slot in free]
        except ImpossibleSizes:
            return
        kinds = [kind for kind in edge.edge_classes() if kind.applies_to(sample)]
        plan = [(kind, number) for kind in kinds for number in range(edge.draws_for(sample))]
        alive = [True] * len(plan)
        if self._materializer.may_crash_on_edges(call):
            alive = self._survivors(call, [functools.partial(draw, *step) for step in plan])
        shown: set[str] = set()
        for (kind, number), survived in zip(plan, alive, strict=True):
            if kind.name in shown:
                continue
            values = draw(kind, number)
            case = self._eager_case(site, call, values, kind.may_overflow) if survived else None
            if isinstance(case, NodeCase):
                outcome = nodes.runner.attempt(case)
                nodes.enter(sites, "edge", outcome, case, kind.name, made_up=True)
                if isinstance(outcome, Differs):
                    shown.add(kind.name)
                    if outcome.rule is rules.TIMEOUT:
                        return

    def _survivors(self, call: Call, draws: list[Any]) -> list[bool]:
        """Each draw is a list of inputs, or a function that makes one."""
        trials = [
            lambda draw=draw: run_call(call, draw() if callable(draw) else draw) for draw in draws
        ]
        options = self._nodes.options
        return crash_guard.survivors(trials, options.timeout, options.memory_limit_gb)

    def _eager_case(
        self, site: Site, call: Call, values: list[Any], may_overflow: bool = False
    ) -> NodeCase | Inconclusive:
        """Inputs that eager PyTorch rejects are the probe's mistake, not the node's."""
        try:
            output = run_call(call, values)
            call.select(output)  # A smaller input may give fewer chunks than the graph reads.
        except Exception as error:
            return Inconclusive(rules.NO_VALID_INPUTS, "made-up inputs gave", root_cause(error))
        return NodeCase(call, values, output, self._nodes.tolerance_at(site), may_overflow)


def _loops(call: Call) -> bool:
    """A made-up counter could keep a loop going for ever."""
    inner = (site.call for graph in subgraphs_of(call) for site in graph.all_sites())
    return any(each.op.startswith("higher_order.while_loop") for each in (call, *inner))
