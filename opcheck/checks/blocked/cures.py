"""Changes that need no edit of the model. One counts only if its export passes a whole check."""

import contextlib
import functools
import inspect
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from opcheck.checks.blocked.trial import Trial, is_right, is_right_when_traced
from opcheck.config.options import Options
from opcheck.exporter.private import pytree
from opcheck.exporter.steps import Arguments
from opcheck.fx import containers, source, tensors
from opcheck.inputs.shapes import resized_along
from opcheck.isolation.forking import isolated
from opcheck.isolation.link import Died
from opcheck.locate.blockers import Blocker, Kind, registration
from opcheck.models.by_module import EagerRun, ModuleCall, run_eagerly
from opcheck.models.subject import Subject
from opcheck.results.cures import STRICT, TRACED, Cure
from opcheck.support import debug

_MOST_FLIPS = 16


@dataclass(frozen=True)
class _Idea:
    change: str
    works: Callable[[], bool]


def find_cure(
    subject: Subject,
    options: Options,
    blockers: Sequence[Blocker],
    run: EagerRun | None,
    deadline: float,
) -> Cure | None:
    """The mildest that works. ``run`` is None for an export that did not raise.

    The deadline is in ``time.monotonic``.
    """
    arguments, dynamic_shapes = subject.exporter.arguments(subject.model, subject.args)
    layers = run.repeated_layers if run else []
    trial = Trial(subject.model, arguments, dynamic_shapes, subject.exporter, options, layers)
    kinds = {blocker.kind for blocker in blockers}
    ideas: list[_Idea] = []
    if Kind.DYNAMIC_SHAPES in kinds:
        return None
    if run:
        ideas += itertools.islice(_flips(trial, run, blockers), _MOST_FLIPS)
    if run and kinds == {Kind.UNKNOWN_TYPE}:
        ideas += _registrations(trial, run)
    if Kind.UNKNOWN_TYPE not in kinds:
        ideas += _larger_example(trial, subject)
        if kinds <= {Kind.FROZEN_SIZE, Kind.OTHER}:
            change = f"{STRICT}, and that program as the model"
            ideas.append(_Idea(change, lambda: is_right(replace(trial, strict=True))))
        ideas.append(_traced(trial, subject, blockers))
    working = (idea for idea in ideas if _works(idea, deadline - time.monotonic()))
    return next((Cure(change=idea.change) for idea in working), None)


def _works(idea: _Idea, seconds: float) -> bool:
    def attempt() -> bool:
        try:
            return idea.works()
        except Exception as error:  # Most ideas end so: the export still raises.
            debug.note_error(f"while trying {idea.change}", error)
            return False

    with debug.timed(f"trying {idea.change}"), contextlib.suppress(Died):
        return seconds > 0 and isolated(attempt, seconds)
    return False


def _registrations(trial: Trial, run: EagerRun) -> Iterator[_Idea]:
    values = trial.arguments, run.returned

    def works() -> bool:
        with containers.registered(values):
            return is_right(trial)

    with containers.registered(values) as kinds:
        calls = " and ".join(map(registration, kinds))
    if kinds:
        yield _Idea(f"{calls} before the export", works)


def _larger_example(trial: Trial, subject: Subject) -> Iterator[_Idea]:
    """torch may fix a size of 0 or 1. The user's own example must still come out right."""
    leaves, structure = pytree.tree_flatten(trial.arguments)
    names: dict[str, None] = {}
    for (leaf, axis), declared in subject.declared_dims.items():
        if axis is not None and leaves[leaf].shape[axis] < 2 <= declared.upper:
            leaves[leaf] = resized_along(leaves[leaf], axis, 2)
            names[declared.name or f"axis {axis} of input {leaf}"] = None
    if names:
        args, kwargs = trial.arguments
        options = replace(trial.options, inputs=(*trial.options.inputs, (*args, kwargs)))
        larger = replace(trial, arguments=pytree.tree_unflatten(leaves, structure), options=options)
        yield _Idea(f"an example of size 2 in {' and '.join(names)}", lambda: is_right(larger))


def _traced(trial: Trial, subject: Subject, blockers: Sequence[Blocker]) -> _Idea:
    baked_in = Kind.VALUE_IN_PYTHON, Kind.SIZE_FROM_DATA
    lines = [blocker.line for blocker in blockers if blocker.kind in baked_in]
    declared = subject.declared_dims
    change = TRACED + (", and the dynamic dimensions in dynamic_axes" if declared else "")
    return _Idea(change, lambda: is_right_when_traced(trial, declared, lines))


