"""The dynamic dimensions of a file. What it declares is all there is to go by."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

import sympy
from torch import Tensor

from opcheck.exporter.declared_dims import DeclaredDim
from opcheck.inputs.shapes import Axes, Axis, equal_sizes
from opcheck.inputs.symbols import Sizes
from opcheck.judge.padding import is_padding_mask
from opcheck.models.pairing import Pairing
from opcheck.onnx_graph.file import declared_shape, name_of

_MADE_UP_NAME = re.compile(r"|\?|None|s\d+|unk__\d+|.*_dynamic_axes_\d+")
_MULTIPLE = re.compile(r"([1-9]\d{0,5})\*(\w+)")


def axes_of_file(pairing: Pairing, example: Sequence[Any]) -> Axes:
    axes: list[Axis] = []
    values: dict[Any, int] = {}
    for value in pairing.file.inputs:
        leaf = pairing.inputs[name_of(value)]
        for at, name in enumerate(declared_shape(value) or ()):
            if isinstance(name, int):
                continue
            size, own_label = example[leaf].shape[at], f"{value.name}.shape[{at}]"
            times, root = found.groups() if (found := _MULTIPLE.fullmatch(name)) else (1, name)
            symbol, label = sympy.Symbol(root, integer=True), name
            if (
                root in ("", "?", "None")
                or int(times) * values.get(symbol, size // int(times)) != size
            ):
                times, symbol, label = 1, sympy.Symbol(own_label, integer=True), own_label
            values[symbol] = size // int(times)
            # Such a name does not show that the axis is free of others of its size.
            is_vague = _MADE_UP_NAME.fullmatch(name) or "mask" in name_of(value).lower()
            declared = DeclaredDim("" if is_vague else label)
            axes.append(Axis(leaf, at, label, int(times) * symbol, declared))
    # An input that the file dropped must still fit the others.
    for leaf, given in enumerate(example):
        if isinstance(given, Tensor) and leaf not in pairing.inputs.values():
            for at, size in enumerate(given.shape):
                alike = (a for a in axes if a.axis == at and a.size.xreplace(values) == size)
                if twin := next(alike, None):
                    axes.append(Axis(leaf, at, twin.label, twin.size, twin.declared))
    totals = _totals(axes, values, example)
    others = [axis for axis in axes if axis.size not in totals]
    return Axes(axes, Sizes(values), {**equal_sizes(others, values), **totals})


def _totals(axes: list[Axis], values: dict[Any, int], example: Sequence[Any]) -> dict[Any, Any]:
    """A mask is as long as the past and the new tokens together, even where the past is empty."""
    lengths = list(dict.fromkeys(a.size for a in axes if a.axis and a.size.is_Symbol))
    masks = {a.size for a in axes} - {a.size for a in axes if not is_padding_mask(example[a.leaf])}
    totals: dict[Any, Any] = {}
    for total, first, second in itertools.permutations(lengths, 3):
        parts = values[first], values[second]
        is_sum = values[total] == sum(parts) > 0 and (all(parts) or total in masks)
        if is_sum and not totals.keys() & {first, second}:
            totals.setdefault(total, first + second)
    return totals
