"""The rows in which a file's embedding tables differ from the reference's.

An example reads a few rows of thousands, so no run on it can tell a stale table. But only a run
decides, since a tool may have folded a scale into the table.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from opcheck.fx import tensors
from opcheck.judge import limits
from opcheck.models.pairing import Pairing
from opcheck.models.reference import Reference
from opcheck.onnx_graph import op_kinds
from opcheck.onnx_graph.arrays import as_float, is_float
from opcheck.onnx_graph.file import Node
from opcheck.runtimes.protocol import Array

_ROWS_AT_ONCE = 2048
# For each op, the positions of a table and of its ids. None where it takes the first rows.
_LOOKUPS: dict[str, list[tuple[int, int | None]]] = {
    "Gather": [(0, 1)],
    "Slice": [(0, None)],
    "EmbedLayerNormalization": [(2, 0), (3, None), (4, 1)],
}


@dataclass(frozen=True)
class StaleRows:
    table: str
    rows: Array
    """The furthest off first."""
    position: int | None
    """Of the input that holds the ids. None for a table of positions."""

    def reading_them(self, example: list[Any]) -> tuple[list[Any], str]:
        assert self.position is not None
        inputs, ids = list(example), example[self.position]
        inputs[self.position] = torch.from_numpy(np.resize(self.rows, ids.shape)).to(ids.dtype)
        return inputs, f"ids such as {self.rows[0]}, whose rows of {self.table} differ"


def stale_rows(reference: Reference, pairing: Pairing) -> Iterator[StaleRows]:
    file = pairing.file
    for name, position in dict.fromkeys(_lookups(reference, pairing)):
        ours = file.stored[name].numpy()
        rounding = limits.STALE_ROW[ours.itemsize]
        alike = (_row_errors(ours, theirs) for theirs in reference.weights_like(ours.shape))
        errors = min(alike, key=np.mean, default=np.zeros(1))
        count = np.sum(errors > rounding)
        # A table that has nothing in common with this one may be no counterpart at all.
        if count and (count < len(errors) or (position is not None and len(errors) == len(ours))):
            yield StaleRows(name, np.argsort(-errors, kind="stable")[:count], position)


def _lookups(reference: Reference, pairing: Pairing) -> Iterator[tuple[str, int | None]]:
    file, idle = pairing.file, op_kinds.MOVES | op_kinds.ROUNDINGS

    def input_behind(node: Node, slot: int) -> int | None:
        source = node.input(slot)
        while (maker := file.producers.get(source)) and maker.op_type in idle:
            source = maker.inputs[0]
        position = pairing.inputs.get(source)
        is_ids = position is not None and tensors.is_integer(reference.example[position])
        return position if is_ids else None

    for node in file.nodes:
        for slot, ids in _LOOKUPS.get(node.op_type, ()):
            name = node.input(slot)
            if (table := file.stored.get(name)) and len(table.shape) == 2 and table.size:
                yield name, None if ids is None else input_behind(node, ids)


def _row_errors(ours: Array, theirs: Array) -> Array:
    """For each of their rows. Quantized ones are compared up to their scale and zero point."""
    errors = np.ones(len(theirs))
    for start in range(0, len(ours), _ROWS_AT_ONCE):
        rows = slice(start, min(start + _ROWS_AT_ONCE, len(ours)))
        own, other = as_float(ours[rows]), as_float(theirs[rows])
        if not (is_float(ours) and is_float(theirs)):
            own, other = (each - each.mean(1, keepdims=True) for each in (own, other))
            own, other = (each / _lengths(each)[:, None] for each in (own, other))
        error = _lengths(own - other) / np.maximum(_lengths(other), _lengths(own))
        errors[rows] = np.where((own == other).all(1), 0, error)
    return np.nan_to_num(errors, nan=1)


def _lengths(rows: Array) -> Array:
    return np.asarray(np.linalg.norm(rows, axis=1) + 1e-30)
