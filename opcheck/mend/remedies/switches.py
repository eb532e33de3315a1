"""Flipping a boolean argument. That may drop outputs, so ``fix`` only offers it."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from opcheck.exporter.steps import Arguments
from opcheck.fx import containers, source, tensors
from opcheck.locate.blockers import Blocker, Kind
from opcheck.locate.failure import Failure
from opcheck.mend.build import Build
from opcheck.mend.plan import entered
from opcheck.mend.remedies.arguments import with_arguments
from opcheck.mend.trial import Trial
from opcheck.models.by_module import EagerRun, ModuleCall, run_eagerly
from opcheck.models.subject import Subject

_MOST_FLIPS = 16


def flipped_switches(failure: Failure, trial: Trial) -> Iterator[Build]:
    if not (trial.export and trial.export.blocked and (subject := trial.build.subject)):
        return
    before = run_eagerly(subject.model, subject.arguments)
    for build in itertools.islice(_flips(trial, subject, before), _MOST_FLIPS):
        with contextlib.suppress(Exception):  # The model may not run so.
            if not _only_drops_outputs(build, before):
                continue
            yield build


def _flips(trial: Trial, subject: Subject, run: EagerRun) -> Iterator[Build]:
    """Of the model's own switches, then of those of the modules that the user's code calls."""
    old, shapes = subject.exporter.arguments(subject.model, subject.args)
    for name, value in _switches(run.root):
        new, own, cure = _given(subject.model, old, name, value), shapes, f"{name}={value}"
        if shapes and isinstance(shapes, dict | tuple | list) and new[1].keys() - old[1]:
            names = inspect.signature(subject.model.forward).bind(*old[0], **old[1]).arguments
            by_name = shapes if isinstance(shapes, dict) else zip(names, shapes, strict=False)
            own, cure = {**dict(by_name), name: None}, f"{cure}, with None for it in dynamic_shapes"
        flipped = with_arguments(subject, new, own)
        yield trial.build.changed(f"called with {cure}", subject=flipped, cure=cure)

    for caller in run.root.walk():
        place = source.definition_of(caller.module.forward)
        for call in caller.children if place and not source.is_installed(place) else ():
            for name, value in _switches(call) if _is_involved(call, trial.blockers()) else ():
                hook = functools.partial(_always_given, call.module, name, value)
                cure = f"{name}={value} in the call of {call.name}"
                yield trial.build.changed(f"called with {cure}", contexts=(hook,), cure=cure)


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


def _always_given(module: torch.nn.Module, name: str, value: bool) -> Any:
    return module.register_forward_pre_hook(
        lambda module, *arguments: _given(module, arguments, name, value), with_kwargs=True
    )


def _only_drops_outputs(build: Build, before: EagerRun) -> bool:
    """If a switch changes an output, the model is another, and that is no cure."""
    assert build.subject
    with entered(build.contexts):
        after = run_eagerly(build.subject.model, build.subject.arguments)
    if containers.unknown_types((build.subject.arguments, after.returned)):
        return False
    had_unknown_types = containers.unknown_types(before.returned)
    if after.root.behaviour == before.root.behaviour and not had_unknown_types:
        return False
    old, new = containers.flatten(before.returned)[0], tensors.tensors_in(after.returned)
    return bool(new) and all(any(_is_close(one, other) for other in old) for one in new)


def _is_close(one: torch.Tensor, other: torch.Tensor) -> bool:
    with contextlib.suppress(AssertionError):
        torch.testing.assert_close(one, other, equal_nan=True)
        return True
    return False
