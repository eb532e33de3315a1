"""Pairing a file with its reference by what it computes, where names do not tell."""

import contextlib
import math
from collections.abc import Sequence

from torch import Tensor

from opcheck.config.options import Options
from opcheck.judge import limits, snr
from opcheck.judge.case import Case
from opcheck.models.pairing import Pairing, input_orders, pair_outputs
from opcheck.models.reference import Reference
from opcheck.onnx_graph.pieces import PieceRunner
from opcheck.runtimes.protocol import Array, RuntimeFailure


def likeliest_pairing(
    reference: Reference,
    runner: PieceRunner,
    example: Case,
    options: Options,
    traced: bool,
    kind: str,
) -> Pairing:
    """``traced`` says that the exporter has just written it, so that nothing is reordered."""
    file, expected = runner.file, reference.expected(example)
    orders = input_orders(file, reference.input_names, example.inputs, options.input_map)
    if traced:
        orders = [o for o in orders if list(o.values()) == sorted(o.values())] or orders
    tried: list[tuple[float, Pairing]] = []
    for inputs in orders:
        arrays: list[Array] | None = None
        with contextlib.suppress(RuntimeFailure):
            feeds = Pairing(file, inputs, {}).feeds(example.inputs)
            arrays = runner.run_path(file.path, feeds, "default")
        sides = reference.output_names, expected, arrays
        pairing = Pairing(file, inputs, pair_outputs(file, *sides, options.output_map, traced))
        tried.append((_nearness(pairing, expected, arrays), pairing))
        if tried[-1][0] > (limits.HALF_DB[1] if kind else limits.ROUGHLY_EQUAL_DB):
            break
    db, best = max(tried, key=lambda each: each[0])
    return best if db > limits.CLEARLY_NEARER_DB + max(0, tried[0][0]) else tried[0][1]


def _nearness(pairing: Pairing, outputs: Sequence[Tensor], arrays: list[Array] | None) -> float:
    if arrays is None:
        return -math.inf
    expected = pairing.expected(outputs)
    found = snr.ratios(list(pairing.outputs), expected, pairing.actual(arrays, expected))
    return min((ratio.db for ratio in found), default=-math.inf)
