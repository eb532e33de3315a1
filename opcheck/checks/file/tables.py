"""Inputs that read the rows in which a file's embedding table differs from the reference's.

An example reads a few rows of thousands, so no run on it can tell a stale table.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from opcheck.checks.file.pairing import Pairing
from opcheck.checks.file.reference import Reference
from opcheck.checks.file.trace import as_float, is_float
from opcheck.fx import tensors
from opcheck.onnx_graph import op_kinds
from opcheck.runtimes.protocol import Array

_ROWS_AT_ONCE = 2048
_MOST_TABLES = 3
# By the bytes of an element: how far storage alone moves a row.
_ROUNDING = {1: 0.7, 2: 1e-2, 4: 1e-4, 8: 1e-4}


def inputs_at_other_rows(reference: Reference, pairing: Pairing) -> Iterator[tuple[list[Any], str]]:
    """Only a run decides, since a tool may have folded a scale into the table."""
    found = 0
    for name, position in _lookups(reference, pairing):
        ours = pairing.file.array(pairing.file.stored[name])
        errors = min(
            (_row_errors(ours, theirs) for theirs in reference.weights_shaped(ours.shape)),
            key=np.mean,
            default=np.zeros(1),
        )
        if found < _MOST_TABLES and (count := np.sum(errors > _ROUNDING[ours.itemsize])):
            found += 1
            inputs, ids = list(reference.example), reference.example[position]
            worst = np.argsort(-errors)[:count]
            inputs[position] = torch.from_numpy(np.resize(worst, ids.shape)).to(ids.dtype)
            yield inputs, f"ids such as {worst[0]}, whose rows of {name} differ"


def _lookups(reference: Reference, pairing: Pairing) -> Iterator[tuple[str, int]]:
    """Each table that is read by an input's own values, and the position of that input."""
    file, idle = pairing.file, op_kinds.MOVES | op_kinds.ROUNDINGS
    for node in file.nodes:
        if node.op_type != "Gather" or (table := file.stored.get(node.inputs[0])) is None:
            continue
        source = node.inputs[1]
        while (maker := file.producers.get(source)) and maker.op_type in idle:
            source = maker.inputs[0]
        position = pairing.inputs.get(source)
        is_read = position is not None and tensors.is_integer(reference.example[position])
        if is_read and len(table.dims) == 2 and all(table.dims):
            yield node.inputs[0], pairing.inputs[source]


def _row_errors(ours: Array, theirs: Array) -> Array:
    """Relative to each row. Quantized rows are compared up to their scale and zero point."""
    errors = []
    for start in range(0, len(ours), _ROWS_AT_ONCE):
        own, other = (as_float(each[start : start + _ROWS_AT_ONCE]) for each in (ours, theirs))
        if not (is_float(ours) and is_float(theirs)):
            own, other = (each - each.mean(1, keepdims=True) for each in (own, other))
            own, other = (each / _lengths(each)[:, None] for each in (own, other))
        errors.append(_lengths(own - other) / np.maximum(_lengths(other), _lengths(own)))
        errors[-1][(own == other).all(1)] = 0
    return np.nan_to_num(np.concatenate(errors), nan=1)


def _lengths(rows: Array) -> Array:
    return np.asarray(np.linalg.norm(rows, axis=1) + 1e-30)
