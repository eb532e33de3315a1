"""Which input and output of the file is which of the reference's."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from opcheck.fx import tensors
from opcheck.judge import limits
from opcheck.judge.outcome import Differs
from opcheck.models.model import as_difference
from opcheck.models.trace import Entry
from opcheck.onnx_graph import containers
from opcheck.onnx_graph.arrays import is_float
from opcheck.onnx_graph.file import OnnxFile, declared_dtype, declared_shape, name_of
from opcheck.onnx_graph.pieces import PieceRunner
from opcheck.runtimes.protocol import Array, Optimization, RuntimeFailure
from opcheck.support.errors import InputError, unknown

_MOST_ORDERS = 24
_MOST_STEPS = 10_000


@dataclass(frozen=True)
class Pairing:
    """For names of the file, positions among the reference's inputs and outputs."""

    file: OnnxFile
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]

    def feeds(self, values: Sequence[Any]) -> dict[str, Array]:
        feeds = {}
        optional = (each for each in self.file.optional_inputs if each.name in self.inputs)
        for declared in (*self.file.inputs, *optional):
            with np.errstate(all="ignore"):
                array = tensors.to_array(values[self.inputs[name_of(declared)]])
                feeds[name_of(declared)] = array.astype(_dtype(declared), copy=False)
        return feeds

    def expected(self, outputs: Sequence[Any]) -> list[Any]:
        return [outputs[at] for at in self.outputs.values() if at < len(outputs)]

    def actual(self, arrays: Sequence[Array], expected: Sequence[Tensor]) -> list[Tensor]:
        """The paired outputs. One that was only narrowed gets the reference's dtype again."""
        named = dict(zip(self.file.output_names, arrays, strict=True))
        found = [tensors.from_array(named[name]) for name in self.outputs]
        wanted = [tensors.as_real(each) for each in expected]
        return [
            got.to(want.dtype) if got.is_floating_point() == want.is_floating_point() else got
            for got, want in zip(found, wanted, strict=True)
        ]


@dataclass(frozen=True)
class PairedFile:
    """A file in a runtime, as a model with the reference's inputs and outputs."""

    runner: PieceRunner
    pairing: Pairing
    like: Sequence[Tensor]
    """The reference's outputs on any inputs, for their dtypes."""
    optimization: Optimization = "default"
    kept: Mapping[str, str] = field(default_factory=dict)
    """The outputs that it feeds to its own next call, each with its input."""
    state: dict[str, Array] = field(default_factory=dict)

    def run(self, inputs: Sequence[Any]) -> list[Tensor] | Differs:
        feeds, path = self.pairing.feeds(inputs) | self.state, self.runner.file.path
        try:
            arrays = self.runner.run_path(path, feeds, self.optimization)
        except RuntimeFailure as failure:
            return as_difference(failure)
        named = zip(self.pairing.file.output_names, arrays, strict=True)
        self.state.update((self.kept[name], array) for name, array in named if name in self.kept)
        return self.pairing.actual(arrays, self.pairing.expected(self.like))


def input_orders(
    file: OnnxFile, names: Sequence[str], values: Sequence[Any], given: Mapping[str, str | int]
) -> list[dict[str, int]]:
    """The ways to pair the inputs, likeliest first. There are several only if names do not tell."""
    numbers = [at for at, value in enumerate(values) if isinstance(value, Tensor | int | float)]
    declared = {name_of(value): value for value in (*file.inputs, *file.optional_inputs)}
    known = by_name(list(declared), names, given, "input")
    known = {
        name: at
        for name, at in known.items()
        if at in numbers and (name in given or _fits(declared[name], values[at], is_named=True))
    }
    free = sorted(set(numbers) - set(known.values()), key=lambda at: (_is_plain(values[at]), at))
    choices = {
        name_of(value): [at for at in free if _fits(value, values[at])]
        for value in file.inputs
        if name_of(value) not in known
    }
    orders = [{**known, **rest} for rest in itertools.islice(_distinct(choices), _MOST_ORDERS)]
    # What is left of the reference's inputs may be for those that have a default in the file.
    are_weights = len(file.optional_inputs) > len(free) - len(choices)
    for order, value in itertools.product(orders, () if are_weights else file.optional_inputs):
        spare = (at for at in free if at not in order.values() and not _is_plain(values[at]))
        if (at := next((at for at in spare if _fits(value, values[at])), None)) is not None:
            order.setdefault(name_of(value), at)
    misfits = [name for name, at in known.items() if not _fits_sizes(declared[name], values[at])]
    if not orders or misfits:
        ours = [_described(names[at], at, values[at]) for at in numbers]
        raise _unpaired("input", ours, file.inputs)
    return orders


