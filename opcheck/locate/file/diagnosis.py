"""Where a file goes wrong on one case, and what its narrow layers cost."""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from opcheck.judge import limits
from opcheck.judge.case import Judged
from opcheck.judge.outcome import Differs
from opcheck.judge.snr import Ratio
from opcheck.locate.file import ranking
from opcheck.locate.file.comparison import FileComparison
from opcheck.locate.file.far_values import wrong_clamps
from opcheck.locate.file.faults import Fault, Faults
from opcheck.locate.file.fusion import wrongly_optimized
from opcheck.locate.file.ranking import Layer
from opcheck.locate.file.stretches import Stretch, inner_stretches, principal_of
from opcheck.locate.file.walk import Walk
from opcheck.models.model import Model
from opcheck.onnx_graph import narrow
from opcheck.onnx_graph.pieces import PieceRunner
from opcheck.results import rules
from opcheck.support import debug
from opcheck.support.progress import OnProgress

Grade = Callable[[Sequence[Ratio]], float]
"""One figure in decibels for all outputs."""
Ranks = Literal["always", "for blame", "never"]
"""When the narrow layers are ranked."""

_MUCH_DB = 6

EVIDENCE = {
    "runtime-optimizer": "The file is right with the runtime's optimizations switched off.",
    "runtime": "The file is right in plain ONNX Runtime on the CPU.",
}


@dataclass(frozen=True)
class Diagnosis:
    """All that lining the file up on one case has shown."""

    judged: Judged
    stage: str
    walk: Walk
    stretches: Sequence[Stretch]
    layers: Sequence[Layer]
    """Worst first, if they were ranked."""
    faults: Sequence[Fault]


def lowest_grade(ratios: Sequence[Ratio]) -> float:
    return min((ratio.grade for ratio in ratios), default=float("inf"))


def stage_of(comparison: FileComparison, judged: Judged, plain: Callable[[], PieceRunner]) -> str:
    """``plain`` gives ONNX Runtime on the CPU, which may be the comparison's own runner."""
    if judged.level == "none" or (judged.ratios and judged.level == "warning"):
        return "file"
    if isinstance(judged.outcome, Differs) and judged.outcome.rule is rules.UNREPEATABLE:
        return "runtime"
    # Whether an overflow shows depends on where the runtime happens to round to float16.
    if comparison.kind == "float16" and lowest_grade(judged.ratios) == -float("inf"):
        return "file"

    def is_right(model: Model) -> bool:
        if comparison.agreement.decides:
            return comparison.is_cured(
                judged, comparison.model(), model, limits.BETTER_ELSEWHERE_DB
            )
        return comparison.judge(judged.case, model).level == "none"

    has_levels = comparison.runner.worker.describe().lower_optimizations
    if has_levels and is_right(comparison.model("none")):
        return "runtime-optimizer"
    if comparison.is_plain:
        return "file"
    return "runtime" if is_right(comparison.model("none", plain())) else "file"


