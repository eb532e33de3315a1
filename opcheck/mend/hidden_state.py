"""What a module remembers between calls, and a module that takes and returns it instead."""

import contextlib
import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opcheck.exporter.private import own_tensors, pytree
from opcheck.exporter.steps import Arguments
from opcheck.fx import containers
from opcheck.fx.module_state import state_marks
from opcheck.isolation.snapshot import Copies

KEYWORD = "opcheck_state"


@dataclass(frozen=True)
class StateTensor:
    """One tensor of the state."""

    name: str
    start: Tensor
    example: Tensor
    """As it is after two calls, since zeros or an empty cache would prove little."""
    dynamic: frozenset[int]
    is_assumed: bool
    """The module starts with none, and zeros are taken to mean the same."""


@dataclass(frozen=True)
class Attribute:
    """A buffer, a parameter or any other attribute that a call changes."""

    path: str
    layout: containers.Layout
    parts: Sequence[StateTensor]


@dataclass(frozen=True)
class _Value:
    tensors: list[Tensor]
    layout: containers.Layout
    names: list[str]


def find_state(
    model: torch.nn.Module, calls: Sequence[Arguments], resized: Arguments | None
) -> list[Attribute]:
    """From two calls, and one at other sizes. An attribute that changes its form is left out."""
    copies = Copies(model)
    changed, changed_again = copies.call(_changed_by, calls)
    paths = list(dict.fromkeys([*changed, *changed_again]))
    starts, firsts, seconds = copies.call(_values_between, calls, paths)
    others = firsts
    with contextlib.suppress(Exception):  # The model may not take those sizes.
        others = copies.call(_values_between, [resized], paths)[1] if resized else firsts
    found = []
    for path, start, first, second, other in zip(
        paths, starts, firsts, seconds, others, strict=True
    ):
        is_assumed = not start.tensors
        # What is made once and then only read, such as a table, is no state.
        is_state = first.tensors and (path in changed_again or not is_assumed)
        forms = (second.layout, other.layout, first.layout if is_assumed else start.layout)
        if is_state and all(layout == first.layout for layout in forms):
            given = [None] * len(first.tensors) if is_assumed else start.tensors
            parts = map(_part, first.names, given, first.tensors, second.tensors, other.tensors)
            found.append(Attribute(path, first.layout, list(parts)))
    return found


class WithState(torch.nn.Module):
    """Takes the state as one more keyword, returns the next one last, and remembers nothing."""

    def __init__(self, model: torch.nn.Module, attributes: Sequence[Attribute]) -> None:
        super().__init__()
        self.model, self.training = model, model.training
        self._layouts = {each.path: each.layout for each in attributes}

    @classmethod
    def like(cls, model: torch.nn.Module, attributes: Sequence[Attribute]) -> "WithState":
        """With the model's own signature, by which the exporter names inputs and finds axes."""
        own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        added = inspect.Parameter(KEYWORD, inspect.Parameter.KEYWORD_ONLY)
        parameters = [own, *inspect.signature(model.forward).parameters.values(), added]

        def forward(self: WithState, /, *args: Any, **kwargs: Any) -> Any:
            return self._step(kwargs.pop(KEYWORD), args, kwargs)

        forward.__signature__ = inspect.Signature(sorted(parameters, key=lambda each: each.kind))  # type: ignore[attr-defined]
        made: WithState = type(type(model).__name__, (cls,), {"forward": forward})(
            model, attributes
        )
        return made

    def _step(self, state: Sequence[Tensor], args: Any, kwargs: Mapping[str, Any]) -> Any:
        given = (each.clone() for each in state)
        with _restored(self.model):
            for path, layout in self._layouts.items():
                owner, _, name = path.rpartition(".")
                vars(module := self.model.get_submodule(owner))[name] = layout.rebuild(given)
                for stored in own_tensors(module):
                    stored.pop(name, None)
            outputs = self.model(*args, **kwargs)
            later = [each for path in self._layouts for each in _flattened(self.model, path)[0]]
            return outputs, [each.clone() for each in later]


def _part(
    name: str, start: Tensor | None, first: Tensor, second: Tensor, other: Tensor
) -> StateTensor:
    shapes = [each.shape for each in (start, first, second, other) if each is not None]
    dynamic = frozenset(axis for axis, sizes in enumerate(zip(*shapes)) if len(set(sizes)) > 1)  # noqa: B905
    before = [max(0, 2 * one - two) for one, two in zip(first.shape, second.shape, strict=True)]
    # An empty tensor of any rank may stand for an empty cache.
    if start is None or (not start.numel() and start.dim() != first.dim()):
        return StateTensor(name, first.new_zeros(before), second, dynamic, True)
    return StateTensor(name, start.to(first.dtype), second, dynamic, False)


def _changed_by(model: torch.nn.Module, calls: Sequence[Arguments]) -> list[list[str]]:
    """For each call, the attributes that it changes."""
    found, modules = [], dict(model.named_modules())
    for args, kwargs in calls:
        before = state_marks(model)
        model(*args, **kwargs)
        marks = state_marks(model).items()
        names = [n for n, mark in marks if mark[0] != "generator" and before.get(n) != mark]
        found.append([_attribute_in(name, modules) for name in names])
    return found


def _attribute_in(name: str, modules: Mapping[str, Any]) -> str:
    words = name.partition("[")[0].split(".")
    paths = (".".join(words[: count + 1]) for count in range(len(words)))
    return next(path for path in paths if path not in modules)


def _values_between(
    model: torch.nn.Module, calls: Sequence[Arguments], paths: Sequence[str]
) -> list[list[_Value]]:
    def value(path: str) -> _Value:
        found, layout = _flattened(model, path)
        keyed = pytree.tree_flatten_with_path(layout.rebuild(found))[0]
        keys = [pytree.keystr(key) for key, leaf in keyed if torch.is_tensor(leaf)]
        keys = keys if len(keys) == len(found) else list(map(str, range(len(found))))
        names = [".".join([path, *re.findall(r"\w+", key)]) for key in keys]
        return _Value([each.detach().clone() for each in found], layout, names)

    values = [list(map(value, paths))]
    for args, kwargs in calls:
        model(*args, **kwargs)
        values.append(list(map(value, paths)))
    return values


def _flattened(model: torch.nn.Module, path: str) -> tuple[list[Tensor], containers.Layout]:
    """A Python number, such as a counter, counts as a tensor."""
    owner, _, name = path.rpartition(".")
    value = getattr(model.get_submodule(owner), name, None)
    if isinstance(value, bool | int | float):
        value = torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
    return containers.flatten(value)


@contextlib.contextmanager
def _restored(model: torch.nn.Module) -> Iterator[None]:
    holders: list[dict[str, Any]] = [
        h for each in model.modules() for h in (vars(each), *own_tensors(each))
    ]
    saved = list(map(dict, holders))
    try:
        yield
    finally:
        for holder, content in zip(holders, saved, strict=True):
            holder.clear()
            holder.update(content)