def pair_outputs(
    file: OnnxFile,
    names: Sequence[str],
    expected: Sequence[Tensor],
    actual: Sequence[Array] | None,
    given: Mapping[str, str | int],
    in_order: bool,
) -> dict[str, int]:
    """By name, else by value, else by position. ``actual`` is None if the file does not run."""
    own = [name_of(value) for value in file.outputs]
    if in_order and not given and len(own) == len(expected):
        return dict(zip(own, range(len(own)), strict=True))
    pairs = by_name(own, names, given, "output")
    # State that the reference keeps inside may have the very values of one of its outputs.
    kept = {f"{value.name}.next" for value in file.optional_inputs if len(own) > len(expected)}
    # A module has no text to compare with, and another file has it under the same name.
    texts = {value.name for value in file.outputs if containers.is_text(value)} - pairs.keys()
    wanted = [Entry(tensors.to_array(each)) for each in expected]

    def left() -> tuple[list[str], list[int]]:
        positions = [at for at in range(len(expected)) if at not in pairs.values()]
        return [name for name in own if name not in pairs and name not in kept | texts], positions

    errors = {
        (name, at): wanted[at].error_of(array)
        for name, array in zip(own, actual or (), strict=False)
        for at in left()[1]
        if name in left()[0] and array.shape == wanted[at].value.shape
        if is_float(array) == is_float(wanted[at].value)
    }
    ranked = sorted(errors, key=lambda pair: (errors[pair], pair[1] != own.index(pair[0])))
    for most in (limits.SAME_OUTPUT, math.inf):
        unpaired, positions = left()
        if most == math.inf and len(unpaired) == len(positions):
            alike = all(pair in errors for pair in zip(unpaired, positions, strict=True))
            if alike or not errors:
                break
        for name, at in ranked:
            if errors[name, at] <= most and name not in pairs and at not in pairs.values():
                pairs[name] = at
    unpaired, positions = left()
    if len(unpaired) == len(positions) or actual is None:
        pairs.update(zip(unpaired, positions, strict=False))
    elif unpaired and positions:
        ours = [_described(names[at], at, value) for at, value in enumerate(expected)]
        raise _unpaired("output", ours, file.outputs)
    return {name: pairs[name] for name in own if name in pairs}


def by_name(
    own: Sequence[str], theirs: Sequence[str], given: Mapping[str, str | int], what: str
) -> dict[str, int]:
    pairs = {}
    for name, partner in given.items():
        if name not in own:
            raise unknown(f"{what} of the file:", name, own)
        if partner in theirs:
            pairs[name] = theirs.index(partner)
        elif str(partner).isdecimal() and int(partner) < len(theirs):
            pairs[name] = int(partner)
        else:
            choices = [each or str(at) for at, each in enumerate(theirs)]
            raise unknown(f"{what} of the reference:", str(partner), choices)
    positions = {_plain_name(name): at for at, name in enumerate(theirs) if name}
    for name in own:
        at = positions.get(_plain_name(name))
        if at is not None and name not in pairs and at not in pairs.values():
            pairs[name] = at
    return pairs


def _distinct(choices: Mapping[str, list[int]]) -> Iterator[dict[str, int]]:
    waiting: list[tuple[int, ...]] = [()]
    lists = list(choices.values())
    for _ in range(_MOST_STEPS):
        if not waiting:
            return
        if len(chosen := waiting.pop()) == len(lists):
            yield dict(zip(choices, chosen, strict=True))
        else:
            waiting += ((*chosen, at) for at in reversed(lists[len(chosen)]) if at not in chosen)


def _fits(declared: ir.Value, value: Any, is_named: bool = False) -> bool:
    if declared_dtype(declared) is None:
        return False
    same_kind = ("float" in _dtype(declared).name) == is_float(tensors.to_array(value))
    return _fits_sizes(declared, value) and (is_named or same_kind)


def _fits_sizes(declared: ir.Value, value: Any) -> bool:
    sizes, shape = declared_shape(declared), tensors.to_array(value).shape
    if sizes is None:
        return True
    pairs = zip(sizes, shape, strict=False)
    return len(sizes) == len(shape) and all(isinstance(a, str) or a == b for a, b in pairs)


def _unpaired(what: str, ours: list[str], theirs: Sequence[ir.Value]) -> InputError:
    listed = []
    for value in theirs:
        sizes = ", ".join(str(size or "?") for size in declared_shape(value) or ())
        is_tensor = declared_dtype(value) is not None
        listed.append(
            f"{name_of(value)} ({f'{_dtype(value)}[{sizes}]' if is_tensor else 'no tensor'})"
        )
    return InputError(
        f"The {what}s cannot be paired. The reference has: {', '.join(ours) or 'none'}. The file"
        f" has: {', '.join(listed)}. Pair them with --map-{what} FILE_NAME=REFERENCE_NAME, or"
        f" Options({what}_map=...); a position will do for the reference's name."
    )


def _described(name: str, position: int, value: Any) -> str:
    return f"{name or position} ({tensors.info(value)})"


def _dtype(declared: ir.Value) -> np.dtype[Any]:
    return np.dtype(declared_dtype(declared))


def _is_plain(value: Any) -> bool:
    return not isinstance(value, torch.Tensor)


def _plain_name(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name).strip("_").lower()