def diagnose(
    comparison: FileComparison,
    judged: Judged,
    stage: str,
    plain: Callable[[], PieceRunner],
    progress: OnProgress,
    example: Diagnosis | None = None,
    ranks: Ranks = "always",
    on_a_bench: Callable[[Sequence[Stretch]], list[Layer] | None] = lambda stretches: None,
) -> Diagnosis:
    """``on_a_bench`` ranks the layers by running the file itself, where it can."""
    is_wrong = judged.level != "none"
    with debug.timed("lining up"):
        search = bool(comparison.kind) or (is_wrong and stage != "runtime-optimizer")
        walk = comparison.line_up(judged, search, progress)
    faults = Faults(comparison, judged, walk, stage, plain, example.stretches if example else ())
    narrow_layers = layers_of(comparison, _finest(walk, faults.stretches))
    # Widening the layers that round most would not bring a lost output back.
    has_overflowed = bool(walk.harmful) and lowest_grade(judged.ratios) == -float("inf")
    ranks_all = ranks == "always" and not has_overflowed

    @functools.cache
    def whole_ranking() -> list[Layer]:
        found = [] if ranks == "never" or not comparison.kind else on_a_bench(faults.stretches)
        if found is None:
            return ranked(comparison, judged, walk, narrow_layers, lowest_grade, progress)
        return found

    def layers(holding: Collection[Stretch] = ()) -> list[Layer]:
        if not holding:
            return whole_ranking()
        some = [layer for layer in narrow_layers if any(s in holding for s in layer.stretches)]
        return ranked(comparison, judged, walk, some, lowest_grade, progress)

    found = faults.find(layers) if stage != "runtime-optimizer" else list(faults.overflows())
    if is_wrong and stage != "file" and not found and isinstance(judged.outcome, Differs):
        nodes = wrongly_optimized(walk, comparison.runner, plain(), comparison.kind)
        outcome = (
            judged.outcome if judged.failure else Differs(rules.WRONG_VALUES, "gives wrong values")
        )
        together = f"{', '.join(node.op_type for node in nodes[:12])} are wrong only together."
        attribution = f"{EVIDENCE[stage]} {together if len(nodes) > 1 else ''}".strip()
        if nodes:
            found = [faults.at(nodes, principal_of(nodes, walk), outcome, attribution=attribution)]
    if judged.case.probe == "example" and not (is_wrong or found):
        found = wrong_clamps(comparison, judged, walk, plain, progress)
    has_ranks = ranks_all or whole_ranking.cache_info().currsize
    return Diagnosis(judged, stage, walk, faults.stretches, layers() if has_ranks else (), found)


def _finest(walk: Walk, stretches: Sequence[Stretch]) -> list[Stretch]:
    """The stretches in a subgraph take the place of its node, where the reference has them."""
    inner = [each for each in inner_stretches(walk) if each.match.entry.root.key is not None]
    holders = {each.principal.holder for each in inner}
    return [each for each in (*stretches, *inner) if not holders.intersection(each.nodes)]


def loss_in_the_runtime(comparison: FileComparison, diagnosis: Diagnosis) -> str:
    """A sentence, if the layers do not account for the noise and the runtime's fusions do."""
    judged = diagnosis.judged
    grade = lowest_grade(judged.ratios)
    if (
        not diagnosis.layers
        or diagnosis.layers[0].unit
        or diagnosis.layers[0].db < grade + 2 * _MUCH_DB
        or diagnosis.stage != "file"
    ):
        return ""
    plain = lowest_grade(comparison.judge(judged.case, comparison.model("none")).ratios)
    if not grade + _MUCH_DB < plain < float("inf") or comparison.kind in narrow.HALVES:
        return ""
    return (
        f"With the runtime's optimizations off, the ratio is {plain:.1f} dB instead of {grade:.1f}:"
        " its fused kernels lose more than the layers do. On an x86 CPU without VNNI, quantizing"
        " with reduce_range=True may help."
    )


def layers_of(comparison: FileComparison, stretches: Sequence[Stretch]) -> list[Layer]:
    return ranking.layers_of(stretches) if comparison.kind else []


def ranked(
    comparison: FileComparison,
    judged: Judged,
    walk: Walk,
    layers: Sequence[Layer],
    grade: Grade,
    progress: OnProgress,
) -> list[Layer]:
    if not layers:
        return []
    pairs, case = comparison.pairing, judged.case
    roots = {stretch.match.entry.root for layer in layers for stretch in layer.stretches}
    disturbed = comparison.reference.disturbed(case.inputs, roots)

    def cost(group: Sequence[Layer]) -> float:
        errors = {entry: error for layer in group for entry, error in layer.errors().items()}
        try:
            outputs = pairs.expected(disturbed(errors))
        except Exception:  # The error made an index invalid, or the like.
            return -float("inf")
        return grade(comparison.ratios(case, outputs))

    with debug.timed("ranking"):
        return ranking.rank(layers, cost, ranking.runs_affordable(walk.trace.entries), progress)
