"""The outputs of a file that follow from random numbers, judged by many draws."""

from collections.abc import Collection

from opcheck.checks.cases import Case
from opcheck.judge import distribution
from opcheck.judge.model import gravest
from opcheck.judge.outcome import Outcome
from opcheck.models.pairing import Pairing
from opcheck.models.reference import Reference
from opcheck.onnx_graph.pieces import PieceRunner
from opcheck.runtimes.protocol import Optimization


def compared(
    case: Case,
    positions: Collection[int],
    reference: Reference,
    pairing: Pairing,
    runner: PieceRunner,
    optimization: Optimization,
) -> Outcome:
    seeds, feeds = range(distribution.DRAWS), pairing.feeds(case.inputs)
    expected = [pairing.expected(reference.draw(case.inputs, seed)) for seed in seeds]
    actual = [
        pairing.actual(runner.run_path(runner.file.path, feeds, optimization), outputs)
        for outputs in expected
    ]
    return gravest(distribution.compare_runs(at, actual, expected) for at in sorted(positions))
