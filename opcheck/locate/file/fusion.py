"""Finding the nodes that a runtime gets right one by one, and wrong once it optimizes them."""

import bisect

from opcheck.judge import limits
from opcheck.locate.file.walk import Walk
from opcheck.models.trace import Entry
from opcheck.onnx_graph.file import Node
from opcheck.onnx_graph.pieces import PieceRunner
from opcheck.runtimes.protocol import Optimization, RuntimeFailure


def wrongly_optimized(walk: Walk, runner: PieceRunner, plain: PieceRunner, kind: str) -> list[Node]:
    """The shortest run of nodes that differs from plain ONNX Runtime, by two bisections."""
    file = walk.file
    nodes = [node for node in file.nodes if all(name in walk.values for name in node.outputs)]
    returned = set(file.output_names)

    def differs(chosen: list[Node]) -> bool:
        inside = set(chosen)
        made = {name for node in chosen for name in node.outputs}
        piece = file.behind(made, lambda name: name in made or name in walk.deferred)
        outputs = sorted(
            name
            for name in made
            if name in returned or not inside.issuperset(file.readers.get(name, ()))
        )
        sides: list[tuple[PieceRunner, Optimization]] = [(plain, "none"), (runner, "default")]
        results = []
        for side, optimization in sides if outputs else ():
            try:
                results.append(side.run(piece, walk.values, outputs, optimization=optimization))
            except RuntimeFailure:
                return bool(results)
        return any(
            want.shape != got.shape
            or Entry(want).error_of(got) > max(limits.WRONG_FUSION, limits.WITHIN_SIGHT[kind])
            for want, got in zip(*results, strict=True)
        )

    end = 1 + bisect.bisect_left(range(len(nodes)), True, key=lambda at: differs(nodes[: at + 1]))
    if end > len(nodes):
        return []
    start = bisect.bisect_left(range(1, end), True, key=lambda at: not differs(nodes[at:end]))
    # The run may have bystanders from other branches in it.
    made = {name for node in nodes[start:end] for name in node.outputs}
    needed = file.behind(nodes[end - 1].outputs, made.__contains__)
    return needed if differs(needed) else nodes[start:end]
