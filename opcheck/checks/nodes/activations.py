"""Checking every node on the activations that eager PyTorch computes from whole-model inputs."""

import contextlib
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

from opcheck.checks.nodes.observations import Ledger
from opcheck.checks.nodes.runner import Bench, Outcome, Trial
from opcheck.config.options import Options, Tolerance
from opcheck.fx import source, tensors
from opcheck.fx.graph import Site, run_call
from opcheck.fx.program import Program
from opcheck.judge import op_traits
from opcheck.results import rules
from opcheck.support.errors import root_cause

_MOST_LOOP_TURNS = 32


class _Unknown:
    """The value of a node that eager PyTorch could not compute, and of each of its items."""

    def __getitem__(self, index: int) -> "_Unknown":
        return self


_UNKNOWN = _Unknown()


class _Abandoned(Exception):
    """Leaves a subgraph that holds an unknown value."""


def tolerance_at(site: Site, options: Options) -> Tolerance | None:
    module = source.module_of(site.node) if options.module_tolerances else ""
    return options.tolerance_for(site.call.op, module)


class Walker:
    def __init__(self, program: Program, bench: Bench, ledger: Ledger) -> None:
        self._program = program
        self._bench = bench
        self._ledger = ledger
        self.constants: dict[Site, dict[int, Any]] = {}
        """For each call, by slot: the one-element inputs that no user input can change."""

    def find_untranslatable(self) -> None:
        """This needs no inputs, so it holds for every node, whichever probes reach it."""
        for site in self._program.sites:
            if isinstance(outcome := self._bench.lowered(site.call), Outcome):
                self._ledger.enter([site], "example", outcome)

    def walk(
        self,
        inputs: Sequence[Any],
        probe: str,
        trigger: str = "",
        may_overflow: bool = False,
        on_node: Callable[[], None] = lambda: None,
    ) -> list[Site]:
        """Enter each node's outcome in the ledger, and return the nodes that failed."""
        failed: list[Site] = []
        turns: Counter[Site] = Counter()

        def evaluate(site: Site, values: list[Any]) -> Any:
            output = self._run_eager(site, values, probe, evaluate)
            turns[site] += 1
            if output is _UNKNOWN or turns[site] > _MOST_LOOP_TURNS or site in failed:
                return output
            self._remember_constants(site, values)
            tolerance = tolerance_at(site, self._bench.options)
            trial = Trial(site.call, values, output, tolerance, may_overflow)
            try:
                outcome = self._check(trial)
                self._ledger.enter([site], probe, outcome, trial, trigger)
            except Exception as error:
                self._ledger.own_error([site], error)
            else:
                failed.extend([site] if outcome.failed else [])
            on_node()
            return output

        self._program.run(inputs, evaluate)
        return failed

    def _run_eager(self, site: Site, values: list[Any], probe: str, evaluate: Any) -> Any:
        """Every node gets eager's values, never the runtime's, so a fault stays at its node."""
        cause = "PyTorch could not compute its inputs"
        if not any(value is _UNKNOWN for value in values):
            try:
                with contextlib.suppress(_Abandoned):
                    return run_call(site.call, values, evaluate)
            except Exception as error:
                cause = f"PyTorch raises {root_cause(error)}"
        self._ledger.enter([site], probe, Outcome(rules.NO_VALID_INPUTS, cause))
        if site.node not in self._program.graph.sites:
            raise _Abandoned
        return _UNKNOWN

    def _check(self, trial: Trial) -> Outcome:
        if not trial.call.fits(trial.values):
            # An earlier node broke the recorded shapes; the whole-model check answers for that.
            return Outcome(rules.NO_VALID_INPUTS, "its inputs do not have the recorded shapes")
        if op_traits.is_uninitialised(trial.call):
            trial.output.zero_()
        size = tensors.byte_size([trial.values, trial.output])
        return self._bench.too_large(size) or self._bench.attempt(trial)

    def _remember_constants(self, site: Site, values: list[Any]) -> None:
        fixed = {
            slot: value
            for slot, (node, value) in enumerate(zip(site.sources, values, strict=True))
            if isinstance(value, torch.Tensor) and node not in self._program.varying
        }
        self.constants[site] = {slot: value for slot, value in fixed.items() if value.ndim == 0}
        negative_in = self._ledger.records[site].negative_in
        for slot, value in fixed.items():
            if tensors.is_integer(value) and value.dtype.is_signed:
                negative_in[slot] = negative_in.get(slot, False) or bool((value < 0).any())
