"""Why a narrow file is noisy, and the one list of nodes to keep wide, as measured on a bench."""

import bisect
import functools
import math
import statistics
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
from msgspec.structs import replace

from opcheck.judge import limits
from opcheck.judge.case import Judged
from opcheck.judge.outcome import Differs
from opcheck.locate.file import ranking
from opcheck.locate.file.bench import Bench, ValueRange
from opcheck.locate.file.faults import Fault
from opcheck.locate.file.ranking import Layer
from opcheck.locate.file.stretches import Stretch
from opcheck.onnx_graph import narrow
from opcheck.onnx_graph.file import Node
from opcheck.onnx_graph.quantized import Pair, Unit
from opcheck.onnx_graph.requantizing import Recipe
from opcheck.results import rules
from opcheck.results.base import number
from opcheck.results.precision import Exclusion
from opcheck.results.records import Finding
from opcheck.support import debug
from opcheck.support.cpu import cpu_name
from opcheck.support.progress import OnProgress

T = TypeVar("T")

_MOST_RUNS = 64
_CHEAP_BYTES = 1e8
"""Of weights, over all the copies that a ranking loads."""
_TIMES_FEW = 8
_MOST_SPREAD = 32
_MOST_LISTED = 8
_NEGLIGIBLE_DB = 13
"""A layer this far above the worst adds under a twentieth of its noise."""


def ranked_on(
    bench: Bench, stretches: Sequence[Stretch], is_needed: bool, progress: OnProgress
) -> list[Layer] | None:
    """Worst first. None if the reference has to stand in for the file, with its errors added."""
    units = bench.units
    if not is_needed and len(units) * sum(unit.saved_bytes for unit in units) > _CHEAP_BYTES:
        # That stand-in knows neither fused kernels nor the user's inputs.
        return [] if bench.comparison.agreement.decides or any(u.pairs for u in units) else None
    if is_needed and bench.is_saturation_the_cause:
        return []
    homes = {node: stretch for stretch in reversed(stretches) for node in stretch.nodes}
    if not all(unit.node in homes for unit in units) or not bench.explains_the_noise:
        return None
    layers = [Layer(homes[unit.node], [homes[unit.node]], unit=unit) for unit in units]
    with debug.timed("ranking"):
        found = ranking.rank(
            layers,
            lambda group: bench.alone([layer.unit for layer in group if layer.unit]),
            _MOST_RUNS,
            progress,
        )
    spreads = bench.spreads(_MOST_SPREAD) if is_needed and any(u.pairs for u in units) else {}
    for layer in found:
        if layer.unit and layer.unit.pairs and spreads:
            layer.cause, layer.why = _cause(layer.unit, spreads)
    return found


def _cause(unit: Unit, spreads: dict[Pair, ValueRange]) -> tuple[str, str]:
    own = {pair: spreads[pair] for pair in unit.pairs if pair in spreads and spreads[pair].signal}
    if not own:
        return "", ""
    pair, spread = max(own.items(), key=lambda each: each[1].clipped / each[1].signal)
    rounding = max(each.rounded / each.signal for each in own.values())
    weight, of_weights = unit.weights.get(1), 0.0
    if weight and weight.steps.ndim > 1:
        of_weights = float(np.square(weight.scale).mean() / 12 / np.square(weight.real).mean())
    if spread.clipped / spread.signal > rounding + of_weights:
        times = max(
            seen / (end or math.copysign(float(pair.scale), seen))
            for seen, end in zip((min(spread.lows), max(spread.highs)), pair.range, strict=True)
        )
        return "clipped", (
            f"Its values reach {times:.2g} times the range that calibration saw, and are clipped."
            " Calibrate on inputs like these."
        )
    if weight and of_weights > rounding and weight.scale.size == 1:
        return "coarse", "One scale is too coarse for all its weights. Try per_channel=True."
    return "coarse", "Its range fits its values, but 8 bits are too coarse for that range."


