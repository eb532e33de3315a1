"""For a capture that is stopped by what goes into the model, or comes out of it."""

from collections.abc import Iterator
from typing import Any

from opcheck.exporter.private import pytree
from opcheck.exporter.steps import Arguments, Exporter
from opcheck.fx import containers
from opcheck.inputs.shapes import resized_along
from opcheck.locate.blockers import Kind, registration
from opcheck.locate.failure import Failure
from opcheck.mend.build import Build
from opcheck.mend.trial import Trial
from opcheck.models.by_module import run_eagerly
from opcheck.models.subject import Subject


def registered_containers(failure: Failure, trial: Trial) -> Iterator[Build]:
    build, subject = trial.build, trial.build.subject
    if not (subject and any(each.kind is Kind.UNKNOWN_TYPE for each in trial.blockers())):
        return
    values = subject.arguments, run_eagerly(subject.model, subject.arguments).returned
    with containers.registered(values) as kinds:
        calls = list(map(registration, kinds))
    if calls:
        yield build.changed(
            f"captured with the tensors in {' and '.join(kind.__name__ for kind in kinds)}",
            "\n".join(calls),
            subject=Subject(subject.model, subject.args, subject.exporter),
            contexts=(*build.contexts, lambda: containers.registered(values)),
            cure=f"{' and '.join(calls)} before the export",
        )


def larger_example(failure: Failure, trial: Trial) -> Iterator[Build]:
    """torch may fix a size of 0 or 1. The user's own example must still come out right."""
    subject, export, finding = trial.build.subject, trial.export, failure.finding
    if not (subject and export and (export.blocked or finding.probe == "shapes")):
        return
    if not subject.is_module or finding.stage != "capture":
        return
    if any(each.kind in (Kind.UNKNOWN_TYPE, Kind.DYNAMIC_SHAPES) for each in trial.blockers()):
        return
    (args, kwargs), dynamic_shapes = subject.exporter.arguments(subject.model, subject.args)
    leaves, structure = pytree.tree_flatten((args, kwargs))
    names: dict[str, None] = {}
    for (leaf, axis), declared in subject.declared_dims.items():
        if axis is not None and leaves[leaf].shape[axis] < 2 <= declared.upper:
            leaves[leaf] = resized_along(leaves[leaf], axis, 2)
            names[declared.name or f"axis {axis} of input {leaf}"] = None
    if names:
        cure = f"an example of size 2 in {' and '.join(names)}"
        larger = with_arguments(subject, pytree.tree_unflatten(leaves, structure), dynamic_shapes)
        inputs = (*trial.build.inputs, (*args, kwargs))
        yield trial.build.changed(f"captured with {cure}", subject=larger, inputs=inputs, cure=cure)


def with_arguments(
    subject: Subject, arguments: Arguments, dynamic_shapes: Any, model: Any = None
) -> Subject:
    args, kwargs = arguments
    # torch.onnx.export would take a last dict for the keywords.
    args = (*args, {}) if args and isinstance(args[-1], dict) and not kwargs else args
    own = {"kwargs": kwargs, "dynamic_shapes": dynamic_shapes, "dynamic_axes": None}
    exporter = Exporter({**subject.exporter.settings, **own})
    exporter.registry = subject.exporter.registry
    return Subject(subject.model if model is None else model, args, exporter)
