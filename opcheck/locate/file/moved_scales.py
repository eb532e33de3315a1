"""Telling a wrong value from one that the nodes after it expect to be different.

SmoothQuant, AWQ and equalization move a scale from one layer into the next.
"""

from collections import ChainMap

from opcheck.judge.excuses import Excuse
from opcheck.locate.file.matching import Counterpart, Lineage, Matcher
from opcheck.locate.file.stepping import FileStepper
from opcheck.locate.file.walk import Walk
from opcheck.models.trace import Entry
from opcheck.onnx_graph import op_kinds
from opcheck.onnx_graph.arrays import is_float
from opcheck.onnx_graph.file import Node
from opcheck.runtimes.protocol import Array

_MOST_FOLLOWED = 48


def is_undone_later(
    walk: Walk, stepper: FileStepper, matcher: Matcher, name: str, match: Counterpart
) -> bool:
    """Whether the next layers do better on this value than on the reference's."""
    own, root = walk.values[name], match.entry.root
    right = stepper.stored_like(name, root.value.reshape(own.shape), own)
    sides = ChainMap({name: own}, walk.values), ChainMap({name: right}, walk.values)
    lineages = {name: Lineage.starting_at(match.entry, match.lineage.reach, right)}
    claimed = {*walk.claimed, root}
    after_layers: list[float] = []
    others: list[float] = []
    ahead, past_layer = _ahead(walk, name)
    for node in filter(stepper.runs_alone, ahead):
        needs = stepper.needs(node)
        if not all(each in side for side in sides for each in needs):
            continue
        ours, theirs = (stepper.run(node, side, {}).outputs for side in sides)
        read = [lineages.get(each) or walk.lineage_of(each) for each in needs]
        lineages |= dict.fromkeys(node.outputs, stepper.lineage(node, read, ours))
        sides[0].update(ours)
        sides[1].update(theirs)
        for output in ours.keys() & theirs.keys():
            pair = [stepper.real(output, side[output]) for side in sides]
            if gain := _gain(pair, lineages[output], matcher, claimed):
                (after_layers if output in past_layer else others).append(gain)
    if is_undone := sum(after_layers or others[-1:]) > 0:
        Excuse.MOVED_SCALE.use()
    return is_undone


def _gain(pair: list[Array], lineage: Lineage, matcher: Matcher, claimed: set[Entry]) -> float:
    """By how much the first is nearer than the second to the value that either is most like."""
    found = [matcher.best(each, lineage, claimed) for each in pair if is_float(each)]
    nearest = min(filter(None, found), key=lambda each: each.error, default=None)
    if nearest is None:
        return 0.0
    ours, theirs = (min(nearest.entry.error_of(each), 1.0) for each in pair)
    return theirs**2 - ours**2


def _ahead(walk: Walk, name: str) -> tuple[list[Node], set[str]]:
    """The nodes up to the next layers and their scaling, and the values from those layers on."""
    file, reached, past_layer = walk.file, {name}, set[str]()
    for node in file.nodes[file.producers[name].index + 1 :]:
        if len(reached) > _MOST_FOLLOWED:
            break
        if not reached.intersection(node.inputs) or node.op_type in op_kinds.SIZE_QUERIES:
            continue
        is_layer = op_kinds.is_product(node.op_type) and bool(file.fixed.intersection(node.inputs))
        if past_layer.intersection(node.inputs):
            if node.op_type not in op_kinds.ROUNDINGS | op_kinds.ARITHMETIC | op_kinds.RESHAPES:
                continue
            is_layer = True
        reached.update(node.outputs)
        past_layer.update(node.outputs if is_layer else ())
    return file.behind(reached - {name}, lambda each: each not in walk.values), past_layer