def saturation(bench: Bench) -> tuple[str, str]:
    """The evidence, and the advice."""
    assert bench.without_saturation
    return (
        f"The runtime's uint8 x int8 kernels saturate on this CPU ({cpu_name()}): with the very"
        f" same weights as uint8, the ratio is {bench.without_saturation.db:.1f} dB instead of"
        f" {bench.as_it_is.db:.1f}.",
        "For x86 CPUs without VNNI, quantize with reduce_range=True, or run opcheck fix.",
    )


def as_saturation(judged: Judged, bench: Bench) -> Finding:
    assert isinstance(judged.outcome, Differs)
    attribution, advice = saturation(bench)
    case = {"level": judged.level, "probe": judged.case.probe, "trigger": judged.case.trigger}
    fields = {"stage": "runtime", "party": "runtime", "attribution": attribution, "advice": advice}
    return judged.outcome.finding(**case, **fields)


def by_worth(powers: dict[T, float], size: Callable[[T], int]) -> list[T]:
    """The noisiest first, but a huge layer must earn its bytes."""
    usual = statistics.median(list(filter(None, map(size, powers))) or [1])
    return sorted(powers, key=lambda each: -powers[each] / max(size(each) / 4, usual))


def power_of(db: float) -> float:
    return float(10 ** (-max(db, -300) / 10))


def exclusion(
    bench: Bench, layers: Sequence[Layer], faults: Sequence[Fault], progress: OnProgress
) -> Exclusion | None:
    """``layers`` are those of a file that fails by its noise. An overflow needs none."""
    overflows = (f for f in faults if f.finding.rule_id == rules.HALF_OVERFLOW.id)
    nodes = [node for fault in overflows for node in fault.nodes]
    found = Exclusion(nodes=())
    powers = {layer.unit: power_of(layer.db) for layer in layers if layer.unit}
    if powers and not nodes:
        nodes, found = _measured(bench, by_worth(powers, lambda unit: unit.saved_bytes), progress)
    elif layers:
        least = layers[0].db + _NEGLIGIBLE_DB
        costly = [layer for layer in layers if layer.measured and layer.db < least]
        nodes += (node for layer in costly[:_MOST_LISTED] for node in layer.nodes_to_exclude)
    names = tuple(dict.fromkeys(narrow.name_before_quantization(node) for node in nodes))
    if not names:
        return None
    return replace(found, nodes=names, needs_names=not all(node.raw.name for node in nodes))


def _measured(
    bench: Bench, ordered: Sequence[Unit], progress: OnProgress
) -> tuple[list[Node], Exclusion]:
    """The shortest start of the list that passes, or else as much as is worth excluding."""

    def chosen(count: int) -> frozenset[Unit]:
        return bench.requantizer.with_neighbours(ordered[:count])

    @functools.cache
    def passes(count: int) -> bool:
        progress("Choosing the layers to keep wide", 0, None)
        cases = bench.cases[: _TIMES_FEW * len(bench.few)]
        return bench.passes(bench.tried(Recipe(wide=chosen(count)), cases))

    room = limits.MOST_SAVINGS_LOST * sum(unit.saved_bytes for unit in ordered)
    counts = range(1, len(ordered) + 1)
    most = bisect.bisect_right(counts, room, key=lambda n: sum(u.saved_bytes for u in chosen(n)))
    count = 1 + bisect.bisect_left(range(1, max(1, most)), True, key=passes)
    wide = chosen(count)
    tried = bench.tried(Recipe(wide=wide), bench.cases)
    _, tally, _ = bench.comparison.agreement.gravest(tried.totals)
    has_data = bench.comparison.options.has_inputs
    return [unit.node for unit in bench.units if unit in wide], Exclusion(
        nodes=(),
        snr_db=number(round(tried.db, 1)),
        agreement=tally.value if has_data else None,
        count=tried.totals.count if has_data else 0,
        size=tried.size,
        is_enough=bench.passes(tried),
    )
