"""Telling a discrete choice that rounding flips, such as an argmax, from a fault."""

from dataclasses import replace

from opcheck.judge import limits
from opcheck.judge.case import Judged
from opcheck.judge.outcome import Differs, Match
from opcheck.locate.file.comparison import FileComparison
from opcheck.locate.file.stretches import stretches_of
from opcheck.models.recording import TooMuchToRecord
from opcheck.models.trace import Entry
from opcheck.onnx_graph import op_kinds
from opcheck.onnx_graph.arrays import is_float
from opcheck.runtimes.protocol import RuntimeFailure
from opcheck.support.progress import OnProgress

_JUMPS = op_kinds.CHOICES | {
    *("Round", "Floor", "Ceil", "Sign", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
}


def settled(comparison: FileComparison, judged: Judged, progress: OnProgress) -> Judged:
    """A match instead of a difference, if a flipped choice is all there is to it.

    That needs every stretch to be right on the reference's values, and the whole file to reach
    its first choices within rounding and yet choose otherwise there.
    """
    file, outcome = comparison.file, judged.outcome
    if not isinstance(outcome, Differs) or outcome.output is None or judged.ratios:
        return judged
    behind = file.behind([list(comparison.pairing.outputs)[outcome.output]], lambda name: True)
    if not any(node.op_type in _JUMPS for node in behind):
        return judged
    try:
        walk = comparison.line_up(judged, True, progress)
    except TooMuchToRecord:
        return judged
    pinned = [each for each in stretches_of(walk) if each.match.pinned]
    if not all(each.breaks_a_tie for each in pinned):
        return judged
    jumps = {
        node
        for node in behind
        if node.op_type in _JUMPS and all(name in walk.values for name in node.outputs)
        if any(name in walk.values and is_float(walk.values[name]) for name in node.inputs)
    }
    later = file.downstream(jumps.__contains__)
    first = [node for node in jumps if not later.intersection(node.inputs)]
    read = [name for node in first for name in node.inputs if name in file.producers]
    read = [name for name in dict.fromkeys(read) if name in walk.values]
    made = [n for node in jumps for n in node.outputs if n not in read]
    if not first or any(name not in walk.matches for name in comparison.pairing.outputs):
        return judged
    try:
        nodes = file.behind([*read, *made], lambda name: True)
        feeds = comparison.pairing.feeds(judged.case.inputs)
        arrays = comparison.runner.run(nodes, feeds, [*read, *made], optimization="default")
    except RuntimeFailure:
        return judged
    errors = {
        name: Entry(walk.values[name]).error_of(array)
        for name, array in zip([*read, *made], arrays, strict=True)
    }
    flipped = sorted(
        {
            file.producers[name].name
            for name in made
            if errors[name] > limits.ROUNDING_BEFORE_A_CHOICE
        }
    )
    flipped += (each.principal.name for each in pinned)
    if not flipped or any(errors[name] > limits.ROUNDING_BEFORE_A_CHOICE for name in read):
        return judged
    remark = f"Rounding flips a choice at {flipped[0]}. The file's is right too."
    return replace(judged, outcome=Match(remark), level="none")
