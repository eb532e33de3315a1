"""Judging the models that are made from one program, all on the same case."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from opcheck.fx.call import Call
from opcheck.fx.graph import Site, eager
from opcheck.fx.program import Program
from opcheck.judge import op_traits
from opcheck.judge.case import Case, Judged
from opcheck.judge.criteria.criterion import Traits
from opcheck.judge.model import OutputJudge
from opcheck.judge.outcome import MATCH, Differs, Match, Outcome
from opcheck.judge.rounding import other_roundings
from opcheck.locate.fx.choices import follow_choices
from opcheck.models.candidates import EagerCandidate, FxCandidate, OnnxCandidate
from opcheck.models.comparison import Comparison
from opcheck.models.model import Model


@dataclass(frozen=True)
class OnCase:
    case: Case
    program: Program
    comparison: Comparison

    def __call__(self, model: Model) -> Outcome:
        return self.settle(self.comparison.judge(self.case, model), model).outcome

    def settle(self, judged: Judged, model: Model) -> Judged:
        inputs, traits = self.case.inputs, self.comparison.traits
        is_open = judged.outcome != MATCH and not (judged.failure or traits.random)
        if not (is_open and isinstance(model, OnnxCandidate | FxCandidate)):
            return judged
        followed = follow_choices(self.program, inputs, model, self.judge_of, traits.opaque)
        is_settled = isinstance(followed, Match)
        if is_settled and not isinstance(self(EagerCandidate(self.program)), Differs):
            return Judged(self.case, followed)
        return judged

    def judge_of(self, expected: Sequence[Any], run: Any, skipped: Any = ()) -> OutputJudge:
        """For any values of the graph. ``run`` takes an ``Evaluate``, and computes them."""
        noise = functools.partial(other_roundings, lambda: run(eager), self.comparison.computed_in)
        tolerance = self.comparison.options.tolerance
        return OutputJudge(expected, noise, tolerance=tolerance, skipped=skipped)


def traits_of(program: Program, has_own_noise: Callable[[Site], bool] = lambda _: False) -> Traits:
    opaque = _outputs_after(program, sites_with(program, op_traits.is_opaque))
    drawing = sites_with(program, op_traits.is_random)
    noisy = _outputs_after(program, drawing) - opaque
    random = _outputs_after(program, filter(has_own_noise, drawing)) - opaque
    return Traits(
        [node.name for node in program.outputs], noisy=noisy, random=random, opaque=opaque
    )


def sites_with(program: Program, trait: Callable[[Call], bool]) -> list[Site]:
    return [site for site in program.graph.sites.values() if trait(site.call)]


def _outputs_after(program: Program, sites: Iterable[Site]) -> set[int]:
    reached = program.graph.downstream(site.node for site in sites)
    return {index for index, node in enumerate(program.outputs) if node in reached}