def _flips(trial: Trial, run: EagerRun, blockers: Sequence[Blocker]) -> Iterator[_Idea]:
    """Of the model's own switches, then of those of the modules that the user's code calls."""
    for name, value in _switches(run.root):
        flipped = _with_keyword(trial, name, value)
        is_new = flipped.dynamic_shapes is not trial.dynamic_shapes
        change = f"{name}={value}" + (", with None for it in dynamic_shapes" if is_new else "")
        yield _Idea(change, functools.partial(_is_right_and_the_same, flipped, run))

    def works(call: ModuleCall, name: str, value: bool) -> bool:
        def flip(module: torch.nn.Module, args: Any, kwargs: Any) -> Arguments:
            return _given(module, (args, kwargs), name, value)

        with call.module.register_forward_pre_hook(flip, with_kwargs=True):
            return _is_right_and_the_same(trial, run)

    for caller in run.root.walk():
        place = source.definition_of(caller.module.forward)
        for call in caller.children if place and not source.is_installed(place) else ():
            for name, value in _switches(call) if _is_involved(call, blockers) else ():
                change = f"{name}={value} in the call of {call.name}"
                yield _Idea(change, functools.partial(works, call, name, value))


def _is_involved(call: ModuleCall, blockers: Sequence[Blocker]) -> bool:
    """Whether a blocker lies under this module's forward, or may be what it returns."""
    code = getattr(inspect.unwrap(call.module.forward), "__code__", None)
    if code is None or call.repeats:
        return False
    lines = {(code.co_filename, line) for *_, line in code.co_lines()}
    return any(
        blocker.kind is Kind.UNKNOWN_TYPE or any((f.path, f.line) in lines for f in blocker.stack)
        for blocker in blockers
    )


def _switches(call: ModuleCall) -> Iterator[tuple[str, bool]]:
    """Each boolean argument of forward, with the values that it does not have."""
    signature = inspect.signature(call.module.forward)
    args, kwargs = call.layout.rebuild(call.inputs)
    given = signature.bind(*args, **kwargs).arguments | kwargs
    defaults = {name: parameter.default for name, parameter in signature.parameters.items()}
    for name, current in (defaults | given).items():
        annotation = getattr(signature.parameters.get(name), "annotation", "")
        if isinstance(current, bool):
            yield name, not current
        elif current is None and "bool" in str(annotation):
            yield from ((name, False), (name, True))


def _given(module: torch.nn.Module, arguments: Arguments, name: str, value: bool) -> Arguments:
    args, kwargs = arguments
    positional = list(inspect.signature(module.forward).parameters)[: len(args)]
    if name not in positional:
        return args, {**kwargs, name: value}
    at = positional.index(name)
    return (*args[:at], value, *args[at + 1 :]), kwargs


def _with_keyword(trial: Trial, name: str, value: bool) -> Trial:
    arguments, shapes = _given(trial.model, trial.arguments, name, value), trial.dynamic_shapes
    if (
        shapes
        and isinstance(shapes, dict | tuple | list)
        and arguments[1].keys() - trial.arguments[1]
    ):
        args, kwargs = trial.arguments
        names = inspect.signature(trial.model.forward).bind(*args, **kwargs).arguments
        by_name = shapes if isinstance(shapes, dict) else dict(zip(names, shapes, strict=False))
        shapes = {**by_name, name: None}
    return replace(trial, arguments=arguments, dynamic_shapes=shapes)


def _is_right_and_the_same(trial: Trial, before: EagerRun) -> bool:
    """A switch may drop outputs. If it changes one, the model is another, and that is no cure."""
    after = run_eagerly(trial.model, trial.arguments)
    if containers.unknown_types((trial.arguments, after.returned)):
        return False
    had_unknown_types = containers.unknown_types(before.returned)
    if after.root.behaviour == before.root.behaviour and not had_unknown_types:
        return False
    old, new = containers.flatten(before.returned)[0], tensors.tensors_in(after.returned)
    is_kept = all(any(_is_close(one, other) for other in old) for one in new)
    return bool(new) and is_kept and is_right(trial)


def _is_close(one: torch.Tensor, other: torch.Tensor) -> bool:
    with contextlib.suppress(AssertionError):
        torch.testing.assert_close(one, other, equal_nan=True)
        return True
    return False
