"""Checking nodes on made-up inputs, once for each signature."""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch

from opcheck.checks.nodes.activations import tolerance_at
from opcheck.checks.nodes.observations import Ledger
from opcheck.checks.nodes.runner import AGREED, Bench, Outcome, Trial
from opcheck.config.options import Tolerance
from opcheck.fx import tensors
from opcheck.fx.call import Call
from opcheck.fx.graph import Site, run_call, subgraphs_of
from opcheck.fx.program import Program
from opcheck.probes import crash_guard, edge
from opcheck.probes.materialized import Materializer, bytes_needed
from opcheck.probes.shapes import DynamicAxes
from opcheck.probes.symbols import Sizes, symbols_in
from opcheck.reporting.progress_bar import OnProgress
from opcheck.results import rules
from opcheck.support.errors import root_cause

Draw = Callable[[], list[Any]]

# Eager may reject a draw, for instance one whose data-dependent sizes do not add up.
_DATA_DEPENDENT_SIZES = (3, 3, 1, 2)
_CONFIRMING_DRAWS = 2
_TO_FLOAT32 = dict.fromkeys(tensors.HALVES, torch.float32)
_WHATEVER_THE_INPUTS = (rules.UNTRANSLATABLE.id, rules.MISSING_KERNEL.id, rules.TIMEOUT.id)


