"""Which outputs of a model feed which inputs, and what goes along with them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from opcheck.fx import tensors
from opcheck.inputs.shapes import Axes
from opcheck.judge.case import Inputs, Outputs
from opcheck.models.loop import Loop, Place
from opcheck.models.pairing import Pairing
from opcheck.models.reference import Reference
from opcheck.onnx_graph.file import name_of
from opcheck.support.errors import InputError, unknown

_OF_TIME = {"past", "present", "prev", "previous", "old", "next", "new", "updated", "final"}
_OF_SIDE = {"in", "input", "inputs", "out", "output", "outputs", "init", "initial", "n"}
_SURELY_STATE = {"past", "present", "state", "cache", "caches", "carry"}
_STATE = _SURELY_STATE | {"states", "h", "c", "hidden", "cell", "mem", "mems", "kv", "history"}
_POSITION = re.compile(r"pos|offset|start|step|index|idx|cache_?len|past_?len", re.IGNORECASE)
_SHORT_FORMS = re.compile(r"\b(h|c|state)[nx]\b")


@dataclass(frozen=True)
class Ends:
    """For the names of a file, positions among the reference's inputs and outputs."""

    inputs: Mapping[str, int]
    outputs: Mapping[str, int]
    kept: Mapping[str, str] = field(default_factory=dict)
    """The file's state that the reference keeps inside: for each output, its input."""

    @classmethod
    def of(cls, pairing: Pairing, given: Mapping[str, str] | None) -> "Ends":
        """Such state has an initializer, for the first call."""
        file = pairing.file
        spare = [name_of(each) for each in file.optional_inputs if each.name not in pairing.inputs]
        stems = {_stem(name): name for name in spare}
        kept = {}
        for output in (name for name in file.output_names if name not in pairing.outputs):
            named = output.removesuffix(".next") if given is None else given.get(output)
            if name := named if named in spare else given is None and stems.get(_stem(output)):
                kept[output] = name
        return cls(pairing.inputs, pairing.outputs, kept)


def loop_of(
    reference: Reference,
    outputs: Outputs,
    ends: Ends,
    axes: Axes,
    given: Mapping[str, str] | None,
    guesses: bool,
) -> Loop | None:
    """``outputs`` are the example's. Without ``guesses``, only clear signs count."""
    example, kept = reference.example, ends.kept
    if given is None and not kept and len(tensors.tensors_in(example)) < 2:
        return None
    sides = _Sides(reference, outputs, ends, axes)
    if given is None:
        links = sides.by_name()
        links |= sides.by_use(links, guesses)
    else:
        links = dict(sides.told(*pair) for pair in given.items() if pair[0] not in kept)
    if not (links or kept):
        return None
    dynamic = {
        (each.leaf, each.axis): range(each.declared.lower, each.declared.upper + 1)
        for each in axes.axes
        if each.axis is not None
    }
    loop = Loop(example, dynamic, links, bool(kept))
    return sides.with_roles(loop)


