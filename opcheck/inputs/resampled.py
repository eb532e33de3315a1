"""Inputs for an op whose domain is unknown: the rows of its example inputs, drawn anew."""

from collections.abc import Sequence
from typing import Any

import torch

from opcheck.fx.call import Call
from opcheck.inputs.materialized import ImpossibleSizes
from opcheck.inputs.symbols import Sizes


def resampled(call: Call, example: Sequence[Any], sizes: Sizes) -> list[Any]:
    """Raises ``ImpossibleSizes`` if they need values that the example does not have.

    Inputs of one length may belong together row by row, as boxes and scores do, so they are drawn
    alike. No row comes twice, since that would tie, and sorted rows stay sorted.
    """
    lengths = {len(value) for value in example if getattr(value, "ndim", 0)}
    orders = {length: torch.randperm(length) for length in sorted(lengths)}
    in_order = {len(value) for value in example if _is_sorted(value)}
    drawn = []
    for metadata, value in zip(call.inputs, example, strict=True):
        if not getattr(value, "ndim", 0):
            drawn.append(value)
            continue
        rows, *rest = (
            size if _is_unbacked(recorded, sizes) else sizes.evaluate(recorded)
            for recorded, size in zip(metadata.shape, value.shape, strict=True)
        )
        if rows > len(value) or tuple(rest) != value.shape[1:]:
            raise ImpossibleSizes
        chosen = orders[len(value)][:rows]
        chosen = chosen.sort().values if len(value) in in_order else chosen
        drawn.append(value.cpu()[chosen].to(metadata.dtype))
    return drawn


def _is_unbacked(size: Any, sizes: Sizes) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.free_symbols <= sizes.values.keys()


def _is_sorted(value: Any) -> bool:
    if getattr(value, "ndim", 0) != 1 or value.is_complex():
        return False
    steps = value.double().diff()
    return bool((steps >= 0).all() or (steps <= 0).all())