class MadeUpProbes:
    def __init__(
        self,
        program: Program,
        axes: DynamicAxes,
        bench: Bench,
        ledger: Ledger,
        progress: OnProgress,
    ) -> None:
        self._program = program
        self._axes = axes
        self._bench = bench
        self._ledger = ledger
        self._progress = progress
        self._options = bench.options
        self.materializer = Materializer(bench.options.seed, bench.options.domains)

    def materialized(self) -> None:
        def check(sites: list[Site]) -> None:
            call = sites[0].call
            agreed = self._check_ordinary(sites, "materialized", call, self._axes.example)
            if agreed and call.dtypes & _TO_FLOAT32.keys() and self._has_twin(sites[0]):
                twin = call.retyped(_TO_FLOAT32)
                self._check_ordinary(sites, "materialized", twin, self._axes.example, "in float32")

        self._for_each_group("Checking made-up inputs", check, self._program.sites)

    def shapes(self, other_sizes: Sequence[Sizes]) -> None:
        def check(sites: list[Site]) -> None:
            self._check_sizes(sites, "shapes", other_sizes)

        if other_sizes:
            self._for_each_group("Checking other sizes", check, self._sound_sites())

    def edge(self, empty_sizes: Sequence[Sizes], constants: dict[Site, dict[int, Any]]) -> None:
        def free_slots(site: Site) -> tuple[int, ...]:
            return tuple(i for i, node in enumerate(site.sources) if node in self._program.varying)

        def check(sites: list[Site]) -> None:
            self._check_edges(sites, free_slots(sites[0]), constants.get(sites[0], {}))
            if not sites[0].call.is_control_flow:
                no_hits = self._axes.example.with_data_dependent(0)
                self._check_sizes(sites, "edge", [*empty_sizes, no_hits])

        def key(site: Site) -> Hashable:
            return free_slots(site), str(constants.get(site))

        self._for_each_group("Checking edge values", check, self._sound_sites(), key)

    def _sound_sites(self) -> list[Site]:
        """A node that is wrong on ordinary inputs needs no list of unusual ones."""
        return [site for site in self._program.sites if not self._ledger.records[site].has_error]

    def _for_each_group(
        self,
        activity: str,
        check: Callable[[list[Site]], None],
        sites: list[Site],
        key: Callable[[Site], Hashable] = lambda site: None,
    ) -> None:
        groups: dict[Hashable, list[Site]] = {}
        for site in sites:
            record = self._ledger.records[site]
            if not any(finding.rule_id in _WHATEVER_THE_INPUTS for finding in record.findings):
                tolerance = tolerance_at(site, self._options)
                identity = (site.call.signature, tolerance, record.never_negative, key(site))
                groups.setdefault(identity, []).append(site)
        for done, group in enumerate(groups.values()):
            self._progress(activity, done, len(groups))
            try:
                if not _loops(group[0].call):
                    check(group)
            except Exception as error:
                self._ledger.own_error(group, error)

    def _has_twin(self, site: Site) -> bool:
        """Half precision hides small faults, so the same call is checked in float32 too."""
        same_function = not site.call.is_control_flow and site.call.op != "aten.view.dtype"
        return same_function and tolerance_at(site, self._options) is None

    def _check_sizes(self, sites: list[Site], probe: str, choices: Sequence[Sizes]) -> None:
        call = sites[0].call
        symbols = symbols_in(call.inputs)

        def relevant(sizes: Sizes) -> Hashable:
            return tuple(sizes.values.get(symbol, sizes.data_dependent) for symbol in symbols)

        seen = {relevant(self._axes.example)}
        for sizes in choices:
            if relevant(sizes) not in seen:
                seen.add(relevant(sizes))
                emptied = "a data-dependent size of 0" if sizes.data_dependent == 0 else ""
                trigger = emptied or self._axes.describe(sizes, symbols)
                self._check_ordinary(sites, probe, call, sizes, trigger)

    def _check_ordinary(
        self, sites: list[Site], probe: str, call: Call, sizes: Sizes, trigger: str = ""
    ) -> bool:
        """Enter the outcome on ordinary values of these sizes. True if the two sides agreed."""
        is_twin = call is not sites[0].call
        if refusal := self._bench.too_large(bytes_needed(call, sizes)):
            self._ledger.enter(sites, probe, refusal)
            return False
        tolerance = tolerance_at(sites[0], self._options)
        trials = functools.partial(self._valid_trials, call, sizes, probe, tolerance)
        outcome, trial = self._confirmed(trials(()))
        if outcome.failed and (slots := self._ledger.records[sites[0]].never_negative):
            # A fault that needs a negative position cannot harm a model that counts from zero.
            outcome, trial = self._confirmed(trials(slots))
        if not is_twin or outcome.rule is rules.WRONG_VALUES:
            self._ledger.enter(sites, probe, outcome, trial, trigger, made_up=True)
        return outcome is AGREED

    def _valid_trials(
        self,
        call: Call,
        sizes: Sizes,
        probe: str,
        tolerance: Tolerance | None,
        never_negative: Sequence[int],
    ) -> Iterator[Trial | Outcome]:
        risky = probe == "edge" or self.materializer.may_crash_eager(call)
        for number, size in enumerate(_DATA_DEPENDENT_SIZES * 2):
            drawn_sizes = sizes.with_data_dependent(sizes.data_dependent and size)
            draw = functools.partial(
                self.materializer.draw, call, drawn_sizes, number, never_negative
            )
            if risky and not self._survivors(call, [draw]):
                yield Outcome(rules.NO_VALID_INPUTS, "PyTorch fails on the made-up inputs")
                if number:
                    return
            else:
                yield _eager_trial(call, draw, tolerance)

    def _confirmed(self, trials: Iterator[Trial | Outcome]) -> tuple[Outcome, Trial | None]:
        """Wrong floats must repeat on fresh draws: an ill-conditioned one fails by chance."""
        failures: list[tuple[Outcome, Trial]] = []
        outcome = Outcome(rules.NO_VALID_INPUTS)
        for trial in trials:
            outcome = trial if isinstance(trial, Outcome) else self._bench.attempt(trial)
            if isinstance(trial, Outcome) or outcome.rule is rules.NO_VALID_INPUTS:
                continue
            if outcome.rule is not rules.WRONG_VALUES or not any(
                map(tensors.is_inexact, trial.values)
            ):
                return outcome, trial
            failures.append((outcome, trial))
            if len(failures) > _CONFIRMING_DRAWS:
                return failures[0]
        return Outcome(rules.NO_VALID_INPUTS, outcome.summary), None

    def _check_edges(self, sites: list[Site], free: Sequence[int], fixed: dict[int, Any]) -> None:
        call, sizes = sites[0].call, self._axes.example
        free = [slot for slot in free if slot not in self.materializer.confined_slots(call)]
        if not free or self._bench.too_large(bytes_needed(call, sizes)):
            return
        never_negative = self._ledger.records[sites[0]].never_negative

        def draw(kind: edge.EdgeClass, number: int) -> list[Any]:
            values = self.materializer.draw(call, sizes, (kind.name, number), never_negative)
            return kind.overwrite([fixed.get(i, v) for i, v in enumerate(values)], free, number)

        try:
            sample = [self.materializer.draw(call, sizes, 0)[slot] for slot in free]
        except Exception:
            return
        plan = {
            functools.partial(draw, kind, number): kind
            for kind in edge.EDGE_CLASSES
            if kind.applies_to(sample)
            for number in range(edge.draws_for(sample))
        }
        draws: list[Draw] = list(plan)
        if self.materializer.may_crash_on_edges(call):
            draws = self._survivors(call, draws)
        tolerance = tolerance_at(sites[0], self._options)
        shown: set[str] = set()
        for each, kind in plan.items():
            if each not in draws or kind.name in shown:
                continue
            trial = _eager_trial(call, each, tolerance, kind.may_overflow)
            if isinstance(trial, Trial):
                outcome = self._bench.attempt(trial)
                self._ledger.enter(sites, "edge", outcome, trial, kind.name, made_up=True)
                shown.update([kind.name] if outcome.failed else [])
                if outcome.rule is rules.TIMEOUT:
                    return

    def _survivors(self, call: Call, draws: list[Draw]) -> list[Draw]:
        def rehearse(draw: Draw) -> None:
            run_call(call, draw())

        trials = [functools.partial(rehearse, draw) for draw in draws]
        survived = crash_guard.survivors(
            trials, self._options.timeout, self._options.memory_limit_gb
        )
        return [draw for draw, alive in zip(draws, survived, strict=True) if alive]


def _eager_trial(
    call: Call, draw: Draw, tolerance: Tolerance | None, may_overflow: bool = False
) -> Trial | Outcome:
    """Inputs that eager PyTorch rejects are the probe's mistake, not the node's."""
    try:
        values = draw()
        return Trial(call, values, run_call(call, values), tolerance, may_overflow)
    except Exception as error:
        return Outcome(rules.NO_VALID_INPUTS, f"made-up inputs gave {root_cause(error)}")


def _loops(call: Call) -> bool:
    """A made-up counter could keep a loop going for ever."""
    inner = (site.call for graph in subgraphs_of(call) for site in graph.all_sites())
    return any("while_loop" in each.op for each in (call, *inner))
