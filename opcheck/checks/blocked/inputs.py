"""Blockers that lie in what goes into the model and comes out of it."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch

from opcheck.exporter.declared_dims import DeclaredDim, declared_dims
from opcheck.exporter.observed import InputAxis
from opcheck.fx import containers, tensors
from opcheck.locate import blockers
from opcheck.locate.blockers import Blocker
from opcheck.models.subject import Subject
from opcheck.results.base import Location


class Unfit(Exception):
    """``dynamic_shapes`` does not fit the inputs. Its text completes "since"."""


def named_arguments(subject: Subject) -> dict[str, Any]:
    assert subject.arguments is not None
    args, kwargs = subject.arguments
    return dict(inspect.signature(subject.model.forward).bind(*args, **kwargs).arguments)


def unknown_inputs(subject: Subject, line: Location | None) -> Iterator[Blocker]:
    assert subject.arguments is not None
    args, kwargs = subject.arguments
    positional = inspect.signature(subject.model.forward).bind_partial(*args).arguments
    for name, value in (positional | kwargs).items():
        yield from unknown_in(value, f"the input {name}", line)


def unknown_in(value: Any, holder: str, line: Location | None) -> Iterator[Blocker]:
    with containers.registered(value) as kinds:
        kinds = [*kinds, *containers.unknown_types(value)]
    for kind in kinds:
        yield blockers.unknown_type(kind, holder, line)


def dynamic_axes(subject: Subject) -> dict[InputAxis, DeclaredDim]:
    """By the index among the tensors of ``containers.flatten``. Raises ``Unfit``."""
    arguments, dynamic_shapes = subject.exporter.arguments(subject.model, subject.args)
    index_of = {id(tensor): i for i, tensor in enumerate(containers.flatten(arguments)[0])}
    with containers.registered(arguments):
        leaves = tensors.leaves(arguments)
        try:
            declared = declared_dims(subject.model, arguments, dynamic_shapes)
        except Exception as error:
            raise Unfit(_how_it_differs(subject, dynamic_shapes)) from error
    axes: dict[InputAxis, DeclaredDim] = {}
    named: dict[str, int] = {}
    for (leaf, axis), dim in declared.items():
        if isinstance(value := leaves[leaf], torch.Tensor):
            _require_fit(value, axis, dim, named)
            axes[index_of[id(value)], int(axis or 0) % value.ndim] = dim
        elif axis is not None:
            raise Unfit(f"it gives axes to an argument of type {type(value).__name__}")
    return axes


def _require_fit(
    tensor: torch.Tensor, axis: int | None, dim: DeclaredDim, named: dict[str, int]
) -> None:
    shape, name = list(tensor.shape), dim.name or "a dimension"
    if not isinstance(axis, int):
        raise Unfit(f"it gives {name} to a tensor of shape {shape} without the number of an axis")
    if not -tensor.ndim <= axis < tensor.ndim:
        raise Unfit(f"it names axis {axis} of a tensor of shape {shape}")
    if not dim.lower <= shape[axis] <= dim.upper:
        raise Unfit(f"{name} is {shape[axis]} in the example, outside its declared bounds")
    if dim.may_state_lower and named.setdefault(dim.name, shape[axis]) != shape[axis]:
        raise Unfit(f"{name} is {named[name]} in one input and {shape[axis]} in another")


def _how_it_differs(subject: Subject, dynamic_shapes: Any) -> str:
    names = named_arguments(subject)
    if isinstance(dynamic_shapes, dict) and dynamic_shapes.keys() != names.keys():
        given = ", ".join(map(str, dynamic_shapes))
        return f"its keys are {given}, and the arguments are {', '.join(names)}"
    if isinstance(dynamic_shapes, tuple | list) and len(dynamic_shapes) != len(names):
        return f"its length is {len(dynamic_shapes)}, and that of the arguments is {len(names)}"
    return "it is not nested as they are"
