"""State that the module keeps inside becomes an input ``NAME`` and an output ``NAME.next``."""

import functools
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass

from opcheck.exporter.private import pytree
from opcheck.fx import tensors
from opcheck.inputs.other_values import other_values
from opcheck.inputs.shapes import resized_along
from opcheck.locate.failure import Failure
from opcheck.mend.build import Build, Refusal
from opcheck.mend.hidden_state import KEYWORD, Attribute, StateTensor, WithState, find_state
from opcheck.mend.remedies.arguments import with_arguments
from opcheck.mend.remedies.stand_ins import following_data
from opcheck.mend.trial import Trial
from opcheck.models.subject import Subject
from opcheck.onnx_graph import op_kinds
from opcheck.results import rules

_MEANS = "given its state as inputs and outputs"
_MOST_NAMED = 4


def explicit_state(failure: Failure, trial: Trial) -> Iterator[Build | Refusal]:
    build, export, finding = trial.build, trial.export, failure.finding
    if failure.op or not export or finding.stage not in ("capture", "decomposition"):
        return
    subject = export.builder.subject
    if finding.rule_id == rules.TRAINING_MODE.id:
        return
    if not subject.has_data or isinstance(subject.model, WithState):
        return
    if not (attributes := _state_of(subject, trial.tools.options.seed)):
        if finding.rule_id == rules.STATE_FORGOTTEN.id:
            yield Refusal(_MEANS, "it does not keep the same tensors from call to call")
        return
    parts = [part for each in attributes for part in each.parts]
    names = ", ".join(
        [part.name for part in parts[:_MOST_NAMED]] + ["..."] * bool(parts[_MOST_NAMED:])
    )
    copy = build.plan.module and WithState.like(build.plan.module, attributes)
    yield build.changed(
        f"{_MEANS} ({names}): feed each output NAME.next to the next call's input NAME",
        subject=_with_state(subject, attributes, parts),
        plan=build.plan.captured_with(following_data, module=copy),
        inputs=(),  # The user's are tried on the finished file.
        edits=(functools.partial(_name_state, parts), *build.edits),
        means=_MEANS,
    )


def _state_of(subject: Subject, seed: int) -> list[Attribute]:
    leaves, structure = pytree.tree_flatten(subject.arguments)
    others, resized = next(iter(other_values(leaves, seed, True)), leaves), list(leaves)
    for (leaf, axis), declared in subject.declared_dims.items():
        if axis is not None:
            size = leaves[leaf].shape[axis]
            resized[leaf] = resized_along(resized[leaf], axis, min(2 * size, declared.upper))
    first, second, larger = (pytree.tree_unflatten(e, structure) for e in (leaves, others, resized))
    return find_state(subject.model, [first, second], larger if subject.declared_dims else None)


def _with_state(
    subject: Subject, attributes: Sequence[Attribute], parts: Sequence[StateTensor]
) -> Subject:
    (args, kwargs), shapes = subject.exporter.arguments(subject.model, subject.args)
    own = [dict.fromkeys(part.dynamic, torch.export.Dim.AUTO) or None for part in parts]
    if shapes or any(own):
        names = inspect.signature(subject.model.forward).bind(*args, **kwargs).arguments
        given = shapes if isinstance(shapes, dict) else dict(zip(names, shapes or (), strict=False))
        static = {name: pytree.tree_map(lambda _: None, value) for name, value in names.items()}
        shapes = {**static, **given, KEYWORD: own}
    arguments = args, {**kwargs, KEYWORD: [part.example for part in parts]}
    return with_arguments(subject, arguments, shapes, WithState.like(subject.model, attributes))


def _name_state(parts: Sequence[StateTensor], model: ir.Model) -> None:
    graph, count = model.graph, len(parts)
    given = [value for value in graph.inputs if not value.is_initializer()]
    ends = list(zip(parts, given[-count:], graph.outputs[-count:], strict=True))
    for _, _, output in ends:
        graph.outputs.remove(output)
    for part, value, output in _read(ends, graph):
        value.name, output.name = part.name, f"{part.name}.next"
        start = _spread(part, value, given[:-count], graph) if part.is_assumed else part.start
        value.const_value = ir.tensor(tensors.to_array(start), name=part.name)
        graph.register_initializer(value)
        graph.outputs.append(output)
    for value in given[-count:]:
        if not value.is_initializer():
            graph.inputs.remove(value)
    RemoveUnusedNodesPass()(model)
    for value in list(graph.initializers.values()):
        if (name := str(value.name).removeprefix("model.")) not in graph.initializers:
            value.name = name
    NameFixPass()(model)


def _read(ends: Sequence[tuple[StateTensor, ir.Value, ir.Value]], graph: ir.Graph) -> Any:
    """What no output ever depends on, such as a kept attention map, is no state."""
    seen: set[ir.Value] = set()
    later, waiting = {value: output for _, value, output in ends}, list(graph.outputs)
    while waiting:
        if (value := waiting.pop()) not in seen:
            seen.add(value)
            nodes = op_kinds.nested(maker) if (maker := value.producer()) else ()
            waiting += filter(None, [later.get(value), *(v for n in nodes for v in n.inputs)])
    return [end for end in ends if end[1] in seen]


def _spread(part: StateTensor, value: ir.Value, inputs: Sequence[ir.Value], graph: ir.Graph) -> Any:
    """Zeros have to fit any batch, so they have size 1 there, and the graph expands them."""
    sizes: dict[object, tuple[ir.Value, int]] = {
        size: (each, axis)
        for each in inputs
        for axis, size in enumerate(each.shape or ())
        if not isinstance(size, int)
    }
    followed = {a: sizes[size] for a, size in enumerate(value.shape or ()) if size in sizes}
    if not followed:
        return part.start
    assert value.shape
    tape, readers = ir.tape.Tape(), list(value.uses())

    def integers(number: int) -> ir.Value:
        return tape.op("Constant", [], {"value": ir.tensor(np.array([number], np.int64))})

    def wanted(axis: int) -> ir.Value:
        source, at = followed[axis]
        return tape.op("Gather", [tape.op("Shape", [source]), integers(at)])

    shape = [wanted(axis) if axis in followed else integers(1) for axis in range(len(value.shape))]
    expanded = tape.op("Expand", [value, tape.op("Concat", shape, {"axis": 0})])
    graph.insert_before(graph[0], tape.nodes)
    for reader, slot in readers:
        reader.replace_input_with(slot, expanded)
    value.shape = ir.Shape([None if a in followed else n for a, n in enumerate(value.shape)])
    return part.start.new_zeros([1 if a in followed else n for a, n in enumerate(part.start.shape)])
