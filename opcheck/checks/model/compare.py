"""One case, and the judgement of any candidate on it."""

import functools
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch

from opcheck.checks.cases import Case
from opcheck.checks.oracle import Oracle
from opcheck.config.options import Tolerance
from opcheck.fx import tensors
from opcheck.fx.graph import Site
from opcheck.fx.program import Program
from opcheck.judge import distribution, op_traits
from opcheck.judge.compare import comparable
from opcheck.judge.model import OutputJudge, gravest
from opcheck.judge.outcome import MATCH, Differs, Inconclusive, Match, Outcome
from opcheck.judge.rounding import graph_noise
from opcheck.locate.fx.choices import follow_choices
from opcheck.models.candidates import Candidate, EagerCandidate
from opcheck.results import rules

# A runtime that the user asked to compute in one of these rounds as a model in it would.
_HINTED = {"f16": torch.float16, "bf16": torch.bfloat16, "tf32": torch.float16}


class Comparison:
    """Call it on a candidate. What it measures of the reference is kept for the next one."""

    def __init__(
        self,
        case: Case,
        program: Program,
        oracle: Oracle,
        tolerance: Tolerance | None,
        runtime_settings: dict[str, str],
    ) -> None:
        self.case = case
        self._program = program
        self._oracle = oracle
        self._tolerance = tolerance
        self._computed_in = next(filter(None, map(_HINTED.get, runtime_settings.values())), None)
        self._opaque = _outputs_after(program, op_traits.is_opaque)
        self._random = _outputs_after(program, op_traits.is_random) - self._opaque
        self._judge = self.judge_of(
            case.expected, lambda evaluate: program.run(case.inputs, evaluate), self._opaque
        )

    def __call__(self, candidate: Candidate) -> Outcome:
        actual = candidate.run(self.case.inputs)
        if isinstance(actual, Differs):
            return actual
        steady = self._steady_outputs(candidate, actual)
        if isinstance(steady, Differs):
            return steady
        random = self._random_outputs(candidate, actual) if self._random else MATCH
        if len(self._random | self._opaque) == len(self.case.expected) > 0:
            return random if self._random else Inconclusive(rules.NO_PYTORCH_MEANING)
        if isinstance(random, Inconclusive):
            random = Match(f"Outputs {sorted(self._random)} are random, and {random.detail}.")
        return gravest([steady, random])

    def judge_of(self, expected: Sequence[Any], run: Any, skipped: Any = ()) -> OutputJudge:
        """For any values of the graph. ``run`` takes an ``Evaluate``, and computes them."""
        noise = functools.partial(graph_noise, run, expected, self._computed_in)
        return OutputJudge(expected, noise, tolerance=self._tolerance, skipped=skipped)

    def _steady_outputs(self, candidate: Candidate, actual: list[torch.Tensor]) -> Outcome:
        expected = self.case.expected
        if self._random and len(actual) == len(expected):
            actual = [
                comparable(want, got) if index in self._random else got
                for index, (got, want) in enumerate(zip(actual, expected, strict=True))
            ]
        outcome = self._judge.compare(actual)
        if outcome != MATCH and candidate.computed and not self._random:
            followed = follow_choices(
                self._program, self.case.inputs, candidate, actual, self.judge_of, self._opaque
            )
            if isinstance(followed, Match) and self._graph_is_right:
                return followed
        if isinstance(outcome, Match) and _only_nan(expected):
            return Inconclusive(rules.NO_VALID_INPUTS, "every output is NaN in PyTorch too")
        return outcome

    @cached_property
    def _graph_is_right(self) -> bool:
        return not isinstance(self(EagerCandidate(self._program)), Differs)

    def _random_outputs(self, candidate: Candidate, first: list[torch.Tensor]) -> Outcome:
        draws = [first]
        while len(draws) < distribution.DRAWS:
            if isinstance(outputs := candidate.run(self.case.inputs), Differs):
                return outputs
            draws.append(outputs)
        expected = self._reference_draws
        return gravest(distribution.compare_runs(i, draws, expected) for i in sorted(self._random))

    @cached_property
    def _reference_draws(self) -> list[list[Any]]:
        return [self._oracle.draw(self.case.inputs, seed) for seed in range(distribution.DRAWS)]


def sites_with(program: Program, trait: Any) -> list[Site]:
    return [site for site in program.graph.sites.values() if trait(site.call)]


def _outputs_after(program: Program, trait: Any) -> set[int]:
    reached = program.graph.downstream(site.node for site in sites_with(program, trait))
    return {index for index, node in enumerate(program.outputs) if node in reached}


def _only_nan(outputs: Sequence[Any]) -> bool:
    filled = [tensor for tensor in tensors.tensors_in(list(outputs)) if tensor.numel()]
    return bool(filled) and all(t.flatten()[0].isnan() and t.isnan().all() for t in filled)
