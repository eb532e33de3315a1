"""Made-up values for the clamps inside a file, which no input of the model may be able to reach.

Both sides get the same offsets on the output of each layer, and are then lined up again.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from opcheck.judge import limits
from opcheck.judge.case import Judged
from opcheck.locate.file.comparison import FileComparison, Offsets
from opcheck.locate.file.faults import Fault, Faults
from opcheck.locate.file.stretches import Stretch, stretches_of
from opcheck.locate.file.walk import Walk
from opcheck.models.trace import Entry
from opcheck.onnx_graph import op_kinds
from opcheck.onnx_graph.pieces import PieceRunner
from opcheck.runtimes.protocol import Array
from opcheck.support import debug
from opcheck.support.progress import OnProgress

_CLAMPS = (
    *("clip", "clamp", "hardtanh", "relu6", "hardsigmoid", "hardswish", "softplus", "threshold"),
    *("minimum", "maximum", "onnx.min", "onnx.max"),
)


def wrong_clamps(
    comparison: FileComparison,
    judged: Judged,
    walk: Walk,
    plain: Callable[[], PieceRunner],
    progress: OnProgress,
) -> list[Fault]:
    """``walk`` has found nothing wrong on this case."""
    options = comparison.options
    if "materialized" not in options.probes or comparison.kind or comparison.traits.random:
        return []
    if not (offsets := _offsets(walk, stretches_of(walk), options.seed)):
        return []
    try:
        far = comparison.line_up(judged, False, progress, offsets)
    except Exception as error:  # The offsets made an index invalid, or the like.
        debug.note_error("while trying larger values inside", error)
        return []
    if far.matches.keys() >= walk.matches.keys():
        return []
    far = comparison.line_up(judged, True, progress, offsets)
    case = replace(judged.case, probe="materialized", trigger="larger values between its layers")
    faults = Faults(comparison, replace(judged, case=case, level="error"), far, "file", plain)
    return faults.among(_is_wrong_clamp)


def _offsets(walk: Walk, stretches: Sequence[Stretch], seed: int) -> Offsets:
    """By the file's name for each layer's output. Empty if no clamp follows a layer."""
    layers = [
        each
        for each in stretches
        if each.match.entry.root.key is not None and each.match.actual.dtype == np.float32
        if each.match.lineage.reach and op_kinds.is_product(each.principal.op_type)
    ]
    first = min((each.match.entry.index for each in layers), default=len(walk.trace.entries))
    ops = [entry.op for entry in walk.trace.entries[first:] if entry.reach]
    if not layers or not any(map(_is_clamp, [*ops, *(node.op for node in walk.file.nodes)])):
        return {}
    generator, drawn = np.random.default_rng(seed % 2**32), dict[Entry, Array]()
    for root in dict.fromkeys(each.match.entry.root for each in layers):
        factors = generator.uniform(0, limits.MOST_OFFSET, root.value.size).astype(np.float32)
        drawn[root] = np.nan_to_num(root.value.reshape(-1) * factors, posinf=0, neginf=0)
    return {each.value: (root := each.match.entry.root, drawn[root]) for each in layers}


def _is_wrong_clamp(stretch: Stretch) -> bool:
    """Any other difference may come of the offsets, if the file has folded two layers into one."""
    ops = [*(node.op for node in stretch.nodes), *(op.op for op in stretch.ops)]
    return stretch.match.error > limits.WRONG_ON_OFFSETS and any(map(_is_clamp, ops))


def _is_clamp(op: str) -> bool:
    name = op.lower().removesuffix("_")
    return name.endswith(_CLAMPS) or "clamp" in name
