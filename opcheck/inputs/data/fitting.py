"""From rows as people keep them to cases that the model takes."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opcheck.exporter.private import pytree
from opcheck.fx import tensors
from opcheck.inputs.data import files
from opcheck.inputs.data.files import ByNameOrOrder, Raw, StoredRow
from opcheck.inputs.data.source import Data
from opcheck.judge.case import Case, Inputs, Source
from opcheck.onnx_graph.file import OnnxFile, declared_dtype, declared_shape
from opcheck.support.errors import InputError

_Piece = tuple[list[Any], list[Source], bool]
"""Leaves, the inputs that they hold, and whether each of those is a row of the batch."""


@dataclass
class Fitter:
    """Leaves labels out, and gives each sample the example's dtypes and a batch axis."""

    data: Data
    example: Inputs
    names: Sequence[Sequence[str]]
    """Each way in which the inputs may be named."""
    leaves_of: Callable[[Any], list[Any]]
    is_dynamic: Callable[[int, int], bool]
    """By input and axis."""
    caveats: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._tensors = [at for at, each in enumerate(self.example) if torch.is_tensor(each)]
        arrays = [at for at in self._tensors if self.example[at].ndim]
        self._batch = len(self.example[arrays[0]]) if arrays else 0
        self._batched = [at for at in arrays if len(self.example[at]) == self._batch]
        is_free = any(self.is_dynamic(at, 0) for at in self._batched)
        self._label: Tensor | None = None
        self._fixed = 0 if is_free else self._batch

    def cases(self, whoever_wants: bool = False) -> Iterator[Case]:
        wants = None if whoever_wants else self.data.wants

        def kind(piece: _Piece) -> object:
            leaves, _, by_row = piece
            return by_row and self._fixed and [leaves[at].shape[1:] for at in self._batched]

        for regroups, pieces in itertools.groupby(self._pieces(wants or (lambda *_: True)), kind):
            for leaves, sources, by_row in self._regrouped(pieces) if regroups else pieces:
                first, last = sources[0], sources[-1]
                trigger = f"input{'' if by_row else ' set'} {first.position}"
                if sources[1:]:
                    trigger = f"inputs {first.position} to {last.position}"
                trigger += f", {first.name}" if first.name else ""
                yield Case(
                    "user",
                    [leaves],
                    "real",
                    trigger,
                    sources=sources,
                    by_row=by_row,
                    label=self._label,
                )

    def _pieces(self, wants: Callable[[range, int], bool]) -> Iterator[_Piece]:
        position, block = 0, self._fixed or 1
        for row in self.data.rows(self._batch):
            if not row.is_batch and not wants(range(position, position + 1), block):
                position += 1
                continue
            for leaves, sources, by_row in self._of_row(row, position):
                if wants(range(position, position := position + len(sources)), block):
                    yield leaves, sources, by_row

    def _of_row(self, row: StoredRow, position: int) -> Iterator[_Piece]:
        self.data = row.origin or self.data
        with files.reading(row.name or f"input set {position}"):
            given = row.read()
            given = Raw([given]) if isinstance(given, str) and self.data.pretrained else given
            text = " | ".join(given.texts) if isinstance(given, Raw) else ""
            try:
                leaves = self._leaves(self._encoded(given) if isinstance(given, Raw) else given)
            except InputError as error:
                where = f"Input set {position}" + (f" ({row.name})" if row.name else "")
                cause = str(error).removesuffix(".")
                raise InputError(f"{where} does not fit the model: {cause}.") from None
        given_tensors = all(torch.is_tensor(leaves[at]) for at in self._batched)
        extra = {leaves[at].ndim - self.example[at].ndim for at in self._batched if given_tensors}
        count = len(leaves[self._batched[0]]) if extra in ({0}, {1}) else 0
        if extra == {-1}:
            leaves = self._mapped(leaves, lambda leaf: leaf[None])
        if not row.is_batch or not count or any(len(leaves[at]) != count for at in self._batched):
            by_row = extra == {-1} or (isinstance(given, Raw) and count == 1)
            yield leaves, [Source(position, row.name, text)], by_row
            return
        sources = [Source(position + at, row.name and f"{row.name}[{at}]") for at in range(count)]
        if extra == {0}:
            yield leaves, sources, True
        for at, source in enumerate(sources if extra == {1} else ()):
            yield self._mapped(leaves, lambda leaf, at=at: leaf[at]), [source], False

    def _regrouped(self, pieces: Iterable[_Piece]) -> Iterator[_Piece]:
        """In batches of the one size that the file takes. The last is filled up with repeats."""
        samples = (
            (self._mapped(leaves, lambda leaf, at=at: leaf[at]), source)
            for leaves, sources, _ in pieces
            for at, source in enumerate(sources)
        )
        while some := list(itertools.islice(samples, self._fixed)):
            filled = [each for each, _ in itertools.islice(itertools.cycle(some), self._fixed)]
            leaves = [
                torch.stack([each[at] for each in filled]) if at in self._batched else leaf
                for at, leaf in enumerate(filled[0])
            ]
            yield leaves, [source for _, source in some], True

    def _mapped(self, leaves: Inputs, change: Callable[..., Tensor]) -> list[Any]:
        return [change(leaf) if at in self._batched else leaf for at, leaf in enumerate(leaves)]

    def _encoded(self, raw: Raw) -> Any:
        if (pretrained := self.data.pretrained) is None:
            raise InputError(
                "texts, pictures and sounds need an hf: target to make tensors of them"
            )
        if raw.medium:
            rate = getattr(pretrained.processor, "sampling_rate", None)
            medium = files.sound(raw.medium, rate) if rate else files.picture(raw.medium)
            return pretrained.encode(media=[medium])
        at = next((names.index("input_ids") for names in self.names if "input_ids" in names), None)
        length = None if at is None or self.is_dynamic(at, 1) else self.example[at].shape[-1]
        return pretrained.encode(raw.texts[-1:], questions=raw.texts[:-1], length=length)

    def _leaves(self, given: Any) -> list[Any]:
        given = _with_tensors(given)
        is_replayed = isinstance(given, tuple) and len(given) == len(self.example)
        if self.data.adapt and not is_replayed:
            given = self.data.adapt(given)
        errors = []
        for reading, caveat in self._readings(given):
            try:
                leaves = self.leaves_of(reading)
            except InputError as error:
                errors.append(error)
            else:
                self.caveats += [caveat] if caveat and caveat not in self.caveats else []
                return list(map(_like, leaves, self.example))
        values = list(given.values()) if isinstance(given, ByNameOrOrder) else given
        values = [values] if torch.is_tensor(values) else values
        is_flat = isinstance(values, list | tuple) and len(values) == len(tensors.leaves(values))
        if is_flat and len(values) == len(self.example):
            return list(map(_like, values, self.example))
        raise errors[0]

    def _readings(self, given: Any) -> Iterator[tuple[Any, str]]:
        """The likeliest first, each with what the user should know of it."""
        yield given, ""
        if isinstance(given, Mapping):
            for names in filter(set(given).issuperset, self.names):
                unused = ", ".join(str(key) for key in given if key not in names)
                caveat = f"These parts of your inputs were left out, as in the example: {unused}."
                yield {name: given[name] for name in names}, caveat
        for count in range(len(given) - 1, 0, -1) if isinstance(given, list | tuple) else ():
            forms = {tensors.info(each) for each in tensors.tensors_in(given[:count])}
            # One that is just like an input is more likely another input than a label.
            if self.data.has_labels or forms.isdisjoint(map(tensors.info, given[count:])):
                caveat = f"Each input set was cut after item {count}: the rest is taken for labels."
                self._label = given[-1] if torch.is_tensor(given[-1]) else None
                yield tuple(given[:count]), caveat
                for names in self.names:
                    if count == len(names) == len(tensors.tensors_in(given[:count])):
                        yield dict(zip(names, given, strict=False)), caveat
                if count == 1 and isinstance(given[0], Mapping | list | tuple):
                    yield from ((inner, caveat) for inner, _ in self._readings(given[0]))