def words(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+|(?<=\d)(?=\D)|(?<=\D)(?=\d)", " ", name).lower()
    return _SHORT_FORMS.sub(r"\1", re.sub(r"\bkey values\b", "", spaced)).split()


class _Sides:
    def __init__(self, reference: Reference, outputs: Outputs, ends: Ends, axes: Axes) -> None:
        self._axes = axes.axes
        self._reference, self._example, self._outputs = reference, reference.example, outputs
        self._inputs = _names(ends.inputs, reference.input_names, self._example)
        self._results = _names(ends.outputs, reference.output_names, outputs)

    def told(self, output: str, given: str) -> tuple[int, int]:
        pair = _position("output", output, self._results), _position("input", given, self._inputs)
        if not self._can_feed(*pair):
            got, wanted = tensors.info(self._outputs[pair[0]]), tensors.info(self._example[pair[1]])
            raise InputError(f"The state {output} is {got}, which cannot feed {given}, {wanted}.")
        return pair

    def by_name(self) -> dict[int, int]:
        """The file's names first, then the reference's."""
        links: dict[int, int] = {}
        for source in (0, 1):
            stems: dict[tuple[str, ...], list[int]] = {}
            for at, names in self._inputs.items():
                stem = _stem(names[source])
                for form in {stem, stem[:-1] if stem[-1:] == ("0",) and len(stem) == 2 else stem}:
                    stems.setdefault(form, []).append(at)
            for output, names in self._results.items():
                for at in stems.get(_stem(names[source]), ()) if names[source] else ():
                    said = {*words(names[source]), *words(self._inputs[at][source])}
                    is_first = at == min(self._inputs)
                    is_free = output not in links and at not in links.values()
                    is_said = said & (_SURELY_STATE if is_first else _STATE | _OF_TIME)
                    has_stem = _stem(names[source]) or {"past", "present"} <= said
                    if is_free and is_said and has_stem and self._can_feed(output, at):
                        links[output] = at
        return links

    def by_use(self, named: Mapping[int, int], guesses: bool) -> dict[int, int]:
        """State comes after the data and the answer, and in the same order on both sides."""
        data, *others = [at for at in self._inputs if at not in named.values()] or [0]
        free = [output for output in self._results if output not in named]
        links: dict[int, int] = {}
        for at in reversed(others):
            value, said = self._example[at], {*words(" ".join(self._inputs[at]))}
            for output in (o for o in reversed(free) if self._can_feed(o, at)):
                result, has_answer = self._outputs[output], len(free) > 1
                if result.equal(value):
                    continue
                if result.shape != value.shape:
                    is_state = has_answer and (_is_appended(value, result) or bool(said & _STATE))
                elif not value.is_floating_point():
                    is_state = has_answer and value.ndim < 2 and bool((result > value).all())
                elif said & _STATE:
                    is_state = True
                else:
                    is_own = guesses and value.shape != self._example[data].shape
                    is_state = has_answer and (is_own or not value.any())
                if is_state and "mask" not in said:
                    links[output] = at
                    free.remove(output)
                    break
        # Alone, such a number is more likely a length than a counter.
        has_more = named or any(self._example[at].is_floating_point() for at in links.values())
        return links if has_more else {}

    def with_roles(self, loop: Loop) -> Loop:
        example, outputs = self._example, self._outputs
        rest = [at for at in self._inputs if at not in loop.links.values() and example[at].numel()]
        grown = (
            ((at, axis), size - example[at].shape[axis])
            for output, at in loop.links.items()
            for axis, size in enumerate(outputs[output].shape)
            if size > example[at].shape[axis]
        )
        past, new = next(grown, (None, None))
        is_aside = re.compile("mask|position|use_cache").search
        data = next((at for at in rest if not is_aside(" ".join(self._inputs[at]))), None)
        if data is None:
            return replace(loop, past=past)
        shape, rest = example[data].shape, [at for at in rest if at != data]
        times = [axis for axis in range(1, len(shape)) if shape[axis] == new]
        if tensors.is_integer(example[data]) and len(shape) == 2:
            times = [1]
        elif not times:
            times = [axis for axis in range(1, len(shape)) if (data, axis) in loop.dynamic]
        axis = min(times, key=lambda axis: (data, axis) not in loop.dynamic, default=None)
        loop = replace(loop, data=data, axis=axis)
        # A cache that is cut to a window no longer grows, once it is full.
        loop = replace(loop, past=past or next(self._lengths(loop), None))
        masks = tuple(at for at in rest if self._is_mask(at, loop))
        positions = tuple(at for at in rest if at not in masks and self._is_position(at, loop))
        return replace(
            loop, masks=masks, positions=positions, logits=next(self._logits(loop), None)
        )

    def _lengths(self, loop: Loop) -> Iterator[Place]:
        """The state's dynamic axes that the data does not share, the last one first."""
        shared = {each.size for each in self._axes if each.leaf == loop.data}
        for each in reversed(self._axes):
            if each.leaf in loop.links.values() and each.size not in shared:
                yield each.leaf, each.axis or 0

    def _is_mask(self, at: int, loop: Loop) -> bool:
        value, name = self._example[at], " ".join(self._inputs[at]).lower()
        total = loop.seen(self._example) + loop.length(self._example)
        if not loop.past or value.ndim < 2 or value.shape[-1] != total or "encoder" in name:
            return False
        is_binary = value.ndim == 2 and bool(
            ((value == 0) | (value == 1)).all() & value[:, -1].all()
        )
        return is_binary or ("mask" in name and value.ndim > 2)

    def _is_position(self, at: int, loop: Loop) -> bool:
        value, name = self._example[at], " ".join(self._inputs[at])
        if not tensors.is_integer(value) or re.search("type|mask|encoder", name):
            return False
        seen, new = loop.seen(self._example), loop.length(self._example)
        counts = value.shape[-1:] == (new,) and bool((value == seen + torch.arange(new)).all())
        is_offset = value.numel() == 1 and int(value) == seen
        return bool(_POSITION.search(name) or (loop.past and (counts or is_offset)))

    def _logits(self, loop: Loop) -> Iterator[int]:
        tokens, model = self._example[loop.data or 0], getattr(self._reference, "model", None)
        if not tensors.is_integer(tokens):
            return
        tables = (
            m for m in (model.modules() if model else ()) if isinstance(m, torch.nn.Embedding)
        )
        counts = {table.num_embeddings for table in tables if table.num_embeddings > tokens.max()}
        for output, names in self._results.items():
            value = self._outputs[output]
            if output not in loop.links and value.ndim in (2, 3) and value.is_floating_point():
                is_named = "logit" in " ".join(names) and value.shape[-1] > tokens.max()
                scores = is_named or value.shape[-1] in counts
                if scores and value.shape[:1] == tokens.shape[:1]:
                    yield output

    def _can_feed(self, output: int, at: int) -> bool:
        result, value = self._outputs[output], self._example[at]
        is_alike = result.ndim == value.ndim and tensors.is_inexact(result) == tensors.is_inexact(
            value
        )
        return is_alike and sum(map(int.__ne__, result.shape, value.shape)) <= 1


def _names(own: Mapping[str, int], theirs: Sequence[str], values: Inputs) -> dict[int, list[str]]:
    """Of the tensors that the file has: its name for each, and the reference's."""
    pairs = sorted((at, name) for name, at in own.items() if at < len(values))
    return {at: [name, theirs[at]] for at, name in pairs if isinstance(values[at], Tensor)}


def _position(side: str, name: Any, known: Mapping[int, Sequence[str]]) -> int:
    for source in (0, 1, 2):
        for at, names in known.items():
            if str(name) == (*names, str(at))[source]:
                return at
    raise unknown(f"{side} in state:", str(name), [names[0] for names in known.values()])


def _stem(name: str) -> tuple[str, ...]:
    return tuple(word for word in words(name) if word not in _OF_TIME | _OF_SIDE)


def _is_appended(value: Tensor, result: Tensor) -> bool:
    start = result[tuple(map(slice, value.shape))]
    return result.numel() > value.numel() and start.equal(value)
