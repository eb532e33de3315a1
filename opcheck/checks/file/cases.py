"""Other inputs for a whole file. What the file declares is all there is to go by."""

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opcheck.checks.cases import Case
from opcheck.config.options import Options
from opcheck.fx import tensors
from opcheck.inputs import edge
from opcheck.inputs.other_values import other_values
from opcheck.inputs.shapes import resized_along
from opcheck.inputs.thresholds import crossings
from opcheck.isolation.link import Died
from opcheck.locate.size_patterns import find_pattern
from opcheck.models.module_runs import Rejected
from opcheck.models.pairing import Pairing
from opcheck.models.reference import Reference
from opcheck.onnx_graph.file import declared_shape, name_of
from opcheck.results.cures import SizePattern
from opcheck.runtimes.protocol import RuntimeFailure
from opcheck.support.errors import InputError

_MOST_DIMENSIONS_ALONE = 4
_IMAGE_STRIDE = 32
_MOST_GROWTH = 4
_LONGEST = 520
_LOUDER = 4
_MOST_THRESHOLD_CASES = 8
_FARTHEST = 2050
_MOST_FAR_BYTES = 32_000_000
_MADE_UP_NAME = re.compile(r"|\?|None|s\d+|unk__\d+|.*_dynamic_axes_\d+")


@dataclass(frozen=True)
class _Dimension:
    """Axes of the inputs that change together."""

    name: str
    size: int
    axes: list[tuple[int, int]]
    is_vague: bool


def real_case(reference: Reference, probe: str, inputs: Sequence[Any], trigger: str = "") -> Case:
    try:
        return Case(probe, inputs, reference.run(inputs), trigger)
    except (Rejected, RuntimeFailure) as error:
        name = trigger.capitalize() or "The example inputs"
        raise InputError(f"{name}: the reference itself raises {error.text}") from error


