"""One exporter in place of the other, with the same inputs and outputs."""

import contextlib
import functools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import NameFixPass

from opcheck.exporter.declared_dims import as_traced_export
from opcheck.exporter.private import pytree
from opcheck.exporter.steps import Exporter, split_arguments
from opcheck.fx import source
from opcheck.isolation.forking import isolated
from opcheck.locate.blockers import Kind
from opcheck.locate.failure import Failure
from opcheck.mend.build import Build, Refusal, Refused
from opcheck.mend.trial import Trial
from opcheck.models.subject import Subject
from opcheck.results import rules
from opcheck.results.base import Location
from opcheck.results.cures import TRACED
from opcheck.support.errors import root_cause

_SNIPPET = "torch.onnx.export(..., dynamo={})"


def dynamo(failure: Failure, trial: Trial) -> Iterator[Build]:
    subject = trial.build.subject
    if not (subject and trial.build.is_traced) or failure is not trial.failures[0]:
        return
    if isinstance(subject.model, torch.jit.ScriptModule):
        raise Refused("dynamo=True takes no ScriptModule")
    settings = {**subject.exporter.settings, "dynamo": True, "external_data": False}
    edits = trial.build.edits
    if trial.file:
        old = ir.load(trial.file)
        settings["opset_version"] = old.opset_imports.get("")
        edits = (functools.partial(_conform, old, settings.get("dynamic_axes") or {}), *edits)
    if axes := settings.get("dynamic_axes"):
        # With dynamo=True they are taken by position, and there must be one for each input.
        names = iter(settings.get("input_names") or ())
        leaves = enumerate(
            pytree.tree_leaves(split_arguments(subject.args, settings.get("kwargs")))
        )
        own = [(leaf is not None and next(names, "")) or f"input_{at}" for at, leaf in leaves]
        settings["dynamic_axes"] = {name: axes.get(name) for name in own}
    yield trial.build.changed(
        "exported with dynamo=True, in place of TorchScript",
        _SNIPPET.format(True),
        subject=Subject(subject.model, subject.args, Exporter(settings)),
        edits=edits,
    )


def torchscript(failure: Failure, trial: Trial) -> Iterator[Build | Refusal]:
    """It writes old opsets itself, and traces some models that cannot be captured."""
    subject, finding = trial.build.subject, failure.finding
    if failure.op or not (trial.export and subject and subject.is_module) or trial.build.edits:
        return
    if finding.rule_id == rules.OPSET_NOT_REACHED.id:
        done = "exported with dynamo=False, which reaches the opset"
    elif trial.export.blocked or (finding.stage, finding.probe) == ("capture", "shapes"):
        done = "exported with dynamo=False, which can follow this model"
    else:
        return
    blockers = trial.blockers()
    if any(each.kind in (Kind.UNKNOWN_TYPE, Kind.DYNAMIC_SHAPES) for each in blockers):
        return
    baked_in = Kind.VALUE_IN_PYTHON, Kind.SIZE_FROM_DATA
    lines, path = [each.line for each in blockers if each.kind in baked_in], trial.tools.new_path()
    trial.tools.step("Tracing")
    try:
        with trial.tools.modes.entered():
            isolated(lambda: _trace(subject, trial.file, lines, path))
    except Exception as error:
        yield Refusal("exported with dynamo=False", root_cause(error).removeprefix("Refused: "))
    else:
        axes = ", and the dynamic dimensions in dynamic_axes" * bool(subject.declared_dims)
        traced = Build(subject, file=path, inputs=trial.build.inputs)
        yield traced.changed(done, _SNIPPET.format(False), cure=TRACED + axes)


def _trace(
    subject: Subject, like: Path | None, reading_values: Sequence[Location | None], path: Path
) -> None:
    assert subject.arguments
    (args, kwargs), settings = subject.arguments, subject.exporter.settings
    given = settings.get("input_names") or ()
    names = as_traced_export(subject.model, subject.arguments, subject.declared_dims, given)
    if names is None:
        raise Refused("a trace cannot keep an integer dynamic")
    names |= _names_in(ir.load(like)) if like else {"output_names": settings.get("output_names")}
    opset = settings.get("opset_version")
    with _refusing(reading_values):
        torch.onnx.export(
            subject.model, args, path, kwargs=kwargs, dynamo=False, opset_version=opset, **names
        )
    if like and _kinds(_interface(ir.load(path))) != _kinds(_interface(ir.load(like))):
        raise Refused("it has other inputs or outputs")


@contextlib.contextmanager
def _refusing(lines: Sequence[Location | None]) -> Iterator[None]:
    """The tracer warns of each value that it makes a constant. Few inputs may show that."""
    kept: list[Location | None] = []

    def note(message: Any, category: type[Warning], *where: Any) -> None:
        """An exception from here would come out of the tracer as a SystemError."""
        line = source.own_line(source.live_stack())
        if category is torch.jit.TracerWarning and line in lines:
            kept.append(line)

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = note  # type: ignore[assignment]
        yield
    if kept:
        raise Refused(f"the trace would keep what {kept[0]} reads from the example")


def _names_in(model: ir.Model) -> dict[str, Any]:
    """The arguments with which the TorchScript exporter names all as this model does."""
    inputs, outputs = _interface(model)
    axes = {
        value.name: {axis: str(size) for axis, size in sizes if not isinstance(size, int)}
        for value in (*inputs, *outputs)
        for sizes in [enumerate(value.shape or ())]
    }
    return {
        "input_names": [value.name for value in inputs],
        "output_names": [value.name for value in outputs],
        "dynamic_axes": {name: named for name, named in axes.items() if named},
    }


def _conform(like: ir.Model, dynamic_axes: Mapping[str, Any], model: ir.Model) -> None:
    (inputs, outputs), wanted = _interface(model), _interface(like)
    if model.opset_imports.get("") != like.opset_imports.get(""):
        raise Refused("it is right, but does not reach the opset")
    if len(inputs) > len(wanted[0]):
        # The TorchScript exporter drops the inputs that nothing reads.
        for value in [each for each in inputs if not each.uses() and not each.is_graph_output()]:
            inputs.remove(value)
            model.graph.inputs.remove(value)
    if _kinds((inputs, outputs)) != _kinds(wanted):
        raise Refused("it is right, but has other inputs or outputs")
    for value, other in zip([*inputs, *outputs], [*wanted[0], *wanted[1]], strict=True):
        value.name = other.name
        for axis in dynamic_axes.get(str(other.name), ()):
            if value.shape and other.shape and max(axis, ~axis) < len(value.shape):
                value.shape = value.shape.copy()
                value.shape[axis] = other.shape[axis]
    NameFixPass()(model)


def _interface(model: ir.Model) -> tuple[list[ir.Value], list[ir.Value]]:
    inputs = [value for value in model.graph.inputs if not value.is_initializer()]
    state = {f"{value.name}.next" for value in model.graph.inputs if value.is_initializer()}
    return inputs, [value for value in model.graph.outputs if value.name not in state]


def _kinds(interface: Sequence[Sequence[ir.Value]]) -> list[list[object]]:
    return [[value.dtype for value in values] for values in interface]