def first_inputs(data: Data, file: OnnxFile) -> list[Any] | None:
    """An example for a file that has none but its declarations."""
    names, shapes = file.input_names, [declared_shape(value) for value in file.inputs]
    like = [
        tensors.from_array(np.zeros((), declared_dtype(value))).expand(
            [size if isinstance(size, int) else 1 for size in shape or ()]
        )
        for value, shape in zip(file.inputs, shapes, strict=True)
    ]

    def leaves_of(given: Any) -> list[Any]:
        if isinstance(given, list | tuple) and [type(each) for each in given] == [dict]:
            [given] = given
        if not isinstance(given, Mapping) or given.keys() != set(names):
            has = list(given) if isinstance(given, Mapping) else []
            lacks = [name for name in names if name not in has]
            raise InputError(f"it lacks {lacks}, and has {has or 'another number of values'}")
        return [given[name] for name in names]

    def is_dynamic(leaf: int, axis: int) -> bool:
        return not isinstance((shapes[leaf] or [""] * 2)[axis], int)

    known = [each if shape is not None else None for each, shape in zip(like, shapes, strict=True)]
    cases = Fitter(data.peeking(), known, [names], leaves_of, is_dynamic).cases(True)
    return next((list(case.inputs) for case in cases), None)


def _with_tensors(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OUS":
        return tensors.from_array(np.array(value, value.dtype.newbyteorder("=")))
    if isinstance(value, ByNameOrOrder):
        return ByNameOrOrder(_with_tensors(dict(value)))
    if isinstance(value, Mapping) and type(value) not in pytree.SUPPORTED_NODES:
        value = dict(value)  # As a tokenizer gives them.
    if type(value) is dict:
        return {key: _with_tensors(each) for key, each in value.items()}
    return type(value)(map(_with_tensors, value)) if type(value) in (list, tuple) else value


def _like(value: Any, example: Any) -> Any:
    """A copy, since a generator may fill the same tensor again."""
    if not torch.is_tensor(example):
        is_number = isinstance(example, int | float) and torch.is_tensor(value)
        return value.item() if is_number and value.numel() == 1 else value
    if not isinstance(value, Tensor | int | float):
        raise InputError(f"it has a {type(value).__name__} where the example has a tensor")
    value = torch.as_tensor(value).detach()
    is_pixels = value.dtype == torch.uint8 and example.is_floating_point()
    is_mask = example.dtype == torch.bool and bool(((value == 0) | (value == 1)).all())
    if is_pixels or not (is_mask or torch.can_cast(value.dtype, example.dtype)):
        raise InputError(f"it has {tensors.info(value)} for {tensors.info(example)}")
    return value.to(example.device, example.dtype, copy=True)
