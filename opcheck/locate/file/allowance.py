"""How much error a stretch's own types and scales explain.

It is measured: the stretch runs again with each of its narrow numbers rounded in another way.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from opcheck.judge import limits
from opcheck.judge.excuses import Excuse
from opcheck.judge.grids import Regridding
from opcheck.locate.file.matching import Counterpart
from opcheck.locate.file.reruns import Rerun
from opcheck.locate.file.walk import Walk
from opcheck.models.trace import Entry
from opcheck.onnx_graph import narrow, op_kinds
from opcheck.onnx_graph.arrays import as_float, is_float
from opcheck.onnx_graph.file import Node
from opcheck.onnx_graph.pieces import PieceRunner
from opcheck.runtimes.protocol import Array, RuntimeFailure

_KEEP_THE_ORDER = op_kinds.RESHAPES | {"Cast", "DequantizeLinear"}
_AFTER_A_PRODUCT = (
    op_kinds.ARITHMETIC | op_kinds.ROUNDINGS | op_kinds.RESHAPES | {"DynamicQuantizeLinear"}
)
_MOST_JOINED = 48


@dataclass(frozen=True)
class Allowance:
    """Both relative to the reference's value. Rounding is measured until it explains enough."""

    error: float
    allowed: float

    @property
    def is_exceeded(self) -> bool:
        return self.error > self.allowed


def allowance_of(
    walk: Walk, runner: PieceRunner, name: str, match: Counterpart
) -> Allowance | None:
    """None if it cannot be measured, as where nodes round out of sight in a subgraph."""
    nodes = walk.stretch(name)
    found = _measured(walk, runner, name, match, nodes)
    if found and not found.is_exceeded and found.error > limits.OUTPUT_SHARE[4]:
        Excuse.NARROW_ROUNDING.use()
    if not found or not found.is_exceeded:
        return found
    joined = _from_the_layers_before(walk, nodes)
    together = _measured(walk, runner, name, match, joined) if joined != nodes else None
    if not together or together.is_exceeded:
        return found
    # A bias may be tuned to its product. Any other node must do better on the file's own values.
    is_bias = _only_scales(walk, nodes) and _only_scales(walk, joined, but_for=op_kinds.is_product)
    if is_bias or together.error < limits.UNDONE_SHARE * found.error:
        Excuse.MOVED_SCALE.use()
        return together
    return found


def _only_scales(
    walk: Walk, nodes: list[Node], but_for: Callable[[str], bool] = lambda op_type: False
) -> bool:
    varying = (node.op_type for node in nodes if not walk.file.fixed.issuperset(node.outputs))
    return all(op_type in _AFTER_A_PRODUCT or but_for(op_type) for op_type in varying)


def _from_the_layers_before(walk: Walk, nodes: list[Node]) -> list[Node]:
    """With the stretches that lead to these nodes, as far back as the nearest products."""
    found, waiting = set(nodes), deque(nodes)
    while waiting and len(found) < len(nodes) + _MOST_JOINED:
        for name in waiting.popleft().inputs:
            before = (
                [node for node in walk.stretch(name) if node not in found]
                if name in walk.matches
                else []
            )
            found.update(before)
            if not any(op_kinds.is_product(node.op_type) for node in before):
                waiting += before
    return sorted(found, key=lambda node: node.index)


def _measured(
    walk: Walk, runner: PieceRunner, name: str, match: Counterpart, nodes: list[Node]
) -> Allowance | None:
    entry = match.entry
    if not is_float(entry.value) or match.actual.size != entry.value.size:
        return None
    allowed = _least(entry.value.dtype, match.lineage.kind)
    if match.error <= allowed:
        return Allowance(match.error, allowed)
    if 0 < _size(entry) < limits.UNDERFLOWING_SIZE:
        return Allowance(match.error, math.inf)
    is_hidden = any(any(op_kinds.subgraphs(n.raw)) and narrow.kind_of_node(n) for n in nodes)
    if is_hidden or walk.is_adrift(nodes) or any(node.is_random for node in nodes):
        return None
    rerun, clipped = Rerun(walk, runner, nodes), _last_grid(walk, name)

    def real(values: dict[str, Array]) -> Array:
        grid = None if is_float(values[name]) else narrow.grid_of(walk.file, name)
        return as_float(grid.to_real(values[name]) if grid else values[name]).reshape(-1)

    def error_of(values: dict[str, Array]) -> float:
        steps = values.get(clipped, walk.values.get(clipped))
        return entry.error_of(_unclipped(real(values), steps, entry))

    try:
        calm = rerun.as_it_is()
        error, size = error_of(calm), _size(entry)
        times = limits.TIMES_REGRIDDED * (1 + limits.FEW_ELEMENTS / math.sqrt(entry.value.size))
        movements, grids = [], None
        for number in range(limits.DISTURBED_RUNS):
            if error <= allowed or (number > 1 and error > limits.HOPELESS_EXCESS * allowed):
                break
            grids = Regridding(number, grids)
            moved = real(rerun.regridded(grids, clipped, wide_too=not match.lineage.kind))
            if math.isfinite(movement := _distance(moved, real(calm), entry) / size / grids.gain):
                movements.append(movement)
                allowed = max(allowed, times * movement)
    except RuntimeFailure:
        return None
    if error > allowed and match.lineage.kind:
        try:
            error = min(error, error_of(rerun.widened()))
        except RuntimeFailure:
            return Allowance(error, allowed) if movements else None
    return Allowance(error, allowed) if movements or error <= allowed else None


def _least(dtype: np.dtype[np.generic], kind: str) -> float:
    """What needs no measuring. The reference rounds too, if it is narrow itself."""
    own = ml_dtypes.finfo(np.dtype(kind)).eps if kind in narrow.HALVES else 0
    eps = float(own) + float(ml_dtypes.finfo(dtype).eps)
    return max(limits.OUTPUT_SHARE[4], limits.STRETCH_EPS * eps)


def _last_grid(walk: Walk, name: str) -> str:
    """The quantized value of which this one is only another form, or else the value itself."""
    while (node := walk.file.producers.get(name)) and node.op_type in _KEEP_THE_ORDER:
        if name in walk.values and not is_float(walk.values[name]):
            break
        name = node.input(0)
    return name


def _unclipped(actual: Array, steps: Array | None, entry: Entry) -> Array:
    """With the reference's value wherever that lies past the end of the grid."""
    if steps is None or steps.size != actual.size or steps.dtype.kind == "b":
        return actual
    if steps.itemsize > (1 if is_float(steps) else 2):
        return actual
    info = ml_dtypes.finfo(steps.dtype) if is_float(steps) else ml_dtypes.iinfo(steps.dtype)
    places, expected = as_float(steps).reshape(-1), as_float(entry.value).reshape(-1)
    above = (places == float(info.max)) & (expected > actual)
    return np.where(above | (places == float(info.min)) & (expected < actual), expected, actual)


def _size(entry: Entry) -> float:
    values = as_float(entry.value).reshape(-1)
    return float(np.linalg.norm(values[_counted(entry)].astype(np.float64))) or math.nan


def _distance(moved: Array, calm: Array, entry: Entry) -> float:
    if moved.shape != calm.shape:
        return math.nan
    counted = _counted(entry)
    with np.errstate(all="ignore"):
        return float(np.linalg.norm(moved[counted].astype(np.float64) - calm[counted]))


def _counted(entry: Entry) -> Array:
    finite = np.isfinite(as_float(entry.value)).reshape(-1)
    return np.asarray(finite if entry.masked is None else finite & ~entry.masked)