class FileCases:
    def __init__(self, reference: Reference, pairing: Pairing, options: Options) -> None:
        self._reference, self._pairing, self._options = reference, pairing, options
        self._example = reference.example
        self.dimensions = self._dimensions()
        self._sizes: dict[str, dict[str, int]] = {}
        self.caveats: list[str] = []

    def user(self) -> Iterator[Case]:
        for number, given in enumerate(self._options.inputs):
            try:
                inputs = self._leaves_of(given)
            except InputError as error:
                raise InputError(f"Input set {number} does not fit the model: {error}.") from None
            yield real_case(self._reference, "user", inputs, f"input set {number}")

    def other_values(self) -> Iterator[Case]:
        candidates = other_values(self._example, self._options.seed)
        yield from self.first_accepted("materialized", ((each, "") for each in candidates))

    def larger_values(self) -> Iterator[Case]:
        """A clip, or a function's tail, may lie beyond all that the example reaches."""
        inputs = [value * _LOUDER if _is_signal(value) else value for value in self._example]
        if any(map(_is_signal, self._example)):
            trigger = f"values {_LOUDER} times as large"
            yield from self.first_accepted("materialized", [(inputs, trigger)])

    def sizes(self) -> Iterator[Case]:
        """All dimensions at once: larger, smallest and far larger; then each alone."""
        dimensions = self.dimensions
        odd = {d.name: d.size + 1 + d.size % 2 + 2 * (n % 4) for n, d in enumerate(dimensions)}
        larger = [
            odd,
            {d.name: d.size + 1 for d in dimensions},
            {
                d.name: d.size + (_IMAGE_STRIDE if d.size >= _IMAGE_STRIDE else 2)
                for d in dimensions
            },
            {d.name: 2 * d.size for d in dimensions},
        ]
        smaller = [dict.fromkeys(odd, 1), {d.name: max(1, d.size // 2) for d in dimensions}]
        # Windows and tables often hold for every size near the example.
        lengths = [d for d in dimensions if any(axis for _, axis in d.axes)]
        far = [{d.name: n * d.size for d in lengths if n * d.size <= _LONGEST} for n in (3, 2)]
        alone = [
            [{d.name: size} for size in (d.size - 1, d.size + 1, 2 * d.size) if size > 0]
            for d in dimensions[:_MOST_DIMENSIONS_ALONE]
        ]
        seen = [{d.name: d.size for d in dimensions}]
        found = False
        for number, aim in enumerate([larger, smaller, far, *alone]):
            if found and number > 2 and "edge" not in self._options.probes:
                break
            fresh = [sizes for change in aim if (sizes := {**seen[0], **change}) not in seen]
            seen += fresh
            for case in self.first_accepted("shapes", map(self._resized, fresh)):
                found |= number == 0
                yield case

    def past_thresholds(self, thresholds: Sequence[tuple[int, int]]) -> Iterator[Case]:
        """For each size that Python compares with a number, a size on the other side."""
        example = {dimension.name: dimension.size for dimension in self.dimensions}
        for change in itertools.islice(crossings(example, thresholds), _MOST_THRESHOLD_CASES):
            yield from self._far(change)

    def as_long_as(self, length: int) -> Iterator[Case]:
        """Each dimension but the batch that is shorter than this."""
        for dimension in self.dimensions:
            if dimension.size < length and any(axis for _, axis in dimension.axes):
                yield from self._far({dimension.name: length})

    def _far(self, change: Mapping[str, int]) -> Iterator[Case]:
        example = {dimension.name: dimension.size for dimension in self.dimensions}
        growth = math.prod(size / max(example[name], 1) for name, size in change.items())
        is_small = growth * tensors.byte_size(self._example) <= _MOST_FAR_BYTES
        if growth <= _MOST_GROWTH or (is_small and max(change.values()) <= _FARTHEST):
            yield from self.first_accepted("shapes", [self._resized({**example, **change})])
        elif not self.caveats:
            listed = ", ".join(f"{name}={size}" for name, size in change.items())
            self.caveats.append(
                f"The file may part from the model at about {listed}. That was too large to try:"
                " give such an input with --inputs."
            )

    def size_pattern(self, failing: Case, is_right: Callable[[Case], bool]) -> SizePattern | None:
        """Of the first dimension that fails on its own."""
        example = {dimension.name: dimension.size for dimension in self.dimensions}

        wrong = self._sizes[failing.trigger]

        def works(name: str, size: int) -> bool | None:
            if size > max(_MOST_GROWTH * max(example[name], _IMAGE_STRIDE), wrong[name] + 1):
                return None
            cases = self.first_accepted("shapes", [self._resized({**example, name: size})])
            return next(map(is_right, cases), None)

        for name, size in wrong.items():
            if size != example[name] and works(name, size) is False:
                return find_pattern(name, example[name], size, functools.partial(works, name))
        return None

    def edge(self, is_lossy: bool) -> Iterator[Case]:
        """A lossy file is made for ordinary values, so it gets only other masks."""
        example, free = self._example, list(self._pairing.inputs.values())
        for side in ("left", "right"):
            padded = [_padded(value, side) for value in example]
            if any(new is not old for new, old in zip(padded, example, strict=True)):
                yield from self.first_accepted("edge", [(padded, f"masks padded on the {side}")])
        for kind in () if is_lossy else edge.edge_classes():
            if kind.applies_to([example[position] for position in free]):
                torch.manual_seed(self._options.seed)
                inputs = kind.overwrite(example, free, 0)
                if self._survive_narrowing(inputs):
                    yield from self.first_accepted("edge", [(inputs, kind.name)], kind.may_overflow)

    def first_accepted(
        self, probe: str, candidates: Iterable[tuple[list[Any], str]], finite: bool = True
    ) -> Iterator[Case]:
        for inputs, trigger in candidates:
            try:
                expected = self._reference.run(inputs, made_up=True)
            except (
                Rejected,
                RuntimeFailure,
                Died,
            ):  # The reference decides which inputs are valid.
                continue
            if not finite or all(each.isfinite().all() for each in expected):
                yield Case(probe, inputs, expected, trigger)
                return

    def _leaves_of(self, given: Any) -> list[Any]:
        """A set may also be by the names of the file's inputs, as its feeds are."""
        positions = self._pairing.inputs
        if not isinstance(given, Mapping) or given.keys() != positions.keys():
            return self._reference.leaves_of(given)
        inputs = list(self._example)
        for name, at in positions.items():
            inputs[at] = torch.as_tensor(given[name]).to(torch.as_tensor(inputs[at]).dtype)
        return inputs

    def _survive_narrowing(self, inputs: Sequence[Any]) -> bool:
        feeds = self._pairing.feeds(inputs)
        return all(
            not tensors.is_integer(inputs[at]) or (feeds[name] == inputs[at].numpy()).all()
            for name, at in self._pairing.inputs.items()
        )

    def _resized(self, sizes: dict[str, int]) -> tuple[list[Any], str]:
        torch.manual_seed(self._options.seed)
        sizes = self._with_sums(sizes)
        inputs = list(self._example)
        for dimension in self.dimensions:
            for position, axis in dimension.axes:
                inputs[position] = resized_along(inputs[position], axis, sizes[dimension.name])
        trigger = ", ".join(f"{name}={size}" for name, size in sizes.items())
        self._sizes[trigger] = sizes
        return inputs, trigger

    def _with_sums(self, sizes: dict[str, int]) -> dict[str, int]:
        """A mask is as long as the past and the new tokens together."""
        sizes = dict(sizes)
        lengths = [d for d in self.dimensions if any(axis for _, axis in d.axes)]
        for total, first, second in itertools.permutations(lengths, 3):
            if total.size == first.size + second.size and total.size > max(first.size, second.size):
                sizes[total.name] = sizes[first.name] + sizes[second.name]
        return sizes

    def _dimensions(self) -> list[_Dimension]:
        found: list[_Dimension] = []
        example, names = self._example, dict[str, _Dimension]()
        derived = " ".join(
            size
            for value in self._pairing.file.inputs
            for size in declared_shape(value) or ()
            if isinstance(size, str) and "*" in size
        )
        for value in self._pairing.file.inputs:
            position = self._pairing.inputs[name_of(value)]
            for axis, name in enumerate(declared_shape(value) or ()):
                # A size such as 2*half has rules that the file does not state.
                if isinstance(name, int) or (name and name in derived):
                    continue
                size = example[position].shape[axis]
                twins = (
                    d
                    for d in found
                    if d.size == size and d.axes[0][1] == axis
                    if _is_vague(name, name_of(value)) or d.is_vague
                )
                dimension = names.get(name) or next(twins, None)
                if dimension is None or dimension.size != size:
                    label = name if name and name not in names else f"{value.name}.shape[{axis}]"
                    found.append(
                        dimension := _Dimension(label, size, [], _is_vague(name, name_of(value)))
                    )
                dimension.axes.append((position, axis))
                if name and name not in ("?", "None"):
                    names.setdefault(name, dimension)
        # An input that the file dropped must still fit the others.
        for position, value in enumerate(example):
            if isinstance(value, Tensor) and position not in self._pairing.inputs.values():
                for dimension, (axis, size) in itertools.product(found, enumerate(value.shape)):
                    if (dimension.size, dimension.axes[0][1]) == (size, axis):
                        dimension.axes.append((position, axis))
        return found


def _is_signal(value: Any) -> bool:
    """Masks, counts, pixels and probabilities are floats too, but must stay in their range."""
    if not (isinstance(value, Tensor) and value.dtype in (torch.float32, torch.float64)):
        return False
    is_unbounded = (value < 0).any() and (value.abs() > 1).any()
    return bool(is_unbounded and (value != value.round()).any())


def _is_vague(axis_name: str, input_name: str) -> bool:
    """Whether the name does not show that the axis is free of others of its size."""
    return bool(_MADE_UP_NAME.fullmatch(axis_name)) or "mask" in input_name.lower()


def _padded(value: Any, side: str) -> Any:
    """For what may be an attention mask: rows of ones, some of them ending in zeros."""
    if not isinstance(value, Tensor) or value.ndim != 2 or value.shape[1] < 2:
        return value
    if not ((value == 0) | (value == 1)).all() or not value.any(1).all():
        return value
    mask, count = torch.ones_like(value), max(1, value.shape[1] // 3)
    mask[-1, slice(count) if side == "left" else slice(-count, None)] = 0
    return mask
